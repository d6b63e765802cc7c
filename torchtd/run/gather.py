"""Puts the outcomes of a run's parts together."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtd.config.grid import Grid
from torchtd.results.result import Result
from torchtd.results.variant import Arrays, Variant, under
from torchtd.step.job import Components, Job

CPU = torch.device("cpu")
OWN = ("weights", "extra/", "state/")  # these have the shape of their variant; the rest span the whole grid


class Part(NamedTuple):
    """Consecutive learners of one variant."""

    variant: int
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def learners(self) -> range:
        return range(self.start, self.stop)


class Gathered:
    """The outcomes so far of the jobs that make up a run. Weights are kept on the device `home`."""

    def __init__(self, jobs: Sequence[Job], home: torch.device) -> None:
        self._jobs, self._home = jobs, home
        self._size, self._numbers = sum(job.grid.size for job in jobs), [job.grid.numbers for job in jobs]
        self.whole: Arrays = {}
        self.own: list[Arrays] = [{} for _ in jobs]

    def add(self, part: Part, outcome: Arrays) -> None:
        numbers = self._numbers[part.variant]
        for name, array in outcome.items():
            if name.startswith(OWN):
                device = CPU if name.startswith("state/") else self._home
                _place(self.own[part.variant], name, len(numbers), part.rows, array, device)
            else:
                _place(self.whole, name, self._size, self._rows(part), array, CPU)

    def take(self, part: Part) -> Arrays:
        """What was added for `part`."""
        whole = {name: array[self._rows(part)] for name, array in self.whole.items()}
        return whole | {name: array[part.rows] for name, array in self.own[part.variant].items()}

    def state(self) -> Arrays:
        """What a longer run needs besides the result."""
        slots = {
            f"{n}/{name}": a for n, own in enumerate(self.own) for name, a in own.items() if name.startswith("state/")
        }
        return slots | ({"counts": self.whole["counts"]} if "counts" in self.whole else {})

    def result(self, settings: Components, grid: Grid, bin_ends: np.ndarray) -> Result:
        first, greedy = self._jobs[0], self.whole.get("greedy")
        return Result(
            settings=settings,
            grid=grid,
            variants=[
                Variant(
                    job.settings, job.grid, job.n_actions, {n: a for n, a in own.items() if not n.startswith("state/")}
                )
                for job, own in zip(self._jobs, self.own, strict=True)
            ],
            unit=first.unit,
            bin_ends=bin_ends,
            envs=first.envs,
            update=first.update,
            engine=" and ".join(sorted(under("engine/", self.whole))),
            curve_arrays={name: curve.numpy() for name, curve in under("curves/", self.whole).items()},
            summary_arrays={name: column.numpy() for name, column in under("summary/", self.whole).items()},
            greedy_arrays=None if greedy is None else greedy.numpy().T,
        )

    def _rows(self, part: Part) -> slice | np.ndarray:
        return part.rows if len(self._jobs) == 1 else self._numbers[part.variant][part.rows]


def _place(arrays: Arrays, name: str, size: int, rows: slice | np.ndarray, array: Tensor, device: torch.device) -> None:
    """Write some rows of `arrays[name]`, which widens to fit them. What no part fills is NaN, or else zero."""
    if len(array) == size:
        arrays[name] = array.to(device)
        return
    before = arrays.get(name, array[:0])
    dims = max(before.dim(), array.dim())
    before, array = (tensor[(..., *[None] * (dims - tensor.dim()))] for tensor in (before, array))
    shape = (size, *map(max, before.shape[1:], array.shape[1:]))
    if before.shape != shape:
        arrays[name] = _zeros(shape, before.dtype, device)
        if name.startswith(("curves/", "greedy")):
            arrays[name].fill_(torch.nan)
        arrays[name][tuple(map(slice, before.shape))] = before
    arrays[name][(rows, *map(slice, array.shape[1:]))] = array.to(device, before.dtype)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device != CPU:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, torch.empty(0, dtype=dtype).numpy().dtype))  # on huge pages, unlike torch's


def over_variants(settings: Components, grid: Grid, run: Callable[[Components, Grid], Result]) -> Result:
    """One result from `run`, called for each place on the axes that split batches, with a grid without them."""
    axes = [number for number, axis in enumerate(grid.axes) if any(sweep.splits for sweep in axis.sweeps)]
    if not axes:
        return run(settings, grid)
    places = [dict(zip(axes, map(int, at), strict=True)) for at in np.ndindex(*(grid.shape[axis] for axis in axes))]
    pieces = [(grid.narrow(settings, place), *grid.select(place)) for place in places]
    results = [(run(narrowed, piece), numbers) for narrowed, piece, numbers in pieces]
    arrays: Arrays = {}
    for result, numbers in results:
        for kind, columns in ("curves", result.curve_arrays), ("summary", result.summary_arrays):
            for name, column in columns.items():
                _place(arrays, f"{kind}/{name}", grid.size, numbers, torch.from_numpy(column), CPU)
    return dataclasses.replace(
        max((result for result, _ in results), key=lambda result: result.n_actions),  # for its visits and labels
        settings=settings,
        grid=grid,
        variants=[dataclasses.replace(result.variants[0], grid=grid.part(numbers)) for result, numbers in results],
        engine=" and ".join(sorted({result.engine for result, _ in results})),
        curve_arrays={name: curve.numpy() for name, curve in under("curves/", arrays).items()},
        summary_arrays={name: column.numpy() for name, column in under("summary/", arrays).items()},
    )
