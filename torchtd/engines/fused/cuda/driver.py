"""Loads and launches a kernel through NVIDIA's bindings, in torch's context and on its current stream."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchtd.engines.fused.cuda.emit import NAME, THREADS, Source
from torchtd.engines.fused.llvm.compiler import ptx


class CudaKernel:
    def __init__(self, source: Source, device: torch.device) -> None:
        from cuda.bindings import driver

        self.source, self._driver, self._device = source, driver, device
        image = ptx(source.text).encode() + b"\0"
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes torch's context current in a thread that has not used it yet
            (module,) = self._call("cuModuleLoadData", image)
            weakref.finalize(self, driver.cuModuleUnload, module).atexit = False
            (self._function,) = self._call("cuModuleGetFunction", module, NAME.encode())

    def launch(self, threads: int, parameters: Sequence[int]) -> None:
        """Queue the kernel for at least this many threads, and return at once."""
        grid, block = (-(-threads // THREADS), 1, 1), (THREADS, 1, 1)
        typed = tuple(parameters), (ctypes.c_ulonglong,) * len(parameters)
        with torch.cuda.device(self._device):
            stream = self._driver.CUstream(torch.cuda.current_stream().cuda_stream)
            self._call("cuLaunchKernel", self._function, *grid, *block, 0, stream, typed, 0)

    def _call(self, name: str, *args: Any) -> list[Any]:
        status, *results = getattr(self._driver, name)(*args)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} gave {status.name}")
        return results
