import pytest
import torch
from numpy.testing import assert_allclose

import torchtd as td
from tests.tasks import mdp_of

COUNT = 100_000


def shares(policy, values):
    noise = td.Noise.from_seed(0, COUNT)
    chosen = policy.choose(noise.full(0), torch.tensor(values).expand(COUNT, -1), noise)
    return chosen.bincount(minlength=len(values)) / COUNT


def test_epsilon_greedy():
    values, expected = [1.0, 3.0, 3.0, 0.0], [0.05, 0.45, 0.45, 0.05]
    assert_allclose(shares(td.EpsilonGreedy(0.2), values), expected, atol=0.006)
    assert_allclose(td.EpsilonGreedy(0.2).fixed(torch.tensor([values])).probabilities[0], expected)


@pytest.mark.parametrize("values", [[torch.nan, 1.0, 2.0], [-torch.inf] * 3])
def test_a_choice_is_valid_whatever_the_values(values):
    assert_allclose(shares(td.EpsilonGreedy(0), values), 1 / 3, atol=0.006)


def test_fixed_policies():
    assert_allclose(shares(td.Uniform(), [0.0] * 4), 0.25, atol=0.006)
    assert_allclose(shares(td.Fixed([[0.1, 0, 0.6, 0.3]]), [0.0] * 4), [0.1, 0, 0.6, 0.3], atol=0.006)
    assert shares(td.Fixed([1, 0]), [0.0] * 3).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("kind", "remaining"),
    [
        (td.LinearDecay, lambda t: (1 - t).clamp(min=0)),
        (td.InverseDecay, lambda t: 1 / (1 + t)),
        (td.ExponentialDecay, lambda t: 0.5**t),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)], ids=str)
def test_schedules(kind, remaining, dtype, tolerance):
    time = torch.arange(0, 3000, 7, dtype=dtype)
    expected = 0.1 + 0.8 * remaining(time.double() / 130)
    assert_allclose(kind(0.9, 0.1, steps=130).at(time, 0 * time), expected, rtol=tolerance)
    assert_allclose(kind(0.9, 0.1, episodes=130).at(0 * time, time), expected, rtol=tolerance)


def test_an_epsilon_schedule_is_followed_and_can_be_swept():
    env = mdp_of((0, 0, None, 1.0), (0, 1, None, 0.0))
    policy = td.EpsilonGreedy(td.LinearDecay(1, td.Sweep([0, 0.5]), episodes=100))
    curve = td.train(env, td.QLearning(), policy=policy, seeds=2000, episodes=200, bins=4).curves["return"].mean("seed")
    assert curve.dims == ("epsilon_end", "episode")
    assert_allclose(curve[:, 1:], [[1 - 0.255 / 2, 1, 1], [1 - 0.6275 / 2, 0.75, 0.75]], atol=0.006)
