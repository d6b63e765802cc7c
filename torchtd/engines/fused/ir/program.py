"""One lane's step as a flat list of scalar operations, each defined once."""

import contextlib
import math
import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtd.errors import CannotFuse

BOOL, INT32, INT64 = torch.bool, torch.int32, torch.int64
DTYPES = (BOOL, torch.uint8, torch.int8, torch.int16, INT32, INT64, torch.float32, torch.float64)
WRITES = ("store", "accumulate")
EFFECTS = (*WRITES, "set", "find", "room", "keep", "bound")
SCOPES = ("when", "each", "repeat")
LANES = 2  # traced side by side, which shows whether one reads the other
MAX_OPS = 20_000  # beyond this, compiling takes longer than most runs


class Array(NamedTuple):
    """A tensor that the kernel is given a pointer to."""

    dtype: torch.dtype
    rows: str  # what a row belongs to: "lane", "learner" (shared by its lanes), or "all" (a constant: one row)
    width: int | None  # elements in a row; None if it is known only at run time


class ListArrays(NamedTuple):
    """The arrays of one `primitives.Lists`."""

    length: int
    keys: int
    columns: tuple[int, ...]
    size: float = math.inf  # the most keys that it can ever have


class Loop(NamedTuple):
    rare: bool
    most: int | None


class Element(NamedTuple):
    """A place in each lane's row of an array, to which a load or a store adds its index."""

    array: int
    offset: int


class Op(NamedTuple):
    """Arithmetic kinds are named as in `instructions`. The others, as kind(args; detail):

    const(; bits)          width(; array)          bound(index, size; message)
    get(; element) and set(value; element): small state, which may stay in registers
    load(index; element), and store or accumulate(index, value; element): any other
    when(mask): opens a scope that is skipped if no lane has the mask
    repeat(count; loop): opens a scope that runs until no lane has rounds left. In it, round is the round's number
    find(key, mask; lists)
    room(length; lists): notes that a list may grow by one
    each(mask; lists): opens a scope that runs for each entry. In it, cursor and kept are where the entry is read and
        written, and keep(flag) says whether it stays. With a size in place of lists, it runs for each cursor below that
    """

    kind: str
    dtype: torch.dtype
    args: tuple[int, ...]
    detail: Any
    version: int  # of the memory that a read sees, or an effect's place among the effects
    operator: int  # for an effect, the tensor operator that it came from
    scope: tuple[int, ...]  # the `when`, `each` and `repeat` operations that it is inside, outermost first


class Program:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.arrays: list[Array] = []
        self.messages: list[str] = []  # of the errors that `bound` operations raise
        self.scope: tuple[int, ...] = ()
        self.operator = 0  # counts tensor operators: the writes of one do not wait for each other
        self._effects: list[list[int]] = [[] for _ in range(LANES)]
        self._known: dict[tuple[Any, ...], int] = {}
        self._constants: dict[int, Any] = {}
        self._below: dict[int, int] = {}  # values known to lie in 0 .. n - 1

    def op(
        self,
        kind: str,
        dtype: torch.dtype,
        *args: "Value",
        detail: Any = None,
        version: int = 0,
        lane: int | None = None,
    ) -> "Value":
        """The result of an operation, which is appended unless an equal one is in sight."""
        for arg in args:
            if arg.lane is not None and arg.lane != lane:
                if lane is not None:
                    raise CannotFuse("one environment's result depends on another's")
                lane = arg.lane
        key = kind, dtype, tuple([arg.number for arg in args]), detail, version
        number = self._known.get(key)
        if number is None or not self._in_sight(number):
            if not all(map(self._in_sight, key[2])):
                raise CannotFuse("a value computed inside `when`, `each` or `repeat` is used after it")
            if len(self.ops) > MAX_OPS:
                raise CannotFuse(f"the step unrolls to more than {MAX_OPS:,} scalar operations")
            number = self._known[key] = len(self.ops)
            self.ops.append(
                Op(*key, self.operator * (kind in WRITES), () if kind in ("const", "width") else self.scope)
            )
        return Value(self, number, dtype, lane)

    def effect(self, kind: str, *args: "Value", detail: Any = None, lane: int) -> "Value":
        """Record an operation that changes something, or opens a scope."""
        value = self.op(kind, INT32, *args, detail=detail, version=len(self._effects[lane]), lane=lane)
        self._effects[lane].append(value.number)
        return value

    def check_lanes_agree(self) -> None:
        if any(effects != self._effects[0] for effects in self._effects):
            raise CannotFuse("an environment's result depends on its place in the batch")

    def appends(self) -> Counter[ListArrays]:
        """The most keys that one step can add to each list."""
        counts: Counter[ListArrays] = Counter()
        for op in self.ops:
            if op.kind in ("find", "room"):
                rounds = [self.ops[opener].detail.most for opener in op.scope if self.ops[opener].kind == "repeat"]
                most = min(counts[op.detail] + (math.inf if None in rounds else math.prod(rounds)), op.detail.size)
                if most == math.inf:
                    raise CannotFuse("an episode's history grows inside a loop that has no bound")
                counts[op.detail] = int(most)
        return counts

    def const(self, number: Any, dtype: torch.dtype) -> "Value":
        if dtype not in DTYPES:
            raise CannotFuse(f"it has no {dtype}")
        if dtype.is_floating_point:
            number = float(np.float32(number) if dtype == torch.float32 else number)
            bits = struct.unpack("Q", struct.pack("d", number))[0]
        else:
            low, span = (0, 2) if dtype == BOOL else (torch.iinfo(dtype).min, 256**dtype.itemsize)
            bits = number = (int(bool(number) if dtype == BOOL else number) - low) % span + low
        value = self.op("const", dtype, detail=bits)
        self._constants[value.number] = number
        return value

    def constant(self, value: "Value") -> Any:
        """The number that `value` always is, or None."""
        return self._constants.get(value.number)

    def bound(self, index: "Value", size: "int | Value", message: str) -> "Value":
        """`index` as an int32 that is safe to use. At run time, one out of range raises `message`."""
        if isinstance(size, int) and self.ceiling(index) <= size:
            return index.to(INT32)
        if message not in self.messages:
            self.messages.append(message)
        index = index.to(INT64 if index.dtype == INT64 else INT32)
        limit = size.to(index.dtype) if isinstance(size, Value) else self.const(size, index.dtype)
        safe = self.op("bound", INT32, index, limit, detail=self.messages.index(message))
        return self.assume_below(safe, size if isinstance(size, int) else 2**31)

    def ceiling(self, value: "Value") -> float:
        """An n such that `value` is sure to lie in 0 .. n - 1, or infinity."""
        number = self.constant(value)
        if number is not None:
            return number + 1 if number >= 0 else np.inf
        return 2 if value.dtype == BOOL else self._below.get(value.number, np.inf)

    def assume_below(self, value: "Value", ceiling: float) -> "Value":
        if value.dtype in (INT32, INT64) and ceiling <= min(2**31, self.ceiling(value)):
            self._below[value.number] = int(ceiling)
        return value

    @contextlib.contextmanager
    def inside(self, opener: "Value") -> Iterator[None]:
        self.scope = (*self.scope, opener.number)
        try:
            yield
        finally:
            self.scope = self.scope[:-1]

    def live(self) -> list[int]:
        """The numbers of the operations that an effect depends on, in order."""
        needed = [op.kind in EFFECTS for op in self.ops]
        for number in reversed(range(len(self.ops))):
            if needed[number]:
                for other in (*self.ops[number].args, *self.ops[number].scope):
                    needed[other] = True
        return [number for number, wanted in enumerate(needed) if wanted]

    def by_need(self, numbers: list[int]) -> Iterator[int]:
        """Operations of one scope, with each piece of arithmetic put off until it is needed, which spares registers."""
        waiting = set(numbers)
        stack = [*(n for n in numbers if self.ops[n].kind in (*EFFECTS, "get", "load")), *numbers][::-1]
        while stack:
            if needs := [arg for arg in self.ops[stack[-1]].args if arg in waiting]:
                stack.append(needs[0])
            elif (number := stack.pop()) in waiting:
                waiting.remove(number)
                yield number

    def _in_sight(self, number: int) -> bool:
        scope = self.ops[number].scope
        return scope == self.scope[: len(scope)]


class Value:
    """The result of an operation, in one of the traced lanes or (None) the same in all. Operands share a dtype."""

    __slots__ = ("dtype", "lane", "number", "program")

    def __init__(self, program: Program, number: int, dtype: torch.dtype, lane: int | None) -> None:
        self.program, self.number, self.dtype, self.lane = program, number, dtype, lane

    def same(self, other: "Value | None") -> bool:
        return other is not None and (self.number, self.lane) == (other.number, other.lane)

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else self.program.const(other, self.dtype)

    def to(self, dtype: torch.dtype) -> "Value":
        program, op = self.program, self.program.ops[self.number]
        if dtype == self.dtype:
            return self
        number = program.constant(self)
        if number is not None and (dtype.is_floating_point or np.isfinite(number)):
            return program.const(number, dtype)
        if dtype == BOOL:
            return self.ne(0)
        if dtype not in DTYPES:
            raise CannotFuse(f"it has no {dtype}")
        if op.kind == "cast" and self.dtype == INT64 and program.ops[op.args[0]].dtype == dtype == INT32:
            return Value(program, op.args[0], dtype, self.lane)
        return program.assume_below(program.op("cast", dtype, self), program.ceiling(self))

    def apply(self, kind: str, *others: Any) -> "Value":
        return self.program.op(kind, self.dtype, self, *map(self.like, others))

    def select(self, yes: "Value", no: Any, rarely: bool = False) -> "Value":
        program, no = self.program, yes.like(no)
        if (known := program.constant(self)) is not None:
            return yes if known else no
        if yes.same(no):
            return yes
        chosen = program.op("rarely" if rarely else "select", yes.dtype, self, yes, no)
        return program.assume_below(chosen, max(program.ceiling(yes), program.ceiling(no)))

    def eq(self, other: Any) -> "Value":
        return self._compare("eq", other)

    def ne(self, other: Any) -> "Value":
        return self._compare("ne", other)

    def __lt__(self, other: Any) -> "Value":
        return self._compare("lt", other)

    def __le__(self, other: Any) -> "Value":
        return self._compare("le", other)

    def __gt__(self, other: Any) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Value":
        return self.like(other) <= self

    def __add__(self, other: Any) -> "Value":
        if self.dtype == BOOL:
            return self | other
        return self._arithmetic("add", other, None if self.dtype.is_floating_point else 0, lambda a, b: a + b - 1)

    def __mul__(self, other: Any) -> "Value":
        if self.dtype == BOOL:
            return self & other
        return self._arithmetic("mul", other, 1, lambda a, b: (a - 1) * (b - 1) + 1)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("sub", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("div", other)

    def __and__(self, other: Any) -> "Value":
        if self.dtype == BOOL and 0 in (self.program.constant(self), self.program.constant(self.like(other))):
            return self.like(0)
        return self._arithmetic("and", other, 1 if self.dtype == BOOL else -1, min)

    def __or__(self, other: Any) -> "Value":
        return self._arithmetic("or", other, 0, lambda a, b: np.inf)

    def __xor__(self, other: Any) -> "Value":
        return self.apply("xor", other)

    def __rshift__(self, count: int) -> "Value":
        return self.apply("shr", count)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self.apply("neg") if self.dtype.is_floating_point else self.like(0) - self

    def _compare(self, kind: str, other: Any) -> "Value":
        other, program = self.like(other), self.program
        if (
            kind == "lt"
            and program.constant(other) == 0
            and program.ceiling(self) < np.inf
            and self.dtype in (INT32, INT64)
        ):
            return program.const(False, BOOL)
        return program.op(kind, BOOL, self, other)

    def _arithmetic(self, kind: str, other: Any, identity: int | None, ceiling: Any) -> "Value":
        """Also tracks the range of whole numbers, so that most index checks and 64-bit arithmetic fall away."""
        program, other = self.program, self.like(other)
        if identity is not None and identity in (program.constant(self), program.constant(other)):
            return other if program.constant(self) == identity else self
        if self.dtype not in (INT32, INT64):
            return self.apply(kind, other)
        ceilings = program.ceiling(self), program.ceiling(other)
        top = ceiling(*ceilings)
        if self.dtype == INT64 and top <= 2**31 and max(ceilings) <= 2**31:
            return program.assume_below(self.to(INT32).apply(kind, other.to(INT32)), top).to(INT64)
        return program.assume_below(self.apply(kind, other), top)
