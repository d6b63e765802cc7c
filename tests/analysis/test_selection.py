import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import torchtd as td
from torchtd.analysis import best, score, sensitivity, table

WALK = td.envs.RandomWalk()


def grid(means, name="rms", seeds=10, **axes):
    numbers = np.array(means, float)[..., None] + np.linspace(-0.1, 0.1, seeds)
    return xarray.DataArray(numbers, axes | {"seed": range(seeds)}, name=name)


@pytest.fixture(scope="module")
def result():
    return td.train(WALK, td.TD(td.Sweep([0.001, 0.1, 0.9, 1e30])), seeds=[0, 1, 2, 4, 7], episodes=40, init=0.5)


def test_sensitivity_is_a_slice_or_the_best_of_the_rest():
    scores = grid([[3, 1, 2], [4, 6, 5], [np.nan] * 3], lam=[0, 0.5, 1], alpha=[0.1, 0.2, 0.3])
    scores[1, 0, 3] = np.nan
    assert_allclose(sensitivity(scores, "alpha", at={"lam": 0}).mean("seed"), [3, 1, 2])
    tuned = sensitivity(scores, "lam")
    assert_allclose(tuned.mean("seed"), [1, 5, np.nan])
    assert_array_equal(tuned["alpha"], [0.2, 0.3, np.nan])
    assert_allclose(sensitivity(scores.rename("return"), "lam").mean("seed"), [3, 6, np.nan])


@pytest.mark.parametrize("statistic", ["mean", "median", "iqm"])
def test_sensitivity_agrees_with_a_search_by_hand(statistic):
    numbers = np.random.default_rng(0).lognormal(size=(3, 4, 2, 8))
    ordered = np.sort(numbers)
    middles = ordered[..., {"mean": slice(8), "median": slice(3, 5), "iqm": slice(2, 6)}[statistic]].mean(-1)
    expected = [numbers[:, b].reshape(6, 8)[middles[:, b].argmax()] for b in range(4)]
    scores = xarray.DataArray(numbers, dims=("a", "b", "c", "seed"))
    assert_array_equal(sensitivity(scores, "b", statistic=statistic, better="higher"), expected)


@pytest.mark.parametrize("name", ["length", "mine", None])
def test_which_way_is_better_is_never_guessed(name):
    scores = grid([2, 1, 3, 2], name, alpha=[1, 2, 3, 4])
    for call in best, sensitivity:
        with pytest.raises(td.SettingError, match="which way is better"):
            call(scores)
    assert [best(scores, better=way).coordinates["alpha"] for way in ("lower", "higher")] == [2, 3]


def test_the_winner_is_trained_again_on_fresh_seeds(result, tmp_path):
    choice, fresh = best(result), [3, 5, 6, *range(8, 15)]
    again = score(td.train(WALK, td.TD(0.1), seeds=fresh, episodes=40, init=0.5))
    assert (choice.coordinates, choice.edges, choice.excluded) == ({"alpha": 0.1}, {}, 1)
    assert choice.scores.equals(again)
    assert_allclose([choice.estimate, choice.in_sweep], [again.mean(), score(result)[1].mean()])
    assert choice.low < choice.estimate < choice.high
    assert "alpha=0.1" in repr(choice)
    assert "10 fresh seeds" in repr(choice)
    td.save(result, tmp_path / "run")
    assert best(td.load(tmp_path / "run")).scores.equals(again)


def test_a_winner_that_fails_afresh_gives_way():
    sweep = td.train(
        WALK, td.TD(td.Sweep([0.01, 0.1, 2.0]), lam=0.5), seeds=40, steps=600, record={"top": lambda v: v.abs().amax(1)}
    )
    lucky = sweep.sel(seed=np.flatnonzero(~sweep.summary["diverged"].values[2]).tolist())
    choice = best(lucky, better="higher", seeds=range(100, 200))
    assert (choice.coordinates, choice.excluded) == ({"alpha": 0.1}, 1)


def test_the_score_of_the_best_is_not_inflated():
    rng = np.random.default_rng(0)
    alike = (
        xarray.DataArray(rng.normal(size=(20, 10)), {"rule": list("abcdefghijklmnopqrst"), "seed": range(10)})
        for _ in range(60)
    )
    choices = [best(scores, better="higher") for scores in alike]
    assert abs(np.mean([choice.estimate for choice in choices])) < 0.15
    assert np.mean([choice.in_sweep for choice in choices]) > 0.7


def test_an_edge_is_said_unless_the_setting_ends_there():
    with pytest.warns(td.TorchTDWarning, match="alpha=0.3 is on the edge .* highest"):
        choice = best(grid([[1, 2, 3], [4, 5, 6]], lam=[0, 0.5], alpha=[0.3, 0.1, 0.2]))
    assert choice.edges == {"alpha": "highest"}
    assert "on the edge" in repr(choice)


def test_a_random_search_over_rules():
    alpha, lam = td.Sweep([1e-3, 0.05, 0.9, 1], along="trial"), td.Sweep([0.1, 0.3, 0.9, 0.3], along="trial")
    rules = td.Sweep({"frozen": td.TD(0), "TD": td.TD(alpha, lam=lam)})
    result = td.train(WALK, rules, seeds=6, episodes=50, init=0.5)
    choice = best(result)
    assert choice.coordinates == {"rule": "TD", "trial": 1, "alpha": 0.05, "lam": 0.3}
    assert choice.result.settings.rule == td.TD(0.05, lam=0.3)
    assert sensitivity(result, "alpha")["rule"].values.tolist()[1] == "TD"
    assert set(table(result).columns[:4]) == set(choice.coordinates)


def test_the_edge_of_a_random_search_is_its_outer_trials():
    scores = grid(np.abs(np.arange(40) - 38), trial=range(40))
    scores = scores.assign_coords(alpha=("trial", np.linspace(1, 0.1, 40)), beta=("trial", np.roll(range(40), 20)))
    with pytest.warns(td.TorchTDWarning, match="alpha"):
        assert best(scores).edges == {"alpha": "lowest"}


def test_a_loaded_result_takes_the_functions_that_it_lost(tmp_path):
    record = {"off": lambda values: (values[:, 2] - 0.5).abs()}
    result = td.train(WALK, td.TD(td.Sweep([0, 0.1, 1])), seeds=5, episodes=90, record=record, out=tmp_path / "run")
    with pytest.raises(td.SettingError, match=r"holdout=True .* record="):
        best(td.load(tmp_path / "run"), better="lower")
    assert best(td.load(tmp_path / "run"), better="lower", record=record).low == best(result, better="lower").low


def test_recorded_datasets_are_held_out():
    rewards = np.random.default_rng(0).normal(1, 1, (10, 30))
    rows = [(f"set {d}", e, 0, rewards[d, e]) for d, e in np.ndindex(rewards.shape)]
    log = td.Episodes.from_frame(pd.DataFrame(rows, columns=["dataset", "episode", "state", "reward"]))
    result = td.fit(log, td.TD(td.Sweep([0, 0.1, 1])), record={"off": lambda v: (v[:, 0] - 1).abs()})
    choice = best(result, better="lower")
    assert (choice.coordinates, choice.result) == ({"alpha": 0.1}, None)
    assert_allclose(choice.estimate, np.abs(rewards[5:] @ (0.1 * 0.9 ** np.arange(29, -1, -1)) - 1).mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: best(result, seeds=range(7, 20)), "the sweep used 7"),
        (lambda result: best(result, seeds=3), "at least 5 fresh seeds"),
        (lambda result: best(result, holdout=True), "at least 5 held-out seeds"),
        (lambda result: best(score(result), seeds=9), "seeds has no use"),
        (lambda result: best(result.sel(alpha=[1e30])), "there is no best"),
        (lambda result: best(result.sel(alpha=0.1)), "no swept setting"),
        (lambda result: sensitivity(result, "lam"), "must be 'alpha'"),
        (lambda result: sensitivity(result, at={"alpha": 0.2}), "0.2 was not run"),
    ],
)
def test_what_cannot_be_chosen_is_said(result, call, message):
    with pytest.raises(td.SettingError, match=message):
        call(result)
