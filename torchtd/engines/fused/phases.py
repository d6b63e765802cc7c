"""Where lanes that share memory must wait for each other.

Tensor code finishes each operator for all lanes before the next. A kernel takes a few lanes at a time through many
operators, which is the same until one of them reads what another writes. There the program is cut into phases.
"""

import itertools

from torchtd.engines.fused.program import WRITES, Program


def split(program: Program) -> list[list[int]]:
    """The live operations, in phases. Constants and carried values belong to none: they are read where needed."""
    ops = program.ops
    live = [number for number in program.live() if ops[number].kind not in ("const", "get", "width", "set")]
    phases: list[list[int]] = [[]]
    read: set[int] = set()
    written: set[tuple[int, int]] = set()  # (array, operator)

    def loop_of(number: int) -> int:
        # A loop over entries is never cut: what it does must not depend on their order.
        return next((opener for opener in ops[number].scope if ops[opener].kind == "each"), number)

    for _, group in itertools.groupby(live, loop_of):
        unit = list(group)
        reads = {ops[number].detail[0] for number in unit if ops[number].kind == "load"}
        writes = {(ops[number].detail[0][0], ops[number].detail[2]) for number in unit if ops[number].kind in WRITES}
        reads = {array for array in reads if program.arrays[array].rows == "learner"}
        writes = {write for write in writes if program.arrays[write[0]].rows == "learner"}
        dirty = {array for array, _ in written}
        if reads & dirty or any(write[0] in read or (write[0] in dirty and write not in written) for write in writes):
            phases.append([])
            read, written = set(), set()
        phases[-1] += unit
        read |= reads
        written |= writes
    return _with_sets(program, phases)


def _with_sets(program: Program, phases: list[list[int]]) -> list[list[int]]:
    """Carry each new value over at the end of the first phase after which its old one is not needed."""
    ops = program.ops
    sets = [number for number, op in enumerate(ops) if op.kind == "set"]
    place = {number: index for index, phase in enumerate(phases) for number in phase}
    last_read = {
        ops[arg].detail: index
        for index, phase in enumerate(phases)
        for number in phase
        for arg in (*ops[number].args, *(ops[opener].args[0] for opener in ops[number].scope))
        if ops[arg].kind == "get"
    }
    copied = {ops[ops[number].args[0]].detail for number in sets if ops[ops[number].args[0]].kind == "get"}
    for number in sets:
        element, value = ops[number].detail[0], ops[number].args[0]
        late = element in copied or ops[value].kind == "get"
        phases[-1 if late else max(place.get(value, 0), last_read.get(element, 0))].append(number)
    return phases
