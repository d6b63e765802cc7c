"""Runs a compiled step on every core, in place on the batch's tensors."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import torch

from torchtd.engines.base import Miniature, Steppable
from torchtd.engines.fused.cpu.emit import CONTROL_SIZE, FAULT, NEXT_GROUP, STOP, CpuKernel
from torchtd.engines.fused.engine import FusedEngine
from torchtd.engines.fused.ir import kinds
from torchtd.engines.fused.ir.program import Program, Rows
from torchtd.engines.fused.llvm.compiler import widest

MAX_ACCESSES = 3_000  # loads and stores in a kernel, which is what its compile time grows with
NO_LIMIT = 2**63 - 1


def block_width(program: Program, learners: int, envs: int, threads: int) -> int:
    """Lanes a block: as many as fill it, while every thread still gets one and the kernel compiles quickly."""
    lanes = envs if envs > 1 else -(-learners // threads)
    accesses = 1 + sum(isinstance(op.kind, kinds.InMemory) for op in program.ops)
    width = min(widest(), 1 << (lanes - 1).bit_length(), 1 << max((MAX_ACCESSES // accesses).bit_length() - 1, 0))
    longest = max(spec.width or 0 for spec in program.arrays if spec.rows is Rows.LANE)
    return width if width >= 4 and width * longest < 2**31 else 1  # a block's elements are numbered in 32 bits


class CpuEngine(FusedEngine):
    def __init__(self, miniature: Miniature, learners: int, envs: int) -> None:
        self._learners, self._envs, self._threads = learners, envs, torch.get_num_threads()
        super().__init__(miniature)

    def load_kernel(self) -> None:
        self._width, shared = block_width(self.program, self._learners, self._envs, self._threads), self._envs > 1
        self._kernel: CpuKernel = self.kernel(
            (self._width, shared),
            lambda: CpuKernel(self.program, self.running, self._width, shared),
            lambda kernel, batch: self._advance(kernel, batch, lambda: None, limit=1),
        )

    def run_kernel(self, batch: Steppable, report: Callable[[], None]) -> None:
        self._advance(self._kernel, batch, report, NO_LIMIT)

    def _advance(self, kernel: CpuKernel, batch: Steppable, report: Callable[[], None], limit: int) -> None:
        state = batch.state
        groups = state.learners if state.shared else -(-state.learners // self._width)
        threads = min(self._threads, groups) if limit == NO_LIMIT else 1  # a restart must not repeat a counted step
        claim = max(1, groups // (64 * threads))  # neighbours share cache lines, so a thread takes several
        scratch = np.zeros((threads, -(-state.envs // self._width) * kernel.scratch + 128), np.uint8)
        control, first = np.zeros(CONTROL_SIZE, np.int64), 0
        with ThreadPoolExecutor(threads) as pool:
            while first < groups:
                arrays = np.array(self.arrays(batch), np.uint64)
                control[NEXT_GROUP], control[STOP] = first, 0
                shared, sizes = (arrays.ctypes.data, control.ctypes.data), (state.learners, state.envs, claim, limit)
                try:
                    calls = [pool.submit(kernel.run, *shared, own.ctypes.data, *sizes) for own in scratch]
                    wait(calls, self.chunk_time if limit == NO_LIMIT else None)
                finally:
                    control[STOP] = 1  # time to report, or Ctrl-C
                first = min((group for call in calls if (group := call.result()) >= 0), default=groups)
                self.raise_fault(control[FAULT])
                report()
