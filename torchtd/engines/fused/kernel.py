"""Compiles a kernel's IR for this processor."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from torchtd.engines.fused.emit import Source

COMPILING = threading.Lock()


@functools.cache
def host() -> tuple[str, str]:
    """The name and the features of this processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def widest() -> int:
    """The most lanes that are worth putting in one block."""
    return 16 if "+avx512f" in host()[1] else 8


def optimised(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The code is in vectors already, and its inner loops are short.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


class MachineCode:
    def __init__(self, text: str) -> None:
        cpu, features = host()
        with COMPILING:
            machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=2, jit=True)
            self._code = llvm.create_mcjit_compiler(optimised(text, machine), machine)
            self._code.finalize_object()

    def function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        """It is valid while this object lives. Calling it releases the interpreter's lock."""
        return ctypes.CFUNCTYPE(result, *parameters)(self._code.get_function_address(name))


class Kernel(MachineCode):
    """`run` is the function of `emit.SIGNATURE`."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.text)
        self.run = self.function("run", ctypes.c_int64, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4)
        self.scratch = source.scratch
