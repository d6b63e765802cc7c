"""Statistics of plain arrays [sample, run], and intervals for them."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from torchtd.config.checks import check_choice
from torchtd.config.sweep import is_number
from torchtd.errors import SettingError

STATISTICS = {"mean": "mean", "median": "median", "iqm": "interquartile mean"}
RESAMPLES = 3_999
MOST_RESAMPLED = 1_000  # runs. With more, the bootstrap's large-sample limit stands in for it
FEWEST_RESAMPLED = 5
LEAST_SPREAD = 0.2  # of a resample, against the sample's: one that repeats a single score would make a bound infinite
BLOCK = 2**21  # numbers that are worked on at once


def blocks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, BLOCK // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def each_sample(function: Callable[[np.ndarray], np.ndarray], runs: np.ndarray, width: int = 0) -> np.ndarray:
    """Apply `function` to float64 copies of a few samples of [..., run] at a time, with NaN for infinity.

    It gives [..., sample], and needs `width` numbers of room for each sample.
    """
    runs, parts = runs[None], []
    shape = runs.shape[:-1]
    for block in blocks(math.prod(shape), max(width, runs.shape[-1])):
        samples = runs[np.unravel_index(np.arange(block.start, block.stop), shape)].astype(np.float64, copy=False)
        samples[np.isinf(samples)] = np.nan
        with np.errstate(all="ignore"):
            parts.append(function(samples))
    return np.concatenate(parts, -1).reshape((*parts[0].shape[:-1], *shape[1:]))


def centre(runs: np.ndarray, statistic: str) -> np.ndarray:
    """The statistic of each sample of [..., run], or NaN if it lacks a run's number."""
    check_choice("statistic", statistic, list(STATISTICS))
    return each_sample(lambda samples: _centre(samples if statistic == "mean" else np.sort(samples), statistic), runs)


def _centre(samples: np.ndarray, statistic: str) -> np.ndarray:
    """The samples must be sorted, except for a mean."""
    runs = samples.shape[1]
    cut = {"mean": 0, "iqm": runs // 4, "median": (runs - 1) // 2}[statistic]
    return np.where(np.isnan(samples[:, -1]), np.nan, samples[:, cut : runs - cut].mean(1))


@dataclasses.dataclass(frozen=True)
class Interval:
    """A confidence interval for the statistic, or with `share` a tolerance interval for that share of all runs."""

    statistic: str = "mean"
    confidence: float = 0.95
    share: float | None = None

    def __post_init__(self) -> None:
        check_choice("statistic", self.statistic, list(STATISTICS))
        for name, value in {"confidence": self.confidence, "share": 0.9 if self.share is None else self.share}.items():
            if not is_number(value) or not 0.5 <= value <= 0.999:
                raise SettingError(f"{name} must be from 0.5 to 0.999, got {value!r}")

    def __str__(self) -> str:
        if self.share is None:
            return f"{100 * self.confidence:g}% confidence interval"
        return f"tolerance interval ({100 * self.share:g}% of runs, {100 * self.confidence:g}% confidence)"

    @functools.cached_property
    def fewest(self) -> int:
        """The runs that it needs."""
        if not self._by_rank:
            return FEWEST_RESAMPLED
        return next(runs for runs in itertools.count(2) if self._chance(runs, 1) >= self.confidence)

    def of(self, runs: np.ndarray) -> np.ndarray:
        """[statistic, low or high, ...] for `runs` [..., run]. The bounds are NaN if the runs are too few."""
        resampled = not self._by_rank and self.fewest <= runs.shape[-1] <= MOST_RESAMPLED
        return each_sample(self._of_samples, runs, RESAMPLES if resampled else 0)

    @property
    def _by_rank(self) -> bool:
        return self.share is not None or self.statistic == "median"

    def _of_samples(self, samples: np.ndarray) -> np.ndarray:
        if self._by_rank or self.statistic == "iqm":
            samples.sort()
        runs, middle, tail = samples.shape[1], _centre(samples, self.statistic), (1 - self.confidence) / 2
        if runs < self.fewest:
            bounds = np.full((2, len(samples)), np.nan)
        elif self._by_rank:
            rank = self._rank(runs)
            bounds = samples[:, [rank - 1, -rank]].T
        else:
            offsets = samples - middle[:, None]
            scale = np.abs(offsets).max(1).clip(np.finfo(float).tiny)  # or the powers of a huge error would overflow
            around = _around_mean if self.statistic == "mean" else _around_iqm
            bounds = middle + scale * around(offsets / scale[:, None], tail)
        return np.where(np.isnan(middle), np.nan, [middle, *bounds])

    def _rank(self, runs: int) -> int:
        """How far in from each end of the sorted runs the bounds lie."""
        return bisect.bisect(
            range(1, runs // 2 + 1), False, key=lambda rank: self._chance(runs, rank) < self.confidence
        )

    def _chance(self, runs: int, rank: int) -> float:
        """That the runs of this rank from each end enclose the median or the share, whatever the distribution."""
        from scipy.special import bdtr

        if self.share is None:
            return 1 - 2 * bdtr(rank - 1, runs, 0.5)
        return bdtr(runs - 2 * rank, runs, self.share)


def _around_mean(offsets: np.ndarray, tail: float) -> np.ndarray:
    """The studentised bootstrap, which leans towards a long tail."""
    from scipy.special import stdtrit

    runs, squares = offsets.shape[1], offsets * offsets
    variance = squares.mean(1)
    if runs > MOST_RESAMPLED:  # the Cornish-Fisher expansion of the same quantiles
        t, skew = stdtrit(runs - 1, 1 - tail), (squares * offsets).mean(1) / variance**1.5
        quantiles = np.array([[-t], [t]]) - skew * (2 * t * t + 1) / (6 * math.sqrt(runs))
    else:
        weights = _resamples(runs, 0)
        means = offsets @ weights
        variances = np.maximum(squares @ weights - means * means, LEAST_SPREAD**2 * variance[:, None])
        quantiles = _tails(means / np.sqrt(variances / (runs - 1)), tail)
    return np.where(variance > 0, -quantiles[::-1] * np.sqrt(variance / (runs - 1)), 0)


def _around_iqm(ordered: np.ndarray, tail: float) -> np.ndarray:
    """The percentile bootstrap, widened as Student's interval is wider than the normal one."""
    from scipy.special import ndtr, stdtrit

    runs = ordered.shape[1]
    cut, t = runs // 4, stdtrit(runs - 1, 1 - tail) * math.sqrt(runs / (runs - 1))
    if runs > MOST_RESAMPLED:  # a trimmed mean's standard error comes from the winsorised scores
        spread = ordered.clip(ordered[:, [cut]], ordered[:, [-1 - cut]]).std(1)
        return np.array([[-t], [t]]) * spread * math.sqrt(runs) / (runs - 2 * cut)
    return _tails(ordered @ _resamples(runs, cut), ndtr(-t))


def _tails(resampled: np.ndarray, tail: float) -> np.ndarray:
    rank = max(1, round(tail * (RESAMPLES + 1)))
    resampled.sort()
    return resampled[:, [rank - 1, -rank]].T


@functools.lru_cache(2)
def _resamples(runs: int, cut: int) -> np.ndarray:
    """[run, resample]: each run's weight in the mean of a resample that has lost its `cut` first and last runs.

    With these a bootstrap is a matrix product. They are always the same, so an interval depends on its sample alone.
    """
    drawn = np.sort(np.random.default_rng(0).integers(runs, size=(RESAMPLES, runs)))[:, cut : runs - cut]
    return np.stack([np.bincount(resample, minlength=runs) for resample in drawn], 1) / (runs - 2 * cut)
