"""Choosing among settings. One with a learner that diverged, got stuck or has no score is never chosen."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.analysis.estimates import check_enough
from torchtd.analysis.intervals import STATISTICS, Interval, centre
from torchtd.analysis.scores import Scores, merit, score, searches, select, settings_of, single_scores
from torchtd.config.checks import check_choice
from torchtd.config.grid import seed_axis
from torchtd.errors import SettingError, warn
from torchtd.results.result import Result

if TYPE_CHECKING:
    import xarray

FEWEST_FRESH = 10  # seeds, by default
EDGE_SHARE = 0.05  # of a random search's trials, at each end of a setting's range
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

    The chosen values come as coordinates. A point at which every candidate has a failed learner is NaN.
    """
    import xarray

    data = select(single_scores(scores, metric, over), at or {})
    swept = settings_of(data)
    for name in axes:
        check_choice("each axis", name, list(swept))
    kept = list(dict.fromkeys(swept[name] for name in axes))
    tuned = [dim for dim in data.dims[:-1] if dim not in kept]
    if tuned:
        merits = merit(data, statistic, better)
        found = xarray.DataArray(merits.max(tuned) > -np.inf)
        data = data.isel(merits.argmax(tuned)).where(found)  # type: ignore[arg-type]
        chosen = [name for name, dim in swept.items() if dim in tuned]
        data = data.assign_coords({name: data[name].where(found) for name in chosen})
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

    def __repr__(self) -> str:
        setting = ", ".join(f"{name}={value!r}" for name, value in self.coordinates.items())
        runs = f"{self.scores.size:,} {'held-out' if self.result is None else 'fresh'} {self.scores.dims[0]}s"
        lines = [
            f"best: {setting}",
            f"{self.scores.attrs.get('kind', '')} {self.scores.name or 'score'}: {self.estimate:.4g} "
            f"({STATISTICS[self.interval.statistic]} of {runs}; {self.interval} {self.low:.4g} to {self.high:.4g}); "
            f"{self.in_sweep:.4g} in the sweep".strip(),
            *_edge_notes(self.coordinates, self.edges),
            *([f"{self.excluded:,} setting(s) ruled out: a learner failed or has no score"] if self.excluded else []),
        ]
        return "\n".join(line.strip() for line in lines)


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
) -> Choice:
    """Choose the best setting, and train it again on fresh seeds for a score that the choice has not flattered.

    If a fresh learner fails, the next best setting takes its place. A winner on the grid's edge gives a warning.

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
    fresh: Callable[[dict[Any, int]], tuple[xarray.DataArray, Result | None]]
    repeats, sound = data.dims[-1], np.isfinite(data.values).all(-1)
    if isinstance(scores, Result) and scores.options is not None and not holdout:
        unused, choosing = _fresh_seeds(data["seed"].values, seeds), data
        check_enough(interval, len(unused), "fresh seeds")

        def fresh(places: dict[Any, int]) -> tuple["xarray.DataArray", Result | None]:
            where = {dim: data[dim].values.tolist()[place] for dim, place in places.items()}
            again = _train_again(scores.arguments(**where) | {"seeds": unused} | arguments)
            return score(again, str(data.name), over), again
    else:
        if seeds is not None or arguments:
            raise SettingError(f"{next(iter(arguments), 'seeds')} has no use here, where nothing is trained again")
        half = data.shape[-1] // 2
        check_enough(interval, data.shape[-1] - half, f"held-out {repeats}s, which are half of all")
        choosing = data[..., :half]

        def fresh(places: dict[Any, int]) -> tuple["xarray.DataArray", Result | None]:
            return data.isel(places)[half:], None

    ranking = np.argsort(-merit(choosing, statistic, better).values, axis=None, kind="stable")
    for tried, number in enumerate(ranking[sound.ravel()[ranking]]):
        places = dict(zip(data.dims, map(int, np.unravel_index(number, sound.shape)), strict=False))
        runs, result = fresh(places)
        middle, low, high = interval.of(runs.values).tolist()
        if not math.isnan(middle):
            coordinates = {name: data[name].values.tolist()[places[dim]] for name, dim in settings_of(data).items()}
            edges = dict(_edges(data, coordinates))
            for note in _edge_notes(coordinates, edges):
                warn(note)
            in_sweep = float(centre(choosing.isel(places).values, statistic))
            excluded = int((~sound).sum()) + tried
            return Choice(coordinates, middle, low, high, interval, runs, result, in_sweep, edges, excluded)
    raise SettingError("there is no best: every setting has a learner that diverged, got stuck or has no score")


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


def _edges(data: "xarray.DataArray", coordinates: dict[str, Any]) -> Iterator[tuple[str, str]]:
    axes, searched = settings_of(data), searches(data)
    for name, value in coordinates.items():
        tried = np.unique(data[name].values if data[name].dtype.kind in "iuf" else [])
        drawn = axes[name] in searched
        free = name != axes[name] if drawn else name == axes[name]  # not a trial's number, nor tied to another setting
        if free and len(tried) > 1 and value not in LIMITS.get(name, ()):
            margin = int(EDGE_SHARE * len(tried)) if drawn else 0
            if value <= tried[margin]:
                yield name, "lowest"
            elif value >= tried[-1 - margin]:
                yield name, "highest"


def _edge_notes(coordinates: dict[str, Any], edges: dict[str, str]) -> list[str]:
    return [
        f"{name}={coordinates[name]:.4g} is on the edge of the sweep, at its {end} values: a better one may lie beyond"
        for name, end in edges.items()
    ]
