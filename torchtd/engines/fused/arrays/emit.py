"""One learner's run as LLVM IR: the loop over time, the step's blocks, and the memory that they use."""

from torchtd.engines.fused.arrays import graph
from torchtd.engines.fused.arrays.graph import Buffer
from torchtd.engines.fused.arrays.loops import Loop
from torchtd.engines.fused.arrays.nest import Nest
from torchtd.engines.fused.arrays.plan import Control, Plan
from torchtd.engines.fused.llvm.builder import Builder
from torchtd.engines.fused.llvm.loops import LIMIT, SCRATCH, ZERO, Target
from torchtd.engines.fused.llvm.types import I1, I8, I32, I64, VOID, Typed, constant, stored_type, vector


class Learner(Target):
    """A group is one learner."""

    def __init__(self, code: Builder, plan: Plan, running: int) -> None:
        self.code, self._plan, self._running = code, plan, plan.arrays[running]
        self._pointers: dict[Buffer, Typed] = {}

    def group(self, group: Typed) -> None:
        code, plan = self.code, self._plan
        homes = {buffer: self._home(array, group) for array, buffer in enumerate(plan.arrays)}
        self._pointers |= {buffer: home for buffer, home in homes.items() if buffer not in plan.copied}
        self._pointers |= {buffer: code.offset(I8, SCRATCH, start) for buffer, start in plan.scratch.items()}
        with code.only_if(self._flag(homes[self._running])):
            for buffer in plan.copied:
                self._copy(buffer, homes[buffer], self._pointer(buffer))
            with code.count(ZERO, LIMIT) as (_, end):
                self.go_on(self._flag(self._pointer(self._running)), group, end)
                self._block(plan.step)
            for buffer in plan.copied:
                if buffer in plan.changed:
                    self._copy(buffer, self._pointer(buffer), homes[buffer])

    def _home(self, array: int, learner: Typed) -> Typed:
        """The address of the learner's part of an array."""
        code, plan, buffer = self.code, self._plan, self._plan.arrays[array]
        pointer, width = self.array(array)
        if array >= len(plan.rows):
            return pointer
        if buffer in plan.widths:
            code.store(code.convert("trunc", width, I32), self._pointer(plan.widths[buffer]))
        size = code.binary("mul", width, plan.rows[array])
        return code.offset(stored_type(buffer.dtype), pointer, code.binary("mul", learner, size))

    def _pointer(self, buffer: Buffer) -> Typed:
        if buffer not in self._pointers:
            self._pointers[buffer] = self.code.cell(vector(stored_type(buffer.dtype), buffer.size))
        return self._pointers[buffer]

    def _flag(self, pointer: Typed) -> Typed:
        return self.code.binary("icmp ne", self.code.load(I8, pointer), 0)

    def _copy(self, buffer: Buffer, source: Typed, target: Typed) -> None:
        size = constant(I64, buffer.size * buffer.dtype.itemsize)
        self.code.call(VOID, "llvm.memcpy.p0.p0.i64", target, source, size, constant(I1, 0))

    def _block(self, block: list[Loop | Control]) -> None:
        for item in block:
            if isinstance(item, Loop):
                Nest(self.code, item, self._pointer, self.fault).emit()
            else:
                self._enter(item)

    def _enter(self, control: Control) -> None:
        code = self.code
        at = code.offset(stored_type(control.buffer.dtype), self._pointer(control.buffer), control.offset)
        if isinstance(control.kind, graph.Pause):
            self.stop_if(self._flag(at))
        elif control.kind.counter is None:
            with code.only_if(self._flag(at)):
                self._block(control.block)
        else:
            with code.count(constant(I32, 0), code.load(I32, at)) as (number, _):
                code.store(number, self._pointer(control.kind.counter))
                self._block(control.block)
