"""How often 95% intervals cover a known truth. It prints the table in docs/analysis.md."""

import numpy as np
import pandas as pd
import scipy.stats
import xarray

import torchtd as td

TRIALS, POPULATION = 4_000, 100_000
rng = np.random.default_rng(0)
walks = td.train(td.envs.RandomWalk(19), td.TD(0.3, lam=0.9), seeds=POPULATION, episodes=10)
populations = {
    "normal": rng.normal(size=POPULATION),
    "TD(λ) error": td.analysis.score(walks).values,
    "exponential": rng.exponential(size=POPULATION),
    "log-normal": rng.lognormal(size=POPULATION),
    "two modes": rng.normal(size=POPULATION) + 8 * (rng.random(POPULATION) < 0.2),
}


def intervals(samples, population):
    """The name, the truth and the bounds of each method."""
    seeds, mean = samples.shape[1], population.mean()
    truths = {"mean": mean, "iqm": scipy.stats.trim_mean(population, 0.25), "median": np.median(population)}
    for statistic, truth in truths.items():
        if (statistic, seeds) != ("median", 5):
            found = td.analysis.estimate(xarray.DataArray(samples, dims=("trial", "seed")), statistic=statistic)
            yield statistic, truth, (found["low"].values, found["high"].values)
    yield "mean, Student's t", mean, scipy.stats.ttest_1samp(samples, 0, axis=1).confidence_interval()
    for method in "BCa", "percentile":
        found = scipy.stats.bootstrap([samples], np.mean, axis=1, method=method, n_resamples=999, batch=50, rng=rng)
        yield f"mean, {method} bootstrap", mean, found.confidence_interval


covered = {}
for name, population in populations.items():
    for seeds in 5, 10, 30:
        for method, truth, (low, high) in intervals(rng.choice(population, (TRIALS, seeds)), population):
            covered.setdefault(name, {})[method, seeds] = 100 * np.mean((low <= truth) & (truth <= high))
print(pd.DataFrame(covered).sort_index().round(1).to_string())
