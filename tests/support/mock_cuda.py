"""A stand-in for a CUDA device, on CPU tensors.

The driver builds a kernel's own IR for the host, and runs its threads one at a time in a scrambled order. A graph
replays torch's operators on the memory that they had when it was captured, and runs none of the Python between them.
"""

import contextlib
import ctypes
import enum
import re
import sys
import types

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torchtd as td
from torchtd.engines import cuda_graphs, graphed
from torchtd.engines.fused import engine
from torchtd.engines.fused.cuda import driver
from torchtd.engines.fused.llvm import compiler
from torchtd.engines.fused.record.escapes import READERS
from torchtd.engines.purity import BUILDERS, OperatorMode
from torchtd.ops import devices
from torchtd.step.learners import Learners

STREAM = 0xABC0
GRID = """
@ctaid = internal global i32 0
@tid = internal global i32 0
define void @grid(ptr %order, i32 %count, i32 %threads, {parameters}) {{
  br label %loop
loop:
  %n = phi i32 [0, %0], [%next, %loop]
  %at = getelementptr i32, ptr %order, i32 %n
  %number = load i32, ptr %at
  %block = udiv i32 %number, %threads
  %thread = urem i32 %number, %threads
  store i32 %block, ptr @ctaid
  store i32 %thread, ptr @tid
  call void @run({parameters})
  %next = add i32 %n, 1
  %more = icmp ult i32 %next, %count
  br i1 %more, label %loop, label %end
end:
  ret void
}}"""


class Driver:
    """The part of `cuda.bindings.driver` that torchtd uses."""

    CUresult = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_PTX": 218})

    class CUstream(int):
        pass

    def __init__(self):
        self.sources, self.launches, self.graphs, self.refuses = {}, 0, 0, False
        self._tape, self._rng = None, np.random.default_rng(0)

    def ptx(self, text):
        self.sources[image := compiler.ptx(text)] = text
        return image

    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        if self.refuses:
            return self.CUresult.CUDA_ERROR_INVALID_PTX, None
        return self.CUresult.CUDA_SUCCESS, image[:-1].decode()

    def cuModuleGetFunction(self, hmod, name):
        entry = re.search(rf"\.entry {name.decode()}\((.*?)\)", hmod, re.DOTALL)[1].split(",")
        assert all(re.search(r"\.param \.[ub]64 ", parameter) for parameter in entry)
        text = re.sub(r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)", r"load i32, ptr @\1", self.sources[hmod])
        parameters = re.search(r"define ptx_kernel void @run\((.*)\)", text)[1]
        code = compiler.MachineCode(text.replace("ptx_kernel", "internal") + GRID.format(parameters=parameters))
        kinds = ctypes.c_void_p, ctypes.c_int, ctypes.c_int, *[ctypes.c_ulonglong] * len(entry)
        return self.CUresult.CUDA_SUCCESS, (code, code.function("grid", None, *kinds), len(entry))

    def cuModuleUnload(self, hmod):
        return (self.CUresult.CUDA_SUCCESS,)

    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        (_, grid, count), (values, kinds) = f, kernelParams
        assert (gridDimY, gridDimZ, blockDimY, blockDimZ, sharedMemBytes, extra) == (1, 1, 1, 1, 0, 0)
        assert (type(hStream), hStream) == (self.CUstream, STREAM)
        assert (type(kernelParams), type(values), type(kinds)) == (tuple, tuple, tuple)
        assert [type(value) for value in values] == [int] * count
        assert [ctypes.sizeof(kind) for kind in kinds] == [8] * count

        def launch():
            order = self._rng.permutation(gridDimX * blockDimX).astype(np.int32)
            grid(order.ctypes.data, len(order), blockDimX, *values)
            self.launches += 1

        launch() if self._tape is None else self._tape.calls.append(launch)
        return (self.CUresult.CUDA_SUCCESS,)

    def capture(self, work, device):
        tape = self._tape = _Tape()
        try:
            with _Waits() as waits, tape:
                work()
        finally:
            self._tape = None
            tape.undo()
        if waits.seen:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.graphs += 1
        return lambda: [call() for call in tape.calls]


class _Tape(OperatorMode):
    def __init__(self):
        super().__init__()
        self.calls, self._before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        held = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        in_place = func._schema.is_mutable
        if in_place:
            storage = kwargs.get("out", args[0]).untyped_storage()
            self._before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default:
            return result
        outputs = [] if in_place else [leaf.detach() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]

        def again():
            new = func(*held[0], **held[1])
            for output, value in zip(outputs, new if isinstance(new, tuple | list) else [new], strict=False):
                output.copy_(value)

        self.calls.append(again)
        return result

    def undo(self):
        for storage, before in self._before.values():
            storage.copy_(before)


class _Waits(TorchFunctionMode):
    """Notes what would copy to or from a real device."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        uploads = func in BUILDERS and not isinstance(args[-1], Tensor)
        indices = tree_leaves(args[1]) if func in (Tensor.__getitem__, Tensor.__setitem__) else []
        masks = any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices)
        if func in READERS or func in (Tensor.nonzero, torch.nonzero) or uploads or masks:
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _noting_waits():
    with _Waits() as waits:
        yield waits.seen


def _away_from_the_default_device(step):
    """A tensor that the step makes without naming a device lands elsewhere, as it does beside a GPU."""

    def moved(batch):
        with torch.device("meta"):
            step(batch)

    return moved


def install_driver(monkeypatch):
    mock = Driver()
    monkeypatch.setitem(sys.modules, "cuda.bindings", types.SimpleNamespace(driver=mock))
    monkeypatch.setattr(driver, "ptx", mock.ptx)
    monkeypatch.setattr(engine, "_kernels", engine.Recent())
    monkeypatch.setattr(graphed, "MOST_STEPS", 4)  # a replay is slow here
    monkeypatch.setattr(cuda_graphs, "capture", mock.capture)
    monkeypatch.setattr(cuda_graphs, "noting_waits", _noting_waits)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=STREAM))
    return mock


def install(monkeypatch):
    """From here on, torchtd takes the CPU for a CUDA device."""
    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(Learners, "step", _away_from_the_default_device(Learners.step))
    return install_driver(monkeypatch)


def train(*args, **options):
    """`td.train` on the stand-in. Returns its result and the driver."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        mock = install(monkeypatch)
        return td.train(*args, **options), mock
