"""What each element of each tensor is, in terms of the program.

Elements are tracked by their place in the tensor's storage. So views need no rules of their own, and a write
through one view is seen through every other, as it is in torch.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd.engines.fused.program import DTYPES, INT32, Array, Program, Value
from torchtd.errors import CannotFuse
from torchtd.state import State

LANES = 2  # traced side by side, which shows whether one reads the other
REGISTER_LIMIT = 32  # state with no more elements than this a lane lives in loop variables
INLINE_LIMIT = 8  # a constant table this small is looked up by selects, not by a load
UNROLL_LIMIT = 1024  # elements a lane in one operator

INDEX_ERROR = "an index in the env, rule or policy is out of range; engine='tensor' shows where"

Term = tuple[Value, int, int]  # an index, the size of its axis, and the axis's stride


@functools.lru_cache(maxsize=4096)
def _places(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> np.ndarray:
    steps = [np.arange(size) * stride for size, stride in zip(shape, strides, strict=True)]
    return np.asarray(sum(np.ix_(*steps), offset))


def places(tensor: Tensor) -> np.ndarray:
    """Where each element lies in the storage."""
    if tensor.numel() > LANES * UNROLL_LIMIT:
        raise CannotFuse(f"a tensor of shape {list(tensor.shape)} is too large to unroll")
    return _places(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def each(function: Any, *arrays: Any) -> np.ndarray:
    """Apply a scalar function to broadcast arrays of objects."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


class Registers:
    """A storage whose elements are values of the program."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def read(self, place: int, terms: Sequence[Term] = ()) -> Value:
        if not terms:
            return self.values[place]
        (index, size, stride), *rest = terms
        options = [self.read(place + choice * stride, rest) for choice in range(size)]
        for bit in range((size - 1).bit_length()):
            odd = (index & (1 << bit)).ne(0)
            pairs = [options[first : first + 2] for first in range(0, len(options), 2)]
            options = [odd.select(pair[-1], pair[0]) for pair in pairs]
        return options[0]

    def write(self, place: int, terms: Sequence[Term], value: Value, accumulate: bool) -> None:
        for choices in itertools.product(*(range(size) for _, size, _ in terms)):
            hit = value.program.const(True, torch.bool)
            target = place
            for choice, (index, _, stride) in zip(choices, terms, strict=True):
                hit, target = hit & index.eq(choice), target + choice * stride
            old = self.read(target)
            self.values[target] = hit.select(old + value if accumulate else value, old)


class Carried(Registers):
    """Small state. An element is fetched when it is first read, and put back by `flush`."""

    def __init__(self, shadows: "Shadows", array: int, dtype: torch.dtype, row: int) -> None:
        super().__init__(np.full(LANES * row, None))
        self.shadows, self.array, self.dtype, self.row = shadows, array, dtype, row
        self._stored, self._versions = self.values.copy(), [0] * (LANES * row)

    def read(self, place: int, terms: Sequence[Term] = ()) -> Value:
        if not terms and self.values[place] is None:
            detail = self.array, place % self.row, self._versions[place]
            fetched = self.shadows.program.op("get", self.dtype, detail=detail, lane=place // self.row)
            self.values[place] = self._stored[place] = fetched
        return super().read(place, terms)

    def flush(self) -> None:
        for place, (value, stored) in enumerate(zip(self.values, self._stored, strict=True)):
            if value is not None and not value.same(stored):
                self.shadows.effect("set", value, detail=(self.array, place % self.row), lane=place // self.row)
                self._stored[place] = value
                self._versions[place] += 1

    def forget_changes(self, before: np.ndarray) -> None:
        """After a scope that may have been skipped, what it fetched or changed must be fetched again."""
        for place, (value, old) in enumerate(zip(self.values, before, strict=True)):
            if value is not None and not value.same(old):
                self.values[place] = self._stored[place] = None


class Pointer:
    """A storage that stays in memory, and is read and written by loads and stores."""

    def __init__(self, shadows: "Shadows", array: int, row: int) -> None:
        self.shadows, self.array, self.row = shadows, array, row
        self.versions = [0] * LANES  # each lane's writes so far: a load is reused only within one version
        self.spec = shadows.program.arrays[array]

    def read(self, place: int, terms: Sequence[Term]) -> Value:
        lane, index, offset = self._address(place, terms)
        detail = self.array, offset, self.versions[lane or 0]
        return self.shadows.program.op("load", self.spec.dtype, index, detail=detail, lane=lane)

    def write(self, place: int, terms: Sequence[Term], value: Value, accumulate: bool) -> None:
        shared = self.spec.rows == "learner"
        if accumulate and not shared:
            value = self.read(place, terms) + value
        lane, index, offset = self._address(place, terms)
        kind = "accumulate" if accumulate and shared else "store"
        self.shadows.effect(kind, index, value, detail=(self.array, offset), lane=lane)
        self.versions[lane or 0] += 1

    def read_rows(self, indices: Sequence[Value]) -> np.ndarray:
        """Each lane's element at an index that is known to be in range."""
        return np.array([self.read(lane * self.row, [(index, 1, 1)]) for lane, index in enumerate(indices)])

    def write_rows(self, indices: Sequence[Value], values: np.ndarray) -> None:
        for lane, (index, value) in enumerate(zip(indices, values, strict=True)):
            self.write(lane * self.row, [(index, 1, 1)], value, accumulate=False)

    def invalidate(self) -> None:
        self.versions = [version + 1 for version in self.versions]

    def _address(self, place: int, terms: Sequence[Term]) -> tuple[int | None, Value, int]:
        lane, offset = (None, place) if self.spec.rows == "all" else divmod(place, self.row)
        if offset + sum((size - 1) * stride for _, size, stride in terms) >= self.row:
            raise CannotFuse("one environment's result depends on another's")
        index = self.shadows.program.const(0, INT32)
        for term, _, stride in terms:
            index = index + term * stride
        return lane, index, offset


class Shadows:
    def __init__(self, program: Program, state: State) -> None:
        self.program = program
        self.constants: list[Tensor] = []  # the arrays that follow the state's own
        self.operator = 0  # counts tensor operators: the writes of one do not wait for each other
        self._carried: list[Carried] = []
        self._stores: dict[int, Registers | Pointer] = {}
        self._tables: dict[int, Pointer] = {}
        self._dtypes: dict[int, torch.dtype] = {}
        self._made: dict[int, Tensor] = {}  # held, so that no storage's address is used twice
        self._effects: list[list[int]] = [[] for _ in range(LANES)]
        for array, (tensor, per_learner, open_ended) in enumerate(state.slots):
            if tensor.dtype not in DTYPES:
                raise CannotFuse(f"it has no {tensor.dtype}")
            row, shared = tensor[0].numel(), per_learner and state.shared
            program.arrays.append(Array(tensor.dtype, "learner" if shared else "lane", None if open_ended else row))
            store: Registers | Pointer
            if shared or open_ended or row > REGISTER_LIMIT:
                store = Pointer(self, array, row)
            else:
                store = Carried(self, array, tensor.dtype, row)
                self._carried.append(store)
            self._stores[_key(tensor)], self._dtypes[_key(tensor)] = store, tensor.dtype

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether the tensor depends on the state. Anything else is a constant."""
        return tensor.numel() > 0 and _key(tensor) in self._stores

    def own(self, tensor: Tensor) -> None:
        """Note a tensor that the step itself has made, and so may change."""
        self._made[_key(tensor)] = tensor

    def may_change(self, tensor: Tensor) -> bool:
        return _key(tensor) in self._made or _key(tensor) in self._stores

    def freeze(self, tensor: Tensor) -> None:
        """Take down what a constant holds, before torch overwrites it with the example's numbers."""
        if tensor.numel():
            self._writable(tensor, whole=False)

    def pointer(self, tensor: Tensor) -> Pointer:
        store = self._stores[_key(tensor)]
        assert isinstance(store, Pointer)
        return store

    def read(self, tensor: Tensor) -> np.ndarray:
        where = places(tensor)
        if not self.is_traced(tensor):
            return each(
                lambda number: self.program.const(number, tensor.dtype), np.array(tensor.tolist(), dtype=object)
            )
        store = self._store(tensor)
        if type(store) is Registers:
            return np.asarray(store.values[where], dtype=object)
        return each(lambda place: store.read(place, ()), where)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        where, store, dtype = places(tensor), self._writable(tensor, whole=True), tensor.dtype
        if any(value.dtype != dtype for value in values.flat):
            values = each(lambda value: value.to(dtype), values)
        if isinstance(store, Registers):
            store.values[where[None]] = values
        else:
            for place, value in np.broadcast(where, values):
                store.write(int(place), (), value, accumulate=False)

    def read_at(self, tensor: Tensor, coordinates: Sequence[np.ndarray], wrap: bool) -> np.ndarray:
        """tensor[coordinates], with one broadcast array of ints or values for each axis."""
        store = self._store(tensor) if self.is_traced(tensor) else self._table(tensor)
        self._check_size(coordinates)
        return each(lambda *point: store.read(*self._locate(store, tensor, point, wrap)), *coordinates)

    def write_at(
        self, tensor: Tensor, coordinates: Sequence[np.ndarray], values: np.ndarray, wrap: bool, accumulate: bool
    ) -> None:
        store = self._writable(tensor, whole=False)
        self._check_size(coordinates)
        for value, *point in np.broadcast(values, *coordinates):
            store.write(*self._locate(store, tensor, point, wrap), value.to(tensor.dtype), accumulate)

    def effect(self, kind: str, *args: Value, detail: Any, lane: int | None, dtype: torch.dtype = INT32) -> Value:
        """Record an operation that changes something. The lanes' n-th effects must be one and the same operation."""
        assert lane is not None
        done = self._effects[lane]
        value = self.program.op(kind, dtype, *args, detail=(detail, len(done), self.operator), lane=lane)
        done.append(value.number)
        return value

    @contextlib.contextmanager
    def inside(self, kind: str, masks: np.ndarray, detail: Any = None) -> Iterator[Value]:
        """Record operations inside a `when` or an `each`."""
        self._flush()
        before = [carried.values.copy() for carried in self._carried]
        openers = [self.effect(kind, mask, detail=detail, lane=lane) for lane, mask in enumerate(masks)]
        with self.program.inside(openers[0]):
            yield openers[0]
            self._flush()
        for carried, values in zip(self._carried, before, strict=True):
            carried.forget_changes(values)

    def finish(self) -> None:
        self._flush()
        if any(effects != self._effects[0] for effects in self._effects):
            raise CannotFuse("an environment's result depends on its place in the batch")

    def _flush(self) -> None:
        for carried in self._carried:
            carried.flush()

    def _store(self, tensor: Tensor) -> Registers | Pointer:
        if self._dtypes[_key(tensor)] != tensor.dtype:
            raise CannotFuse("a tensor is viewed as another dtype")
        return self._stores[_key(tensor)]

    def _writable(self, tensor: Tensor, whole: bool) -> Registers | Pointer:
        if (key := _key(tensor)) not in self._stores:
            overwritten = whole and tensor.untyped_storage().nbytes() == tensor.nbytes
            values = np.empty(tensor.numel(), object) if overwritten else self.read(_storage(tensor))
            self._stores[key], self._dtypes[key] = Registers(values), tensor.dtype
        return self._store(tensor)

    def _table(self, tensor: Tensor) -> Registers | Pointer:
        flat = _storage(tensor)
        if len(flat) <= INLINE_LIMIT:
            return Registers(self.read(flat))
        if tensor.dtype not in DTYPES or len(flat) >= 2**31:
            raise CannotFuse(f"it cannot look up a table of {len(flat):,} {tensor.dtype}")
        temporary = _key(tensor) in self._made  # the step may yet overwrite it
        if temporary or _key(tensor) not in self._tables:
            self.program.arrays.append(Array(tensor.dtype, "all", None))
            self.constants.append(flat.clone() if temporary else flat)
            self._tables[_key(tensor)] = Pointer(self, len(self.program.arrays) - 1, len(flat))
        return self._tables[_key(tensor)]

    def _locate(
        self, store: Registers | Pointer, tensor: Tensor, point: Sequence[int | Value], wrap: bool
    ) -> tuple[int, list[Term]]:
        place, terms = int(tensor.storage_offset()), []
        for index, size, stride in zip(point, tensor.shape, tensor.stride(), strict=True):
            known = self.program.constant(index) if isinstance(index, Value) else index
            if known is not None:
                place += int(known) % size * stride
                continue
            assert isinstance(index, Value)
            limit: int | Value = size
            if isinstance(store, Pointer) and store.spec.rows != "all" and store.spec.width is None:
                limit = self.program.op("width", INT32, detail=store.array)
            if wrap:
                index = (index < 0).select(index + size, index, rarely=True)
            terms.append((self.program.bound(index, limit, INDEX_ERROR), size, stride))
        if isinstance(store, Registers) and math.prod(size for _, size, _ in terms) > UNROLL_LIMIT:
            raise CannotFuse(f"a tensor of shape {list(tensor.shape)} is too large to unroll")
        return place, terms

    @staticmethod
    def _check_size(coordinates: Sequence[np.ndarray]) -> None:
        shape = np.broadcast_shapes(*(np.shape(axis) for axis in coordinates))
        if math.prod(shape) > LANES * UNROLL_LIMIT:
            raise CannotFuse(f"a tensor of shape {list(shape)} is too large to unroll")


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
