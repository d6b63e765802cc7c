"""Runs a compiled step on a CUDA device, in place on the batch's tensors."""

import functools
import itertools
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch

from torchtd.engines import cuda_graphs
from torchtd.engines.base import Miniature, Steppable, now_and_then
from torchtd.engines.fused.cuda import emit
from torchtd.engines.fused.cuda.driver import CudaKernel
from torchtd.engines.fused.engine import LaneEngine
from torchtd.errors import CannotFuse
from torchtd.ops import unordered_sums
from torchtd.ops.state import State

# Up to this many envs take turns in their learner's thread. The number of learners must not decide, because the two
# kinds of kernel round their sums differently.
ENVS_PER_THREAD = 32
FIRST_CHUNK, LONGEST_CHUNK, GROWTH = 32, 2**20, 8  # steps between waits for the device

Arrays = list[tuple[int, int]]


class CudaEngine(LaneEngine):
    def __init__(self, miniature: Miniature, envs: int) -> None:
        self._envs = envs
        super().__init__(miniature)

    def load_kernel(self) -> None:
        self.constants = [constant.to(self.device) for constant in self.constants]
        by_lane, shared = self._envs > ENVS_PER_THREAD, self._envs > 1
        self._launcher = _ByLane if by_lane else _ByLearner
        self._launchers: WeakKeyDictionary[State, _Launcher] = WeakKeyDictionary()  # a run may pause at every bin

        def build() -> CudaKernel:
            program = self.program, self.running
            return CudaKernel(emit.by_lane(*program) if by_lane else emit.by_learner(*program, shared), self.device)

        def one_step(kernel: CudaKernel, batch: Steppable) -> None:
            self.raise_fault(self._launcher(kernel, batch.state, steps=1).advance(self.arrays(batch), self.chunk_time))

        try:
            self._kernel = self.kernel(self.key(self.device, by_lane, shared), build, one_step)
        except (ImportError, OSError, RuntimeError) as error:
            raise CannotFuse(f"its CUDA kernel could not be built or run: {error}") from error

    def run_kernel(self, batch: Steppable, report: Callable[[], None]) -> None:
        if batch.state not in self._launchers:
            self._launchers[batch.state] = self._launcher(self._kernel, batch.state, FIRST_CHUNK)
        launcher, report = self._launchers[batch.state], now_and_then(report)
        while batch.running.any():
            self.raise_fault(launcher.advance(self.arrays(batch), self.chunk_time))
            report()


class _Launcher:
    """A kernel, and the memory that it needs beside one batch's."""

    def __init__(self, kernel: CudaKernel, state: State, steps: int) -> None:
        self._kernel, self._learners, self._envs, self._steps = kernel, state.learners, state.envs, steps
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=state.device)
        summed = [state.slots[array].tensor for array in kernel.source.summed]
        self._fault, self._scratch = zeros(1), zeros(state.lanes * kernel.source.scratch // 8 + 1)
        self._workspaces = [zeros(tensor.numel(), unordered_sums.words(tensor.dtype)) for tensor in summed]
        self._arrays: Arrays = []  # of the last chunk

    def advance(self, arrays: Arrays, seconds: float) -> int:
        """Take a chunk of steps, wait for the device, and return its fault."""
        raise NotImplementedError

    def _launch(self, threads: int, limit: int) -> None:
        first = self._fault.data_ptr(), self._scratch.data_ptr(), self._learners, self._envs, limit
        workspaces = [workspace.data_ptr() for workspace in self._workspaces]
        self._kernel.launch(threads, [*itertools.chain(first, *self._arrays, workspaces)])


class _ByLearner(_Launcher):
    """One launch per chunk, whose length is steered to take `seconds`."""

    _fitting = 0

    def advance(self, arrays: Arrays, seconds: float) -> int:
        if self._arrays:  # where lists have grown, threads had returned early and the time says little
            most = self._steps * (GROWTH if arrays == self._arrays else 1)
            self._steps = max(1, min(self._fitting, most, LONGEST_CHUNK))
        self._arrays, began = arrays, time.perf_counter()
        self._launch(self._learners, self._steps)
        fault = int(self._fault)
        self._fitting = int(self._steps * seconds / (time.perf_counter() - began))
        return fault


class _ByLane(_Launcher):
    """A launch for each stage of each step, and one graph per chunk."""

    def advance(self, arrays: Arrays, seconds: float) -> int:
        if arrays != self._arrays:
            self._arrays = arrays
            self._replay = cuda_graphs.capture(self._launch_all, self._fault.device)
        self._replay()
        return int(self._fault)

    def _launch_all(self) -> None:
        for _, stage in itertools.product(range(self._steps), range(self._kernel.source.stages)):
            self._launch(self._learners * self._envs, stage)
