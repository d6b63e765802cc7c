"""Choosing among settings. One with a learner that diverged, got stuck or has no score is never chosen."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.analysis.estimates import check_enough
from torchtd.analysis.intervals import STATISTICS, Interval, centre
from torchtd.analysis.scores import (
    DISCOUNTED,
    Scores,
    default_metric,
    failed,
    merit,
    score,
    searches,
    select,
    settings_of,
    single_scores,
    stalled,
)
from torchtd.analysis.tasks import task_axes
from torchtd.config.checks import check_choice
from torchtd.config.grid import seed_axis
from torchtd.errors import SettingError, warn
from torchtd.results.result import Result
from torchtd.step.curves import MEANS

if TYPE_CHECKING:
    import xarray

FEWEST_FRESH = 10  # seeds, by default
EDGE_SHARE = 0.05  # of a random search's trials, at each end of a setting's range
TIE = 1e-9  # the relative difference that rounding can make between equal scores
LIMITS = {"lam": (0, 1), "gamma": (0, 1), "epsilon": (0, 1), "n": (1,)}  # no grid can go past these


def sensitivity(
    scores: Scores,
    *axes: str,
    at: Mapping[str, Any] | None = None,
    metric: str | None = None,
    over: str = "final",
    statistic: str = "mean",
    better: str | None = None,
) -> "xarray.DataArray":
    """Each learner's score along `axes`, with the settings in `at` fixed and all others at their best for each point.

    The chosen values come as coordinates, and "tied" says where others are as good. A point at which every candidate
    has a failed learner is NaN.
    """
    import xarray

    data = select(single_scores(scores, metric, over), at or {})
    swept = settings_of(data)
    for name in axes:
        check_choice("each axis", name, list(swept))
    kept = list(dict.fromkeys(swept[name] for name in axes))
    tuned = [dim for dim in data.dims[:-1] if dim not in kept]
    if across := [dim for dim in task_axes(data) if dim in tuned]:
        raise SettingError(f"{_incomparable(data, across[0])}: show each of its values, or select one")
    if tuned:
        merits = merit(data, statistic, better)
        top = merits.max(tuned)
        found, tied = top > -np.inf, xarray.apply_ufunc(_is_tied, merits, top).sum(tuned) > 1
        data = data.isel(merits.argmax(tuned)).where(found)  # type: ignore[arg-type]
        chosen = [name for name, dim in swept.items() if dim in tuned]
        data = data.assign_coords({name: data[name].where(found) for name in chosen} | {"tied": tied & found})
    return data.transpose(*kept, ...)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """The best setting, and how it scores on runs that took no part in choosing it."""

    coordinates: dict[str, Any]
    estimate: float
    low: float
    high: float
    interval: Interval
    scores: "xarray.DataArray"  # of the fresh runs
    result: Result | None  # the fresh runs, unless they were held out
    in_sweep: float  # the statistic that won, which the choice has flattered
    edges: dict[str, str]  # "lowest" or "highest", for each setting that might do better beyond the values tried
    excluded: int  # settings with a learner that failed, in the sweep or afresh
    tied: list[dict[str, Any]]  # the coordinates of the other settings that did as well in the sweep
    task: dict[str, Any]  # those of `coordinates` that were not chosen, since they make the task

    def __repr__(self) -> str:
        chosen = {name: value for name, value in self.coordinates.items() if name not in self.task}
        lines = [f"best{_where(self.task)}: {_text(chosen) or 'the only setting'}"]
        if not math.isnan(self.estimate):
            name = f"{self.scores.attrs.get('kind', '')} {self.scores.name or 'score'}".strip()
            runs = f"{self.scores.size:,} {'held-out' if self.result is None else 'fresh'} {self.scores.dims[0]}s"
            lines.append(
                f"{name}: {self.estimate:.4g} ({STATISTICS[self.interval.statistic]} of {runs}; "
                f"{self.interval} {self.low:.4g} to {self.high:.4g}); {self.in_sweep:.4g} in the sweep"
            )
        lines += self.cautions()
        if self.excluded:
            lines.append(f"{self.excluded:,} setting(s) ruled out: a learner failed or has no score")
        return "\n".join(lines)

    def cautions(self) -> list[str]:
        """Why this choice may be no better than another."""
        notes = []
        if math.isnan(self.estimate):
            notes.append(
                "no setting has a score, since learners stopped finishing episodes: "
                f"{_text(self.coordinates)} is only the one with the fewest learners that have none"
            )
        if self.tied:
            others = "; ".join(map(_text, self.tied[:3]))
            more = f"; and {len(self.tied) - 3:,} more" if len(self.tied) > 3 else ""
            notes.append(f"the best is a tie: {_text(self.coordinates)} did no better than {others}{more}")
        for name, end in self.edges.items():
            edge = f"{name}={self.coordinates[name]:.4g} is on the edge of the sweep{_where(self.task)}"
            notes.append(f"{edge}, at its {end} values: a better one may lie beyond")
        return notes


class Choices(tuple[Choice, ...]):
    """A choice for each of the tasks that a sweep covers."""

    @property
    def coordinates(self) -> dict[str, list[Any]]:
        """Each setting's value in each choice, as columns for a DataFrame."""
        return {name: [choice.coordinates[name] for choice in self] for name in self[0].coordinates}

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self))


def best(
    scores: Scores,
    metric: str | None = None,
    *,
    over: str = "final",
    statistic: str = "mean",
    better: str | None = None,
    confidence: float = 0.95,
    seeds: int | Iterable[int] | None = None,
    holdout: bool = False,
    **arguments: Any,
) -> Choice | Choices:
    """Choose the best setting, and train it again on fresh seeds for a score that the choice has not flattered.

    If a fresh learner fails, the next best setting takes its place. A tie, or a winner on the grid's edge, gives a
    warning. A sweep that covers several tasks, such as environments, gives `Choices`, with a choice for each.

    Args:
        better: "higher" or "lower". It is needed unless the metric is a return or an error.
        seeds: The fresh seeds, as a count or a list. The default is as many as the sweep had, and at least 10.
        holdout: Train nothing: choose on the first half of the runs, and score on the second. Arrays and results of
            `td.fit` are always treated so.
        arguments: For `td.train`, in place of the sweep's own.
    """
    data, interval = single_scores(scores, metric, over), Interval(statistic, confidence)
    if data.ndim == 1:
        raise SettingError("there is no swept setting to choose among")
    sweep = scores if isinstance(scores, Result) else None
    if sweep is not None and sweep.options is not None and not holdout:
        fresh, runs = {"seeds": _fresh_seeds(data["seed"].values, seeds)} | arguments, data.shape[-1]
        check_enough(interval, len(fresh["seeds"]), "fresh seeds")
    else:
        if seeds is not None or arguments:
            raise SettingError(f"{next(iter(arguments), 'seeds')} has no use here, where nothing is trained again")
        fresh, runs = None, data.shape[-1] // 2
        check_enough(interval, data.shape[-1] - runs, f"held-out {data.dims[-1]}s, which are half of all")

    @functools.cache
    def contest(name: Any) -> _Contest:
        own = data if name == data.name else single_scores(scores, name, over)
        merits = merit(own[..., :runs], statistic, better).values.ravel()
        return _Contest(own, own[..., :runs], merits, interval, over, sweep, fresh)

    choices = []
    for settings in settings_by_task(data):
        name, task = data.name, _task(data, settings[0])
        if sweep is not None and metric is None and name == DISCOUNTED and task:  # this one may not be discounted
            name = default_metric(sweep.sel(**task))
        choices.append(contest(name).winner(settings))
    for choice in choices:
        for note in choice.cautions():
            warn(note)
    return Choices(choices) if task_axes(data) else choices[0]


def settings_by_task(data: "xarray.DataArray") -> np.ndarray:
    """[task, setting]: the numbers of the settings that may be ranked against each other, in row-major order."""
    axes = task_axes(data)
    if drawn := [dim for dim in axes if dim in searches(data)]:
        raise SettingError(f"{_incomparable(data, drawn[0])}: give the task a sweep of its own, outside the search")
    numbers = np.arange(math.prod(data.shape[:-1])).reshape(data.shape[:-1])
    numbers = np.moveaxis(numbers, data.get_axis_num(axes), range(len(axes)))
    return numbers.reshape(math.prod(numbers.shape[: len(axes)]), -1)


def leaders(settings: np.ndarray, merits: np.ndarray) -> np.ndarray:
    """Those of the numbered settings that tie for the highest merit."""
    return settings[_is_tied(merits[settings], merits[settings].max())]


def coordinates_of(data: "xarray.DataArray", number: int) -> dict[str, Any]:
    """The value of every swept setting in the numbered combination."""
    places = _places(data, number)
    return {name: data.coords[name].values.item(places[dim]) for name, dim in settings_of(data).items()}


@dataclasses.dataclass(frozen=True)
class _Contest:
    """One call of `best`. Settings go by their numbers."""

    data: "xarray.DataArray"
    choosing: "xarray.DataArray"  # the runs of `data` that are not held out
    merits: np.ndarray
    interval: Interval
    over: str
    sweep: Result | None
    fresh: dict[str, Any] | None  # what differs when a winner is trained again; None if runs are held out

    def winner(self, settings: np.ndarray) -> Choice:
        missing = (~np.isfinite(self.data.values)).sum(-1).ravel()
        left = settings[missing[settings] == 0]
        while len(left):
            tied = leaders(left, self.merits)
            choice = self._choice(tied, *self._fresh_runs(tied[0]), excluded=len(settings) - len(left))
            if not math.isnan(choice.estimate):
                return choice
            missing[tied[0]] = choice.scores.isnull().sum()
            left = left[left != tied[0]]
        # To stall is to do badly, where to diverge is to fail, so such settings can still be put in order.
        if self.sweep is not None and self.data.name in MEANS:
            stalls, failures = (flags(self.sweep).values.any(-1).ravel() for flags in (stalled, failed))
            left = settings[~failures[settings]]
            if stalls[left].any():
                tied = leaders(left, -missing)
                unscored = self.data.isel(_places(self.data, tied[0])) * np.nan
                return self._choice(tied, unscored, None, excluded=len(settings))
        raise SettingError(
            f"there is no best{_where(_task(self.data, settings[0]))}: "
            "every setting has a learner that diverged, got stuck or has no score"
        )

    def _fresh_runs(self, number: int) -> tuple["xarray.DataArray", Result | None]:
        places = _places(self.data, number)
        if self.sweep is None or self.fresh is None:
            return self.data.isel(places)[self.choosing.shape[-1] :], None
        where = {str(dim): self.data[dim].values.item(place) for dim, place in places.items()}
        again = _train_again(self.sweep.arguments(**where) | self.fresh)
        return score(again, str(self.data.name), self.over), again

    def _choice(self, tied: np.ndarray, runs: "xarray.DataArray", result: Result | None, excluded: int) -> Choice:
        first, *others = (coordinates_of(self.data, number) for number in tied)
        task, (middle, low, high) = _task(self.data, tied[0]), self.interval.of(runs.values).tolist()
        in_sweep = float(centre(self.choosing.isel(_places(self.data, tied[0])).values, self.interval.statistic))
        edges = {} if math.isnan(middle) else dict(_edges(self.data, [first, *others]))
        return Choice(first, middle, low, high, self.interval, runs, result, in_sweep, edges, excluded, others, task)


def _task(data: "xarray.DataArray", number: int) -> dict[str, Any]:
    coordinates = coordinates_of(data, number)
    return {str(dim): coordinates[str(dim)] for dim in task_axes(data)}


def _places(data: "xarray.DataArray", number: int) -> dict[Hashable, int]:
    return dict(zip(data.dims[:-1], map(int, np.unravel_index(number, data.shape[:-1])), strict=True))


def _is_tied(merits: np.ndarray, top: np.ndarray) -> np.ndarray:
    return np.isclose(merits, top, rtol=TIE, atol=0)


def _incomparable(data: "xarray.DataArray", dim: Hashable) -> str:
    names = ", ".join(name for name, axis in settings_of(data).items() if axis == dim and name != dim)
    axis = f"{dim} ({names})" if names else dim
    return f"there is no best {axis}, because it changes what {data.name or 'the score'} measures"


def _text(coordinates: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in coordinates.items())


def _where(task: Mapping[str, Any]) -> str:
    return f" for {_text(task)}" if task else ""


def _train_again(arguments: dict[str, Any]) -> Result:
    from torchtd.run.train import train

    try:
        return train(**arguments)
    except SettingError as error:
        raise SettingError(f"best() cannot train the winner again, though holdout=True would work: {error}") from error


def _fresh_seeds(used: np.ndarray, seeds: int | Iterable[int] | None) -> list[int]:
    wanted = seed_axis(max(len(used), FEWEST_FRESH) if seeds is None else seeds).values
    if isinstance(wanted, range):  # a count
        return np.setdiff1d(np.arange(len(used) + len(wanted)), used)[: len(wanted)].tolist()
    if len(stale := np.intersect1d(used, wanted)):
        raise SettingError(f"seeds must be fresh, but the sweep used {stale[0]}")
    return list(wanted)


def _edges(data: "xarray.DataArray", winners: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """The settings in which all the tied winners lie at the same end of the values tried."""
    searched, tasks = searches(data), task_axes(data)
    for name, dim in settings_of(data).items():
        tried = np.unique(data[name].values if data[name].dtype.kind in "iuf" else [])
        values, drawn = [winner[name] for winner in winners], dim in searched
        free = name != dim if drawn else name == dim  # not a trial's number, nor tied to another setting
        if free and dim not in tasks and len(tried) > 1 and values[0] not in LIMITS.get(name, ()):
            margin = int(EDGE_SHARE * len(tried)) if drawn else 0
            if max(values) <= tried[margin]:
                yield name, "lowest"
            elif min(values) >= tried[-1 - margin]:
                yield name, "highest"
