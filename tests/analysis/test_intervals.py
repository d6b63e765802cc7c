import tracemalloc

import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose
from scipy import stats

import torchtd as td
from torchtd.analysis import estimate, intervals, tolerance

STATISTICS = ["mean", "median", "iqm"]


def runs(numbers):
    return xarray.DataArray(np.atleast_2d(numbers), dims=("trial", "seed"))


def truth_of(law, statistic):
    if statistic == "iqm":
        return law.expect(lb=law.ppf(0.25), ub=law.ppf(0.75), conditional=True)
    return getattr(law, statistic)()


@pytest.mark.parametrize("seeds", [5, 6, 7, 8, 21])
def test_the_statistics_are_scipys(seeds):
    samples = np.random.default_rng(seeds).lognormal(size=(9, seeds))
    expected = {"mean": samples.mean(1), "median": np.median(samples, 1), "iqm": stats.trim_mean(samples, 0.25, 1)}
    for statistic, numbers in expected.items():
        assert_allclose(intervals.centre(samples, statistic), numbers)


@pytest.mark.parametrize("law", [stats.norm(3, 2), stats.expon()], ids=["normal", "skewed"])
@pytest.mark.parametrize("seeds", [5, 10, 30, 1001])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_intervals_cover_the_truth(statistic, seeds, law):
    seeds = max(seeds, 6) if statistic == "median" else seeds
    found, truth = estimate(runs(law.rvs((1500, seeds), random_state=0)), statistic=statistic), truth_of(law, statistic)
    assert 0.915 < ((found["low"] <= truth) & (truth <= found["high"])).mean() < 0.99


@pytest.mark.parametrize("statistic", ["mean", "iqm"])
def test_the_large_sample_limit_agrees_with_the_bootstrap(statistic, monkeypatch):
    data = runs(np.random.default_rng(0).lognormal(size=(5, 1000)))
    resampled = estimate(data, statistic=statistic)
    monkeypatch.setattr(intervals, "MOST_RESAMPLED", 999)
    limit = estimate(data, statistic=statistic)
    for end in "low", "high":
        assert_allclose(limit[end] - limit["estimate"], resampled[end] - resampled["estimate"], rtol=0.1)


def test_the_means_interval_is_the_studentised_bootstrap():
    rng = np.random.default_rng(1)
    sample = rng.exponential(size=20)
    drawn = rng.choice(sample, (50_000, 20))
    t = np.quantile((drawn.mean(1) - sample.mean()) / stats.sem(drawn, 1), [0.95, 0.05])
    found = estimate(runs(sample), confidence=0.9)
    assert_allclose(
        (sample.mean() - found[["low", "high"]].to_dataarray().values[:, 0]) / stats.sem(sample), t, rtol=0.06
    )


@pytest.mark.parametrize("seeds", [6, 17, 100, 5000])
def test_the_medians_interval_is_scipys(seeds):
    sample = np.random.default_rng(0).normal(size=seeds)
    found = estimate(runs(sample), statistic="median")
    assert (found["low"].item(), found["high"].item()) == stats.quantile_test(sample).confidence_interval()


@pytest.mark.parametrize("seeds", [46, 200, 2000])
def test_a_tolerance_interval_holds_its_share_of_runs(seeds):
    found = tolerance(runs(stats.expon.rvs(size=(1500, seeds), random_state=0)))
    assert 0.935 < (stats.expon.cdf(found["high"]) - stats.expon.cdf(found["low"]) >= 0.9).mean() < 0.985


@pytest.mark.parametrize("statistic", STATISTICS)
def test_an_interval_follows_its_own_sample_alone(statistic, monkeypatch):
    samples = np.random.default_rng(0).normal(size=(7, 12))
    whole = estimate(runs(samples), statistic=statistic).drop_vars("missing").to_dataarray().values
    monkeypatch.setattr(intervals, "BLOCK", 30)
    for scale, shift in (1, 0), (1e200, 0), (1e-200, 0), (1, 1e6):
        moved = estimate(runs(samples[2:] * scale + shift), statistic=statistic).drop_vars("missing").to_dataarray()
        assert_allclose((moved - shift) / scale, whole[:, 2:], atol=1e-7)


@pytest.mark.parametrize("seeds", [5, 100, 2000])
def test_tied_scores_give_a_finite_interval(seeds):
    found = estimate(runs([np.full(seeds, -13), np.arange(seeds) == 0]))
    assert found["low"][0] == found["high"][0] == -13
    exact = stats.binomtest(1, seeds).proportion_ci()
    assert found["low"][1] < 1 / seeds < 0.7 * exact.high < found["high"][1] < 2 * exact.high


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_a_missing_score_is_counted_and_never_trimmed_away(statistic, bad):
    found = estimate(runs([[bad, *range(9)], range(10)]), statistic=statistic)
    assert found["missing"].values.tolist() == [1, 0]
    assert found[["estimate", "low", "high"]].to_dataarray().isnull().values.tolist() == [[True, False]] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate(runs(range(4))), "at least 5 seeds, got 4"),
        (lambda: estimate(runs(range(5)), statistic="median"), "at least 6 seeds"),
        (lambda: tolerance(runs(range(45))), "at least 46 seeds"),
        (lambda: tolerance(runs(range(45)), share=0.95), "at least 93 seeds"),
        (lambda: estimate(runs(range(9)), confidence=95), "confidence must be"),
        (lambda: estimate(runs(range(9)), statistic="mode"), "statistic must be"),
        (lambda: estimate([1, 2, 3]), "scores must be"),
    ],
)
def test_what_cannot_be_estimated_is_said(call, message):
    with pytest.raises(td.SettingError, match=message):
        call()


def test_curves_are_never_copied_whole(monkeypatch):
    curves = xarray.DataArray(np.ones((2, 20_000, 50), np.float32), dims=("alpha", "seed", "step"))
    monkeypatch.setattr(intervals, "BLOCK", 20_000)
    tracemalloc.start()
    found = estimate(curves)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found["high"] == 1).all()
    assert peak < curves.nbytes / 3
