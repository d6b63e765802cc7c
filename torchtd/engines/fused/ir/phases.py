"""Where lanes that share memory must wait for each other.

Tensor code finishes each operator for all lanes before the next. A kernel takes a few lanes at a time through many
operators, which is the same until one of them reads what another writes. There the program is cut into phases.
"""

import itertools

from torchtd.engines.fused.ir.program import WRITES, Program


def loops_around(program: Program, number: int) -> tuple[int, ...]:
    return tuple(opener for opener in program.ops[number].scope if program.ops[opener].kind == "repeat")


def split(program: Program, shared: bool) -> list[list[int]]:
    """The live operations, in phases. Constants belong to none, and no phase of shared lanes straddles a `repeat`."""
    ops = program.ops
    live = [number for number in program.live() if ops[number].kind not in ("const", "width")]
    if not shared:
        return [live]
    phases: list[list[int]] = [[]]
    read: set[int] = set()
    written: set[tuple[int, int]] = set()  # (array, operator)

    def loop_of(number: int) -> int:
        # A loop over entries is never cut: what it does must not depend on their order.
        return next((opener for opener in ops[number].scope if ops[opener].kind == "each"), number)

    for _, group in itertools.groupby(live, loop_of):
        unit = list(group)
        reads = {ops[number].detail.array for number in unit if ops[number].kind == "load"}
        writes = {(ops[number].detail.array, ops[number].operator) for number in unit if ops[number].kind in WRITES}
        reads = {array for array in reads if program.arrays[array].rows == "learner"}
        writes = {write for write in writes if program.arrays[write[0]].rows == "learner"}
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
