"""The kernel's loops, as LLVM IR.

A group is what one thread takes through time: a block of learners with one environment each, whose small state stays
in registers; or one learner, whose environments go through each phase of each step a block at a time.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchtd.engines.fused import phases
from torchtd.engines.fused.body import MOST_ROUNDS, Body, Round
from torchtd.engines.fused.builder import Builder, Typed, constant, stored_type, vector
from torchtd.engines.fused.lanes import Argument, Block
from torchtd.engines.fused.program import Program

# `arrays` holds a pointer and a row width for each array. Threads claim `claim` groups at a time, and run each for
# at most `limit` steps. A thread returns the group that it was in when it was stopped, or -1 when none was left.
SIGNATURE = (
    "i64 @run(ptr %arrays, ptr %control, ptr noalias %scratch, i64 %learners, i64 %envs, i64 %claim, i64 %limit)"
)

# Places in `control`, an array of i64, each on its own cache line
NEXT_GROUP, STOP, FAULT, CONTROL_SIZE = 0, 16, 32, 48

ZERO = constant("i64", 0)


class Source(NamedTuple):
    text: str
    scratch: int  # bytes a block of environments


def emit(program: Program, running: int, width: int, shared: bool) -> Source:
    return _Kernel(program, running, width, shared).source()


class _Kernel:
    def __init__(self, program: Program, running: int, width: int, shared: bool) -> None:
        self.program, self.ops, self.running, self.width, self.shared = program, program.ops, running, width, shared
        self.code = code = Builder()
        self.phases = phases.split(program, shared)
        self.learners, self.envs = Typed("i64", "%learners"), Typed("i64", "%envs")
        self.arguments = []
        for array, spec in enumerate(program.arrays):
            pointer, row = (code.offset("i64", Typed("ptr", "%arrays"), 2 * array + part) for part in range(2))
            row = code.load("i64", row) if spec.width is None else constant("i64", spec.width)
            self.arguments.append(Argument(spec, code.load("ptr", pointer), row))
        self.spills: dict[int, int] = {}  # where in a block's scratch each value waits for a later phase
        self.scratch = 0
        for phase in self.phases:
            for number in self._inputs(phase):
                if number not in self.spills:
                    self.spills[number] = self.scratch
                    self.scratch += self.ops[number].dtype.itemsize * width

    def source(self) -> Source:
        code, claim = self.code, Typed("i64", "%claim")
        groups = self.learners
        if not self.shared:
            groups = code.binary("udiv", code.binary("add", groups, self.width - 1), self.width)
        stopped_in = code.cell("i64", constant("i64", -1))
        with code.loop() as finished:
            first = code.let("i64", f"atomicrmw add {self._control(NEXT_GROUP)}, {claim} monotonic")
            code.leave_unless(code.binary("icmp slt", first, groups), finished)
            with code.count(first, code.intrinsic("umin", code.binary("add", first, claim), groups)) as (group, _):
                (self._one_learner if self.shared else self._block_of_learners)(group, stopped_in)
                code.leave_unless(code.binary("icmp slt", code.load("i64", stopped_in), 0), finished)
        code.do(f"ret {code.load('i64', stopped_in)}")
        return Source(code.function(SIGNATURE), self.scratch)

    def _block_of_learners(self, group: Typed, stopped_in: Typed) -> None:
        code, (phase,) = self.code, self.phases
        ops = [self.ops[number] for number in phase]
        changed = dict.fromkeys(op.detail for op in ops if op.kind == "set")
        elements = dict.fromkeys([(self.running, 0), *changed, *(op.detail for op in ops if op.kind == "get")])
        block = self._block(ZERO, code.binary("mul", group, self.width), self.learners, group)
        block.hold(elements)
        with code.count(ZERO, Typed("i64", "%limit")) as (_, end):
            self._go_on(code.any(block.get(self.running, 0)), group, stopped_in, end)
            self._phase(phase, block, Typed("ptr", "%scratch"), {})
        block.release(changed)

    def _one_learner(self, learner: Typed, stopped_in: Typed) -> None:
        code = self.code
        first = code.binary("mul", learner, self.envs)
        with code.count(ZERO, Typed("i64", "%limit")) as (_, end):
            running = code.load("i8", code.offset("i8", self.arguments[self.running].pointer, first))
            self._go_on(code.binary("icmp ne", running, 0), learner, stopped_in, end)
            self._all_lanes(self.phases, learner, {})

    def _all_lanes(self, sequence: Iterable[Sequence[int]], learner: Typed, rounds: dict[int, Round]) -> None:
        """Take every lane through each phase in turn. The phases inside a `repeat` run once for each round."""
        code, first = self.code, self.code.binary("mul", learner, self.envs)

        def next_loop(phase: Sequence[int]) -> tuple[int, ...]:
            return phases.loops_around(self.program, phase[0])[len(rounds) :][:1]

        for opener, group in itertools.groupby(sequence, next_loop):
            if opener:
                with code.count(constant("i32", 0), MOST_ROUNDS) as (number, end):
                    taken = code.cell("i1", constant("i1", 0))
                    self._all_lanes(group, learner, rounds | {opener[0]: Round(number, taken)})
                    code.leave_unless(code.load("i1", taken), end)
                continue
            for phase in group:
                with code.count(ZERO, self.envs, self.width) as (env, _):
                    start = code.binary("mul", code.binary("udiv", env, self.width), self.scratch)
                    scratch = code.offset("i8", Typed("ptr", "%scratch"), start)
                    self._phase(phase, self._block(first, env, self.envs, learner), scratch, rounds)

    def _phase(self, phase: Sequence[int], block: Block, scratch: Typed, rounds: dict[int, Round]) -> None:
        code, ops = self.code, self.ops

        def spill(number: int) -> Typed:
            return code.offset("i8", scratch, self.spills[number])

        def outside(number: int) -> Typed:
            dtype = ops[number].dtype
            return code.from_memory(code.load(vector(stored_type(dtype), self.width), spill(number)), dtype)

        def defined(number: int, value: Typed) -> None:
            if number in self.spills:
                code.store(code.convert("zext", value, stored_type(ops[number].dtype)), spill(number))

        Body(self.program, block, outside, defined, self._fault, self._stop_if, rounds).emit(phase)

    def _inputs(self, phase: Sequence[int]) -> list[int]:
        """What a phase uses and does not compute, but for constants."""
        ops = self.ops
        used = {arg for number in phase for user in (number, *ops[number].scope) for arg in ops[user].args}
        return sorted(number for number in used.difference(phase) if ops[number].kind not in ("const", "width"))

    def _block(self, base: Typed, first: Typed, stop: Typed, learner: Typed) -> Block:
        code = self.code
        count = code.intrinsic("umin", code.binary("sub", stop, first), constant("i64", self.width))
        return Block(code, self.arguments, self.width, code.binary("add", base, first), count, learner)

    def _go_on(self, running: Typed, group: Typed, stopped_in: Typed, end: str) -> None:
        """Leave for `end` if the group has finished or the threads have been told to stop."""
        code = self.code
        code.leave_unless(running, end)
        free = code.binary("icmp eq", code.let("i64", f"load atomic i64, {self._control(STOP)} monotonic, align 8"), 0)
        code.store(code.select(free, constant("i64", -1), group), stopped_in)
        code.leave_unless(free, end)

    def _stop_if(self, condition: Typed) -> None:
        with self.code.only_if(condition, rarely=True):
            self.code.do(f"store atomic i64 1, {self._control(STOP)} monotonic, align 8")

    def _fault(self, condition: Typed, message: int) -> None:
        with self.code.only_if(condition, rarely=True):
            self.code.do(f"store atomic i64 {message + 1}, {self._control(FAULT)} monotonic, align 8")
            self.code.leave("ret i64 -1")

    def _control(self, place: int) -> Typed:
        return self.code.offset("i64", Typed("ptr", "%control"), place)
