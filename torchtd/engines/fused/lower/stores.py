"""The three ways in which the elements of a storage are held."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from torchtd.engines.fused.ir import kinds
from torchtd.engines.fused.ir.program import INT32, MixesLearners, Program, Rows, Value
from torchtd.engines.fused.record.tape import LANES
from torchtd.errors import CannotFuse

Term = tuple[Value, int, int]  # an index, the size of its axis, and the axis's stride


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

    def __init__(self, program: Program, array: int, dtype: torch.dtype, row: int) -> None:
        super().__init__(np.full(LANES * row, None))
        self.program, self.array, self.dtype, self.row = program, array, dtype, row
        self._stored, self._versions = self.values.copy(), [0] * (LANES * row)

    def read(self, place: int, terms: Sequence[Term] = ()) -> Value:
        if not terms and self.values[place] is None:
            lane, offset = divmod(place, self.row)
            fetched = self.program.op(
                kinds.Get(self.array, offset), self.dtype, version=self._versions[place], lane=lane
            )
            self.values[place] = self._stored[place] = fetched
        return super().read(place, terms)

    def flush(self) -> None:
        for place, (value, stored) in enumerate(zip(self.values, self._stored, strict=True)):
            if value is not None and not value.same(stored):
                if any(isinstance(self.program.ops[opener].kind, kinds.EntryLoop) for opener in self.program.scope):
                    raise CannotFuse("a variable is set inside `each`")
                lane, offset = divmod(place, self.row)
                self.program.effect(kinds.Set(self.array, offset), value, lane=lane)
                self._stored[place] = value
                self._versions[place] += 1

    def invalidate(self) -> None:
        self.values[:] = self._stored[:] = None
        self._versions = [version + 1 for version in self._versions]

    def forget_changes(self, before: np.ndarray) -> None:
        """After a scope that may have been skipped, what it fetched or changed must be fetched again."""
        for place, (value, old) in enumerate(zip(self.values, before, strict=True)):
            if value is not None and not value.same(old):
                self.values[place] = self._stored[place] = None


class Pointer:
    """A storage that stays in memory, and is read and written by loads and stores."""

    def __init__(self, program: Program, array: int, row: int) -> None:
        self.program, self.array, self.row = program, array, row
        self.versions = [0] * LANES  # each lane's writes so far: a load is reused only within one version
        self.spec = program.arrays[array]

    def read(self, place: int, terms: Sequence[Term]) -> Value:
        lane, index, offset = self._address(place, terms)
        version = self.versions[lane or 0]
        return self.program.op(kinds.Load(self.array, offset), self.spec.dtype, index, version=version, lane=lane)

    def write(self, place: int, terms: Sequence[Term], value: Value, accumulate: bool) -> None:
        shared = self.spec.rows is Rows.LEARNER
        if accumulate and not shared:
            value = self.read(place, terms) + value
        lane, index, offset = self._address(place, terms)
        kind = kinds.Accumulate if accumulate and shared else kinds.Store
        self.program.effect(kind(self.array, offset), index, value, lane=lane or 0)
        self.versions[lane or 0] += 1

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Each lane's element at an index that is known to be in range."""
        return np.array([self.read(lane * self.row, [(index, 1, 1)]) for lane, index in enumerate(indices)])

    def write_rows(self, indices: np.ndarray, values: np.ndarray) -> None:
        for lane, (index, value) in enumerate(zip(indices, values, strict=True)):
            self.write(lane * self.row, [(index, 1, 1)], value, accumulate=False)

    def invalidate(self) -> None:
        self.versions = [version + 1 for version in self.versions]

    def _address(self, place: int, terms: Sequence[Term]) -> tuple[int | None, Value, int]:
        lane, offset = (None, place) if self.spec.rows is Rows.ALL else divmod(place, self.row)
        if offset + sum((size - 1) * stride for _, size, stride in terms) >= self.row:
            raise MixesLearners("one environment's result depends on another's")
        index = self.program.const(0, INT32)
        for term, _, stride in terms:
            index = index + term * stride
        return lane, index, offset
