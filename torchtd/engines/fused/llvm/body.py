"""The operations of one phase, for one block of lanes, as LLVM IR."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchtd.engines.fused.ir.program import SCOPES, ListArrays, Program
from torchtd.engines.fused.llvm.builder import Typed, constant
from torchtd.engines.fused.llvm.instructions import arithmetic, literal
from torchtd.engines.fused.llvm.lanes import RUN, Block

MOST_ROUNDS = constant("i32", 2**31 - 1)


class Round(NamedTuple):
    number: Typed
    taken: Typed  # a cell, to be set if any lane takes this round


class Body:
    """`outside(number)` supplies what is not computed here, and `defined(number, value)` sees what is.

    `fault(flag, message)` is called where an index may be out of range, and `full(flag)` where a list may not
    have room for another step. `rounds` has the loops that the caller runs around this phase.
    """

    def __init__(
        self,
        program: Program,
        block: Block,
        outside: Callable[[int], Typed],
        defined: Callable[[int, Typed], None],
        fault: Callable[[Typed, int], None],
        full: Callable[[Typed], None],
        rounds: Mapping[int, Round],
    ) -> None:
        self._program, self._ops, self._block, self._code = program, program.ops, block, block.code
        self._outside, self._defined, self._fault, self._full = outside, defined, fault, full
        self._rounds = rounds
        self._known: ChainMap[Any, Any] = ChainMap()  # values, and the pointers made for an (array, index)
        self._loads: dict[tuple[Any, ...], int] = {}

    def value(self, number: int) -> Typed:
        op, width = self._ops[number], self._block.width
        if number in self._known:
            return self._known[number]
        if op.kind == "const":
            return literal(op.dtype, op.detail, width)
        if op.kind == "width":
            return self._code.splat(self._code.convert("trunc", self._block.arguments[op.detail].width, "i32"), width)
        return self._outside(number)

    def emit(self, numbers: Sequence[int], depth: int = 0) -> None:
        """Emit operations whose first `depth` scopes are open."""
        ops = self._ops
        numbers = [number for number in numbers if ops[number].kind not in SCOPES]
        self._loads |= {
            (ops[n].scope, ops[n].args, ops[n].detail, ops[n].version): n for n in numbers if ops[n].kind == "load"
        }
        for opener, group in itertools.groupby(numbers, lambda number: ops[number].scope[depth : depth + 1]):
            if not opener:
                for number in self._program.by_need(list(group)):
                    self._emit_one(number)
            elif ops[opener[0]].kind == "each":
                self._each(opener[0], list(group), depth + 1)
            elif ops[opener[0]].kind == "repeat":
                self._repeat(opener[0], list(group), depth + 1)
            else:
                with self._code.only_if(self._code.any(self.value(ops[opener[0]].args[0]))), self._scope():
                    self.emit(list(group), depth + 1)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _define(self, number: int, value: Typed) -> None:
        self._known[number] = value
        self._defined(number, value)

    def _emit_one(self, number: int) -> None:
        op, code, block = self._ops[number], self._code, self._block
        if number in self._known:  # an element of an earlier run of loads, or a loop's own counter
            return
        args = [self.value(arg) for arg in op.args]
        if op.kind == "get":
            self._define(number, block.get(*op.detail))
        elif op.kind == "set":
            array, element = op.detail
            block.set(array, element, args[0])
        elif op.kind == "load":
            self._load(number)
        elif op.kind in ("store", "accumulate"):
            array, offset = op.detail
            getattr(block, op.kind)(array, self._pointers(array, op.args[0]), offset, args[1])
        elif op.kind == "bound":
            self._fault(code.any(code.binary("icmp uge", *args)), op.detail)
            self._define(number, code.convert("trunc", args[0], "i32"))
        elif op.kind == "find":
            self._define(number, self._find(op.detail, *args))
        elif op.kind == "room":
            self._stop_when_full(op.detail, args[0])
        else:
            self._define(number, arithmetic(code, op.kind, op.dtype, self._ops[op.args[0]].dtype, args))

    def _pointers(self, array: int, index: int) -> list[Typed]:
        if (array, index) not in self._known:
            self._known[array, index] = self._block.pointers(array, self.value(index))
        return self._known[array, index]

    def _load(self, number: int) -> None:
        op, block = self._ops[number], self._block
        array, offset = op.detail
        pointers = self._pointers(array, op.args[0])
        run = [self._loads.get((op.scope, op.args, (array, offset + step), op.version), -1) for step in range(RUN)]
        if block.width % RUN == 0 and all(other >= number and other not in self._known for other in run):
            for other, value in zip(run, block.load_run(array, pointers, offset), strict=True):
                self._define(other, value)
        else:
            self._define(number, block.load(array, pointers, offset))

    def _find(self, lists: ListArrays, key: Typed, mask: Typed) -> Typed:
        code, block = self._code, self._block
        places = code.cell(key.type, constant("i32", 0, block.width))
        with code.each_lane(mask) as lane:
            place, length = block.single(lane).find(lists, code.lane(key, lane))
            code.store(place, code.offset("i32", places, lane))
            self._stop_when_full(lists, length)
        return code.load(key.type, places)

    def _stop_when_full(self, lists: ListArrays, length: Typed) -> None:
        code = self._code
        needed = code.convert("zext", code.binary("add", length, self._program.appends()[lists]), "i64")
        capacity = code.splat(self._block.arguments[lists.keys].width, length.width)
        self._full(code.any(code.binary("icmp sgt", needed, capacity)))

    def _repeat(self, opener: int, numbers: list[int], depth: int) -> None:
        ops, code, block = self._ops, self._code, self._block
        count = self.value(ops[opener].args[0])

        def going(number: Typed) -> Typed:
            return code.any(code.binary("icmp slt", code.splat(number, block.width), count))

        def one_round(number: Typed) -> None:
            with self._scope():
                for counter in numbers:
                    if (ops[counter].kind, ops[counter].detail) == ("round", opener):
                        self._define(counter, code.splat(number, block.width))
                self.emit(numbers, depth)

        if shared := self._rounds.get(opener):
            with code.only_if(going(shared.number)):
                code.store(constant("i1", 1), shared.taken)
                one_round(shared.number)
        elif ops[opener].detail.rare and block.width > 1:
            used = [(ops[number].kind, ops[number].detail) for number in numbers if ops[number].kind in ("get", "set")]
            with (
                self._lane_by_lane(code.binary("icmp sgt", count, 0), [opener, *numbers]) as (inner, lane),
                block.lend(inner._block, lane, used),
            ):
                inner._repeat(opener, numbers, depth)
        else:
            with code.count(constant("i32", 0), MOST_ROUNDS) as (number, end):
                code.leave_unless(going(number), end)
                one_round(number)

    @contextlib.contextmanager
    def _lane_by_lane(self, mask: Typed, numbers: list[int]) -> Iterator[tuple["Body", Typed]]:
        """Loop over the lanes of `mask`. Yields a body for these operations in scalar code, and the lane."""
        ops, code, block = self._ops, self._code, self._block
        depth = min(len(ops[number].scope) for number in numbers)
        users = {user for number in numbers for user in (number, *ops[number].scope[depth:])}
        inputs = {arg for user in users for arg in ops[user].args if ops[arg].kind != "const"} - set(numbers)
        vectors = {number: self.value(number) for number in sorted(inputs)}
        with code.each_lane(code.binary("and", mask, block.exists)) as lane:
            scalars = {number: code.lane(value, lane) for number, value in vectors.items()}
            single = block.single(lane)
            yield Body(self._program, single, scalars.__getitem__, lambda *_: None, self._fault, self._full, {}), lane

    def _each(self, opener: int, numbers: list[int], depth: int) -> None:
        """Lists differ in length, so this takes one lane at a time, in scalar code."""
        ops, code = self._ops, self._code
        for number in numbers:
            if ops[number].kind == "get":  # it is the same for every entry
                self._emit_one(number)
        numbers = [number for number in numbers if ops[number].kind != "get"]
        with self._lane_by_lane(self.value(ops[opener].args[0]), numbers) as (inner, _):
            if isinstance(size := ops[opener].detail, int):  # LLVM turns this loop into vectors of places
                with code.count(constant("i32", 0), constant("i32", size)) as (cursor, _):
                    inner._known.update({number: cursor for number in numbers if ops[number].kind == "cursor"})
                    inner.emit(numbers, depth)
                return
            length, kept_cell = inner._block.row(ops[opener].detail.length), code.cell("i32", constant("i32", 0))
            with code.count(constant("i32", 0), code.load("i32", length)) as (cursor, _):
                counters = {"cursor": cursor, "kept": code.load("i32", kept_cell)}
                inner._known.update({n: counters[ops[n].kind] for n in numbers if ops[n].kind in counters})
                *body, keep = numbers
                inner.emit(body, depth)
                stays = code.convert("zext", inner.value(ops[keep].args[0]), "i32")
                code.store(code.binary("add nsw", counters["kept"], stays), kept_cell)
            code.store(code.load("i32", kept_cell), length)
