from collections import Counter

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchtd as td
from tests.support.tasks import mdp_of, random_mdp


@pytest.mark.parametrize("seed", range(3))
def test_simulation_follows_the_tables(seed):
    env, count = random_mdp(seed, states=4, actions=2), 100_000
    noise = td.Noise.from_seed(seed, count)
    assert_allclose(env.reset(noise).bincount(minlength=4) / count, env.start, atol=0.007)
    for state, action in np.ndindex(4, 2):
        after, reward, ended = env.step(noise.full(state), noise.full(action), noise.after(state))
        seen = Counter(zip(after.tolist(), reward.tolist(), ended.tolist(), strict=True))
        rows = np.flatnonzero((env.state == state) & (env.action == action))
        shares = [seen[env.next_state[row], env.reward[row], env.terminated[row]] / count for row in rows]
        assert_allclose(shares, env.probability[rows], atol=0.007)
        assert sum(shares) == pytest.approx(1)


def test_an_impossible_outcome_never_happens_in_a_large_table():
    states = np.repeat(np.arange(5000), 3)  # enough for the running total of the chances to wrap around
    env = td.envs.FiniteMDP(
        state=states, next_state=states, reward=np.tile([1, 9, 2], 5000), probability=np.tile([0.25, 0, 0.75], 5000)
    )
    reward = env.step(torch.arange(5000), None, td.Noise.from_seed(0, 5000))[1]
    assert set(reward.tolist()) == {1, 2}
    assert reward[2500:].mean() == pytest.approx(1.75, abs=0.04)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([(0, 0, None, 0, 0.9)], {}, "sums to 0.9 for state 0, action 0"),
        ([(0, 0, None, 0), (0, 1, None, 0), (1, 1, None, 0)], {}, "state 1, action 0 has no transitions"),
        ([(0, None, None, 0), (10**9, None, None, 0)], {}, "state 1 has no transitions"),
        ([(0, None, 3, 0)], {}, "next_state 3"),
        ([(0, None, -1, 0)], {}, "next_state must hold whole numbers"),
        ([(0, None, None, np.nan)], {}, "reward must be finite"),
        ([(0, None, None, 0, 1.5), (0, None, None, 0, -0.5)], {}, "probability must be finite and at least 0"),
        ([(0, None, None, 0)], {"start": 1}, "start"),
        ([(0, None, None, 0)], {"start": [0.5]}, "start"),
        ([(0, None, None, 0)], {"gamma": 2}, "gamma"),
    ],
)
def test_bad_tables_are_refused(rows, options, cause):
    with pytest.raises(td.SettingError, match=cause):
        mdp_of(*rows, **options)


@pytest.mark.parametrize("n", [1, 2, 5, 19, 2000])
def test_random_walk_values(n):
    assert_allclose(td.evaluate(td.envs.RandomWalk(n)).v, np.arange(1, n + 1) / (n + 1), atol=1e-10)
    assert_allclose(td.evaluate(td.envs.RandomWalk(n, (-1, 1))).v, np.linspace(-1, 1, n + 2)[1:-1], atol=1e-10)


def test_random_walk_episodes():
    episodes = td.rollout(td.envs.RandomWalk(5, (-2, 0.1)), episodes=20_000)
    assert set(episodes.state[episodes.starts]) == {2}
    assert set(np.abs(episodes.next_state - episodes.state)[~episodes.terminated]) == {1}
    assert set(zip(episodes.state[episodes.terminated], episodes.returns, strict=True)) == {(0, -2), (4, 0.1)}
    assert episodes.lengths.mean() == pytest.approx(9, abs=0.2)


def test_a_batch_stepped_by_hand_sees_what_training_sees():
    env = random_mdp(1, actions=0, max_episode_steps=6)
    batch, total, ends = td.envs.Batch(env, 5, seed=3, dtype=torch.float64), torch.zeros(5).double(), []
    for _ in range(50):
        _, reward, terminated, truncated = batch.step()
        total += reward
        ends += total[terminated | truncated].tolist()
        total[terminated | truncated] = 0
    result = td.train(env, td.TD(), seeds=[3], envs=5, steps=50, bins=1, dtype=torch.float64)
    assert (result.summary["episodes"].item(), result.curves["return"].item()) == (
        len(ends),
        pytest.approx(np.mean(ends)),
    )


def test_a_missing_flag_is_not_an_end():
    with pytest.raises(td.SettingError, match="terminated must be true or false"):
        td.envs.FiniteMDP(state=[0, 1], next_state=1, reward=1, terminated=[np.nan, 1])


def test_different_tables_are_not_equal():
    assert random_mdp(0) != random_mdp(1)
    assert td.Fixed([0]) != td.Fixed([1])
