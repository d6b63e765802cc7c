import pytest
import torch
from numpy.testing import assert_allclose

import torchtd as td
from tests.support.tasks import mdp_of
from torchtd.ops.devices import repeated

COUNT, CPU = 100_000, torch.device("cpu")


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


@pytest.mark.parametrize("temperature", [0.3, 1.0, 50.0])
def test_softmax(temperature):
    values = [1000.0, 1001.5, -torch.inf, 1001.5, 999.0]
    expected = (torch.tensor(values).double() / temperature).softmax(0)
    assert_allclose(shares(repeated(td.Softmax(temperature), COUNT, torch.float32, CPU), values), expected, atol=0.006)
    assert_allclose(td.Softmax(temperature).fixed([values]).probabilities[0], expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("temperature", "values", "expected"),
    [(0, [1.0, 2.0, 2.0], [0, 0.5, 0.5]), (1, [torch.nan, 1.0, 2.0], 1 / 3), (1, [torch.inf, 1.0, 2.0], [1, 0, 0])],
)
def test_softmax_at_the_extremes(temperature, values, expected):
    assert_allclose(shares(repeated(td.Softmax(temperature), COUNT, torch.float32, CPU), values), expected, atol=0.006)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: td.Fixed([[1, 0], [1]]), "probabilities"),
        (lambda: td.Softmax().fixed(torch.zeros(2, 2, 2)), "one learner's"),
        (lambda: td.LinearDecay(td.LinearDecay(steps=3), steps=4), "schedule of its own"),
        (lambda: td.VisitDecay(power=td.LinearDecay(steps=3)), "schedule of its own"),
        (lambda: td.NStepTD(n=td.LinearDecay(4, 1, steps=3)), "cannot follow a schedule"),
        (lambda: td.NStepTD(n=10**9), "1,000,000"),
        (lambda: td.TD(alpha=None), "finite number"),
    ],
)
def test_bad_policies_and_schedules(make, cause):
    with pytest.raises(td.SettingError, match=cause):
        make()
