"""Where lanes that share memory must wait for each other.

Tensor code finishes each operator for all lanes before the next. A kernel takes a few lanes at a time through many
operators, which is the same until one of them reads what another writes. There the program is cut into phases.
"""

import itertools

from torchtd.engines.fused.ir import kinds
from torchtd.engines.fused.ir.program import Program, Rows


def loops_around(program: Program, number: int) -> tuple[int, ...]:
    return tuple(opener for opener in program.ops[number].scope if isinstance(program.ops[opener].kind, kinds.Repeat))


def split(program: Program, shared: bool) -> list[list[int]]:
    """The live operations, in phases. Constants belong to none, and no phase of shared lanes straddles a `repeat`."""
    ops = program.ops
    live = [number for number in program.live() if not isinstance(ops[number].kind, kinds.Invariant)]
    if not shared:
        return [live]
    phases: list[list[int]] = [[]]
    read: set[int] = set()
    written: set[tuple[int, int]] = set()  # (array, operator)

    def loop_of(number: int) -> int:
        # A loop over entries is never cut: what it does must not depend on their order.
        return next((opener for opener in ops[number].scope if isinstance(ops[opener].kind, kinds.EntryLoop)), number)

    for _, group in itertools.groupby(live, loop_of):
        unit = list(group)
        reads, writes = _shared_accesses(program, unit)
        dirty = {array for array, _ in written}
        clash = any(write[0] in read or (write[0] in dirty and write not in written) for write in writes)
        straddles = phases[-1] and loops_around(program, phases[-1][-1]) != loops_around(program, unit[0])
        if reads & dirty or clash or straddles:
            phases.append([])
            read, written = set(), set()
        phases[-1] += unit
        read |= reads
        written |= writes
    return phases


def listing(program: Program, phases: list[list[int]]) -> str:
    return "\n".join(f"phase {number}:\n{program.listing(phase)}" for number, phase in enumerate(phases))


def _shared_accesses(program: Program, numbers: list[int]) -> tuple[set[int], set[tuple[int, int]]]:
    """The shared arrays that these operations read, and each (array, operator) that they write."""
    reads, writes = set(), set()
    for number in numbers:
        op = program.ops[number]
        if isinstance(op.kind, kinds.Load) and program.arrays[op.kind.array].rows is Rows.LEARNER:
            reads.add(op.kind.array)
        elif isinstance(op.kind, kinds.Write) and program.arrays[op.kind.array].rows is Rows.LEARNER:
            writes.add((op.kind.array, op.operator))
    return reads, writes
