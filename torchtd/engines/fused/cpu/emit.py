"""A kernel for the CPU: each thread claims groups until none is left, or it is told to stop."""

import ctypes

from torchtd.engines.fused.ir.program import Program
from torchtd.engines.fused.llvm.builder import Builder
from torchtd.engines.fused.llvm.compiler import MachineCode
from torchtd.engines.fused.llvm.lanes import Block
from torchtd.engines.fused.llvm.loops import ENVS, LEARNERS, SCRATCH, Loops
from torchtd.engines.fused.llvm.types import (
    I8,
    I64,
    PTR,
    Typed,
    constant,
)

# `arrays` holds a pointer and a row width for each array. Threads claim `claim` groups at a time, and run each for
# at most `limit` steps. A thread returns the group that it was in when it was stopped, or -1 when none was left.
SIGNATURE = (
    "i64 @run(ptr %arrays, ptr %control, ptr noalias %scratch, i64 %learners, i64 %envs, i64 %claim, i64 %limit)"
)

# Places in `control`, an array of i64, each on its own cache line
NEXT_GROUP, STOP, FAULT, CONTROL_SIZE = 0, 16, 32, 48


class CpuKernel(MachineCode):
    def __init__(self, program: Program, running: int, width: int, shared: bool) -> None:
        loops = _Claims(program, running, width, shared)
        super().__init__(loops.source())
        self.run = self.function("run", ctypes.c_int64, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4)
        self.scratch = loops.scratch * width  # bytes per block of environments


class _Claims(Loops):
    def __init__(self, program: Program, running: int, width: int, shared: bool) -> None:
        super().__init__(Builder(), program, running, width, shared)
        self.set_aside(8)  # so that every block's scratch is aligned
        self._stopped_in = self.code.cell(I64, constant(I64, -1))

    def source(self) -> str:
        code, claim = self.code, Typed(I64, "%claim")
        groups = LEARNERS
        if not self.shared:
            groups = code.binary("udiv", code.binary("add", groups, self.width - 1), self.width)
        with code.loop() as finished:
            first = code.atomic("add", self._control(NEXT_GROUP), claim)
            code.leave_unless(code.binary("icmp slt", first, groups), finished)
            with code.count(first, code.intrinsic("umin", code.binary("add", first, claim), groups)) as (group, _):
                self.group(group)
                code.leave_unless(code.binary("icmp slt", code.load(I64, self._stopped_in), 0), finished)
        code.do(f"ret {code.load(I64, self._stopped_in)}")
        return code.function(SIGNATURE)

    def array(self, array: int) -> tuple[Typed, Typed]:
        pointer, row = (self.code.offset(I64, Typed(PTR, "%arrays"), 2 * array + part) for part in range(2))
        return self.code.load(PTR, pointer), self.code.load(I64, row)

    def scratch_at(self, place: int, size: int, block: Block) -> Typed:
        code = self.code
        env = code.binary("sub", block.first, code.binary("mul", block.learner, ENVS))
        return code.offset(I8, code.offset(I8, SCRATCH, code.binary("mul", env, self.scratch)), place * self.width)

    def stopped(self, group: Typed) -> Typed:
        code = self.code
        told = code.binary("icmp ne", code.let(I64, f"load atomic i64, {self._control(STOP)} monotonic, align 8"), 0)
        code.store(code.select(told, group, constant(I64, -1)), self._stopped_in)
        return told

    def stop_if(self, condition: Typed) -> None:
        with self.code.only_if(condition, rarely=True):
            self.code.do(f"store atomic i64 1, {self._control(STOP)} monotonic, align 8")

    def fault(self, condition: Typed, message: int) -> None:
        with self.code.only_if(condition, rarely=True):
            self.code.do(f"store atomic i64 {message + 1}, {self._control(FAULT)} monotonic, align 8")
            self.code.leave("ret i64 -1")

    def _control(self, place: int) -> Typed:
        return self.code.offset(I64, Typed(PTR, "%control"), place)
