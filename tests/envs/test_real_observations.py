"""PuddleWorld and Catch against their rules. Gymnasium is the oracle for the other tasks with real observations."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchtd as td
from torchtd import envs


@pytest.mark.parametrize(
    ("place", "action", "after", "reward"),
    [
        ((0.8, 0.2), 0, (0.8, 0.25), -1),
        ((0.02, 0.2), 3, (0, 0.2), -1),
        ((0.2, 0.8), 2, (0.2, 0.75), -41),  # the middle of the first puddle
        ((0.47, 0.5), 1, (0.52, 0.5), -13),
        ((0.48, 0.31), 0, (0.48, 0.36), -21),  # 0.05 from the second's lower end
        ((0.4, 0.75), 1, (0.45, 0.75), -81),  # in both
        ((0.93, 0.91), 1, (0.98, 0.91), -1),
        ((0.98, 0.91), 1, (1, 0.91), -1),
    ],
)
def test_a_move_in_puddle_world(place, action, after, reward):
    state = torch.tensor([place], dtype=torch.float64).unbind(1)
    moved, paid, ended = envs.PuddleWorld(std=0).step(state, torch.tensor([action]), td.Noise.from_seed(0, 1))
    assert_allclose(torch.cat([*moved, paid]), [*after, reward], atol=1e-9)
    assert ended.item() == (after == (1, 0.91))


def test_puddle_world_starts_anywhere_but_the_goal_and_drifts():
    env, noise = envs.PuddleWorld(), td.Noise.from_seed(0, 5000, torch.float64)
    x, y = env.reset(noise)
    assert (x + y).max() < 1.9
    assert stats.kstest(x, "uniform").pvalue > 0.001
    (x, y), _, _ = env.step((noise.full(0.5), noise.full(0.5)), noise.full(0), noise)
    assert stats.kstest(x, stats.norm(0.5, 0.01).cdf).pvalue > 0.001
    assert stats.kstest(y, stats.norm(0.55, 0.01).cdf).pvalue > 0.001
    assert abs(np.corrcoef(x, y)[0, 1]) < 0.05


def test_catch_shows_the_ball_and_the_paddle():
    batch, rng, copies = envs.Batch(envs.Catch(6, 4), 200), np.random.default_rng(0), np.arange(200)
    ball, paddle = batch.obs[:, 0, 0].argmax(1).numpy(), np.full(200, 2)
    assert set(ball) == {0, 1, 2, 3}
    for row in range(5):
        picture = np.zeros((200, 1, 6, 4), np.float32)
        picture[copies, 0, row, ball] = picture[copies, 0, 5, paddle] = 1
        assert (batch.obs.numpy() == picture).all()
        action = rng.integers(3, size=200)
        paddle = (paddle + action - 1).clip(0, 3)
        _, reward, terminated, _ = batch.step(action)
        assert (terminated == (row == 4)).all()
        assert reward.tolist() == (np.where(paddle == ball, 1, -1) * (row == 4)).tolist()


@pytest.mark.parametrize(
    "env", [envs.Acrobot(td.Sweep([1, 3])), envs.PuddleWorld(std=td.Sweep([0, 0.1])), envs.Catch(3, 2)], ids=repr
)
def test_the_engines_play_alike(env):
    features = td.Function(lambda obs: obs.flatten(1))
    options = {"features": features, "policy": td.Uniform(), "seeds": 2, "steps": 20, "dtype": torch.float64}
    fused, tensor = (td.train(env, td.TD(0.01), **options, engine=engine).weights for engine in ("fused", "tensor"))
    assert_allclose(fused, tensor, rtol=1e-10)


def test_bad_sizes_are_refused():
    with pytest.raises(td.SettingError, match="rows must be a whole number from 2"):
        envs.Catch(rows=1)
