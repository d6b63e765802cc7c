"""The dtype that a run gets where none is named. The oracle is the same run in a named dtype."""

import pandas as pd
import pytest
import torch

import torchtd as td
from scripts.peers.workloads import WORKLOADS
from tests.support.tasks import assert_same

LOOP = td.envs.FiniteMDP(state=[0], next_state=[0], reward=[1.0], gamma=0.999)
STEPS = 70_000


def dtype_of(rule, env=LOOP, **options):
    """Stops after the first bin, of a few steps."""
    options = {"steps": 10**6} | options
    bins = options["steps"] or options["episodes"]
    return td.train(
        env, rule, **options, bins=bins, record=[], engine="tensor", callback=lambda now: True
    ).weights.dtype


def test_small_steps_reach_the_answer():
    near = {"init": 960.0, "steps": 6 * 10**6, "record": []}
    assert td.train(LOOP, td.TD(1e-3), **near).values.item() == pytest.approx(1000, abs=0.11)
    assert td.train(LOOP, td.TD(1e-3), **near, dtype=torch.float32).values.item() < 971


@pytest.mark.parametrize(
    ("rule", "options", "wide"),
    [
        (td.TD(1e-3), {}, True),
        (td.TD(1e-3), {"steps": 1000}, False),
        (td.TD(1e-3), {"steps": None, "episodes": 1000, "max_episode_steps": 1}, True),
        (td.TD(1e-3, gamma=0.9), {}, False),
        (td.TD(1e-4, gamma=1), {}, True),
        (td.TD(0), {}, False),
        (td.TD(td.LinearDecay(0.5, 0, steps=10**6)), {}, False),
        (td.TD(td.LinearDecay(0.5, 1e-4, steps=10)), {}, True),
        (td.TD(td.VisitDecay()), {}, True),
        (td.TD(td.VisitDecay(end=0.1)), {}, False),
        (td.TDC(0.1, beta=1e-6), {}, True),
        (td.TD(0.1), {"envs": 100}, False),
        (td.TD(0.1), {"envs": 100, "features": td.Tiles()}, True),
        (td.LSTD(), {}, False),
    ],
)
def test_the_choice_follows_the_settings(rule, options, wide):
    assert dtype_of(rule, **options) == (torch.float64 if wide else torch.float32)


def test_the_benchmarks_stay_in_float32():
    for alpha, gamma, steps in {(work.alpha[0], work.gamma, work.steps) for work in WORKLOADS.values()}:
        assert dtype_of(td.TD(alpha, gamma), steps=min(steps, 10**6)) == torch.float32


def test_a_learner_has_the_same_bits_in_a_sweep_of_both_dtypes(tmp_path):
    swept = td.train(LOOP, td.TD(td.Sweep([1e-3, 0.5, 1e-4])), seeds=2, steps=STEPS, out=tmp_path)
    for alpha, dtype in (1e-3, torch.float64), (0.5, torch.float32):
        alone = td.train(LOOP, td.TD(alpha), seeds=2, steps=STEPS, dtype=dtype)
        for result in (
            swept.sel(alpha=alpha),
            td.load(tmp_path).sel(alpha=alpha),
            td.train(**swept.arguments(alpha=alpha)),
        ):
            assert result.weights.dtype == dtype
            assert_same(result, alone)
    assert torch.equal(swept.weights[1], alone.weights.double())
    longer = td.train(LOOP, swept.settings.rule, seeds=2, steps=2 * STEPS)
    assert torch.equal(td.resume(tmp_path, 2 * STEPS).weights, longer.weights)
    assert torch.equal(td.train(LOOP, swept.settings.rule, seeds=2, steps=STEPS, init=swept).weights, longer.weights)


def test_a_longer_budget_that_needs_float64_starts_again(tmp_path):
    assert td.train(LOOP, td.TD(1e-3), steps=100, out=tmp_path).weights.dtype == torch.float32
    with pytest.warns(td.TorchTDWarning, match="starts again .* another dtype"):
        assert_same(td.resume(tmp_path, STEPS), td.train(LOOP, td.TD(1e-3), steps=STEPS))


def test_a_dataset_is_judged_by_its_own_length():
    frame = pd.DataFrame({"dataset": [0] * STEPS + [1], "episode": 0, "state": 0, "reward": 1.0})
    result = td.fit(td.Episodes.from_frame(frame), td.TD(1e-4))
    assert [result.sel(dataset=place).weights.dtype for place in (0, 1)] == [torch.float64, torch.float32]


@pytest.mark.parametrize(("length", "dtype"), [(100, torch.float32), (100_000, torch.float64)])
def test_the_length_of_undiscounted_episodes_counts(length, dtype):
    ending = 1 / length
    env = td.envs.FiniteMDP(state=[0, 0], next_state=0, reward=-1, probability=[1 - ending, ending], terminated=[0, 1])
    assert td.train(env, td.TD(0.01), steps=70_000).weights.dtype == dtype


def test_episodes_that_prove_long_give_a_warning():
    env = td.envs.FiniteMDP(
        state=[0, 0], action=0, next_state=0, reward=-1, probability=[1 - 5e-5, 5e-5], terminated=[0, 1]
    )
    with pytest.warns(td.TorchTDWarning, match="pass dtype=torch.float64"):
        td.train(env, td.Sarsa(0.01), steps=200_000)
    td.train(env, td.Sarsa(0.01), steps=200_000, dtype=torch.float32)


def test_other_optimisers_stay_in_float32():
    assert td.train(LOOP, td.TD(1e-4), optimizer=td.Adam(), steps=STEPS).weights.dtype == torch.float32
