"""Runs a compiled step on every core, in place on the batch's tensors."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch

from torchtd.engines.base import REPORT_EVERY, Miniature, Steppable
from torchtd.engines.fused.emit import CONTROL_SIZE, FAULT, NEXT_GROUP, STOP, emit
from torchtd.engines.fused.kernel import Kernel, widest
from torchtd.engines.fused.program import LANES, WRITES, Program
from torchtd.engines.fused.tracer import trace
from torchtd.errors import CannotFuse, OutOfRange
from torchtd.primitives import reserve

CHECKED_STEPS = 8
KEPT_KERNELS = 256
MAX_ACCESSES = 3_000  # loads and stores in a kernel, which is what its compile time grows with
NO_LIMIT = 2**63 - 1

_kernels: dict[Any, Kernel] = {}


def block_width(program: Program, learners: int, envs: int, threads: int) -> int:
    """Lanes a block: as many as fill it, while every thread still gets one and the kernel compiles quickly."""
    lanes = envs if envs > 1 else -(-learners // threads)
    accesses = 1 + sum(op.kind in ("load", *WRITES) for op in program.ops)
    width = min(widest(), 1 << (lanes - 1).bit_length(), 1 << max((MAX_ACCESSES // accesses).bit_length() - 1, 0))
    longest = max(spec.width or 0 for spec in program.arrays if spec.rows == "lane")
    return width if width >= 4 and width * longest < 2**31 else 1  # a block's elements are numbered in 32 bits


class FusedEngine:
    name = "fused"

    def __init__(self, miniature: Miniature, learners: int, envs: int) -> None:
        self._threads = torch.get_num_threads()
        self._trace = trace(miniature(LANES, 1))
        program = self._trace.program
        self._room = program.appends()
        self._width = block_width(program, learners, envs, self._threads)
        key = (tuple(program.ops), tuple(program.arrays), self._trace.running, self._width, envs > 1)
        kernel = _kernels.pop(key, None)
        self._kernel = kernel or Kernel(emit(program, self._trace.running, self._width, shared=envs > 1))
        if kernel is None:
            self._check(miniature(3, 3), miniature(3, 3))
        _kernels[key] = self._kernel
        if len(_kernels) > KEPT_KERNELS:
            del _kernels[next(iter(_kernels))]

    def run(self, batch: Steppable, report: Callable[[], None]) -> None:
        self._advance(batch, report, NO_LIMIT)
        batch.finish()

    def _advance(self, batch: Steppable, report: Callable[[], None], limit: int) -> None:
        state = batch.state
        groups = state.learners if state.shared else -(-state.learners // self._width)
        threads = min(self._threads, groups) if limit == NO_LIMIT else 1  # a restart must not repeat a counted step
        claim = max(1, groups // (64 * threads))  # neighbours share cache lines, so a thread takes several
        scratch = np.zeros((threads, -(-state.envs // self._width) * self._kernel.scratch + 128), np.uint8)
        control, first = np.zeros(CONTROL_SIZE, np.int64), 0
        with ThreadPoolExecutor(threads) as pool:
            while first < groups:
                arrays = self._arrays(batch)
                control[NEXT_GROUP], control[STOP] = first, 0
                shared, sizes = (arrays.ctypes.data, control.ctypes.data), (state.learners, state.envs, claim, limit)
                try:
                    calls = [pool.submit(self._kernel.run, *shared, own.ctypes.data, *sizes) for own in scratch]
                    wait(calls, REPORT_EVERY if limit == NO_LIMIT else None)
                finally:
                    control[STOP] = 1  # time to report, or Ctrl-C
                first = min((group for call in calls if (group := call.result()) >= 0), default=groups)
                if control[FAULT]:
                    raise OutOfRange(self._trace.program.messages[control[FAULT] - 1])
                report()

    def _arrays(self, batch: Steppable) -> np.ndarray:
        """The address and the row width of each array, once every list has room for a step."""
        tensors = [*(slot.tensor for slot in batch.state.slots), *self._trace.constants]
        for lists, room in self._room.items():
            reserve(tensors[lists.length], [tensors[array] for array in (lists.keys, *lists.columns)], room)
        return np.array([(tensor.data_ptr(), tensor.numel() // len(tensor)) for tensor in tensors], np.uint64)

    def _check(self, fused: Steppable, eager: Steppable) -> None:
        """Trust a new kernel only if its first steps agree with the tensor code's."""
        lists = {array for lists in self._room for array in (lists.keys, *lists.columns)}  # their dead ends differ
        for _ in range(CHECKED_STEPS):
            if not eager.running.any():
                break
            eager.step()
            self._advance(fused, lambda: None, limit=1)
        for array, (ours, theirs) in enumerate(zip(fused.state.slots, eager.state.slots, strict=True)):
            rtol, atol = (1e-3, 1e-5) if ours.tensor.is_floating_point() else (0, 0)
            if array not in lists and not torch.allclose(ours.tensor, theirs.tensor, rtol, atol, equal_nan=True):
                raise CannotFuse(
                    "the compiled step disagrees with the tensor code, which may keep state in Python or depend on "
                    "the size of the batch"
                )
