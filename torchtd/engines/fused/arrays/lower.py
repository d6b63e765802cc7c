"""Turns the tape of one learner's step into a graph."""

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from torchtd.engines.fused.arrays.graph import Buffer, Close, Open, Pause, View
from torchtd.engines.fused.arrays.operators import Call, Checked, lowering_for
from torchtd.engines.fused.arrays.storages import Storages
from torchtd.engines.fused.ir.kinds import ListArrays
from torchtd.engines.fused.ir.program import BOOL, INT32, Value
from torchtd.engines.fused.record import events
from torchtd.engines.fused.record.tape import Tape, tensors_in
from torchtd.errors import CannotFuse
from torchtd.ops.primitives import Hash


@dataclasses.dataclass(frozen=True)
class Hashed:
    function: Hash
    constants: tuple[int, ...]

    def __call__(self, number: Value) -> Value:
        return self.function(number, *self.constants)

    def __str__(self) -> str:
        return "hash"


class Events:
    """A method for each kind of event, which takes its fields. An opener takes in the events up to its `End`."""

    def __init__(self, storages: Storages, tape: Tape) -> None:
        self._storages, self._graph, self._events = storages, storages.graph, iter(tape.events)
        self._rounds: float = 1  # how often one step can come to the present event
        self.room: Counter[ListArrays] = Counter()  # the most that one step can add to each list

    def until_end(self) -> None:
        methods: dict[type[events.Event], Callable[..., None]] = {
            events.Operator: self.operator,
            events.Adopt: self._storages.adopt,
            events.Refuse: self.refuse,
            events.When: self.when,
            events.Repeat: self.repeat,
            events.MakeRoom: self.make_room,
            events.Grown: self.grown,
            events.Carry: self._storages.carry,
            events.InRange: self.in_range,
            events.Hashed: self.hashed,
        }
        for event in self._events:
            if isinstance(event, events.End):
                return
            methods[type(event)](*event)

    def operator(self, *fields: Any) -> None:
        call = Call(*fields, self._storages)  # type: ignore[call-arg]
        try:
            results = lowering_for(call.func, call.name)(call)
            for output, view in zip(tensors_in([call.result]), results, strict=False):
                self._storages.write(output, view)
        except CannotFuse as error:
            raise CannotFuse(f"in {call.func}, {error}") from None

    def refuse(self, cause: str) -> None:
        raise CannotFuse(cause)

    def when(self, mask: Tensor) -> None:
        storages, facts = self._storages, self._storages.facts
        flag = self._largest(storages.cast(storages.read(mask), BOOL))
        if flag.node.size == 1:
            storages.facts = facts | {flag.node: self._graph.fill(True, BOOL)}
        with self._inside(Open(None), flag):
            self.until_end()
        storages.facts = facts

    def repeat(self, count: Tensor, rare: bool, most: int | None, number: Tensor, going: Tensor) -> None:
        storages, graph, counter, outer = self._storages, self._graph, Buffer(1, INT32), self._rounds
        counts = storages.cast(storages.read(count), INT32)
        self._rounds = math.inf if most is None else outer * most
        with self._inside(Open(counter), self._largest(counts)):
            storages.forget()
            present = storages.fetch(counter)
            present.node.ceiling = min(counts.node.ceiling, 2**31)
            storages.write(number, present.picked([]))
            alike = not any(counts.place.strides)
            storages.write(going, graph.fill(True, BOOL) if alike else graph.map(Value.__lt__, present, counts))
            self.until_end()
        self._rounds = outer

    def make_room(self, tensors: Sequence[Tensor]) -> None:
        self.grown(tensors, math.inf, coming=1)

    def grown(self, tensors: Sequence[Tensor], size: float, coming: int = 0) -> None:
        """Pause after this step if the next one may not fit."""
        length, keys, *columns = map(self._storages.array_of, tensors)
        lists = ListArrays(length, keys, tuple(columns), size)
        most = min(self.room[lists] + self._rounds, size)
        if most == math.inf:
            raise CannotFuse("an episode's history grows inside a loop that has no bound")
        self.room[lists] = int(most)

        def full(length: Value, width: Value) -> Value:
            return length + (coming + self.room[lists]) > width  # a loop's body is made after `room` is complete

        longest = self._largest(self._storages.read(tensors[0]))
        self._graph.effect(Pause(), self._graph.map(full, longest, self._storages.width(keys)))

    def in_range(self, index: Tensor, size: int, message: str, safe: Tensor) -> None:
        operands = self._storages.read(index), self._graph.fill(size, INT32)
        self._storages.write(safe, self._graph.map(Checked(message, wraps=False), *operands))

    def hashed(self, function: Hash, number: Tensor, constants: Sequence[int], result: Tensor) -> None:
        self._storages.write(result, self._graph.map(Hashed(function, tuple(constants)), self._storages.read(number)))

    def _largest(self, view: View) -> View:
        return self._graph.reduce("amax", view, range(len(view.shape))).picked([])

    @contextlib.contextmanager
    def _inside(self, kind: Open, count: View) -> Iterator[None]:
        graph, outer = self._graph, self._graph.scope
        graph.scope = (*outer, graph.effect(kind, count))
        yield
        graph.scope = outer
        graph.effect(Close())
