"""Compiles a kernel's IR for this processor."""

import ctypes
import functools
import threading

import llvmlite.binding as llvm

from torchtd.engines.fused.emit import Source

_COMPILING = threading.Lock()
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4)


@functools.cache
def host() -> tuple[str, str]:
    """The name and the features of this processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def widest() -> int:
    """The most lanes that are worth putting in one block."""
    return 16 if "+avx512f" in host()[1] else 8


class Kernel:
    """`run` is the function of `emit.SIGNATURE`. Calling it releases the interpreter's lock."""

    def __init__(self, source: Source) -> None:
        cpu, features = host()
        with _COMPILING:
            machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=2, jit=True)
            module = llvm.parse_assembly(source.text)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            # The code is in vectors already, and its inner loops are short.
            options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
            passes = llvm.create_pass_builder(machine, options)
            passes.getModulePassManager().run(module, passes)
            self._code = llvm.create_mcjit_compiler(module, machine)  # owns the machine code
            self._code.finalize_object()
        self.run = _RUN(self._code.get_function_address("run"))
        self.scratch = source.scratch
