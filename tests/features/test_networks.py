"""MLP and Network against plain torch modules."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import torchtd as td
from scripts.own_env_and_rule import SlipperyGrid
from torchtd.cli import main
from torchtd.engines.purity import Watch
from torchtd.features import Space

POLE, WALK, CATCH = td.envs.CartPole(), td.envs.RandomWalk(7), td.envs.Catch(5, 4)
BRIEF = {"steps": 4, "engine": "tensor", "dtype": torch.float64}


def over(features, example, actions=3):
    return features.over(Space(None, None, lambda: example[:2], actions))


def check_against(module, features, inputs, learners):
    """`inputs` is a batch for each of three learners, whose weights are random."""
    module, random = module.double(), np.random.default_rng(0)
    weights = torch.tensor(random.normal(0, 0.5, (learners, features.count(None))))
    mix = torch.tensor(random.normal(size=(learners, inputs.shape[1], 3)))
    values, backward = features.forward(weights, inputs[:learners])
    assert torch.equal(values, features.values(weights, inputs[:learners]))
    for learner in range(learners):
        vector_to_parameters(weights[learner], module.parameters())
        expected = module(inputs[learner])
        slopes = torch.autograd.grad(expected, list(module.parameters()), mix[learner])
        assert_allclose(values[learner], expected.detach(), atol=1e-10)
        assert_allclose(backward(mix)[learner], torch.cat([slope.ravel() for slope in slopes]), atol=1e-10)
        assert_allclose(features.module(weights[learner])(inputs[learner]).detach(), values[learner], atol=1e-10)


def reals(*shape):
    return torch.tensor(np.random.default_rng(1).normal(size=shape))


@pytest.mark.parametrize(
    ("mlp", "after"),
    [
        (td.MLP((6, 5)), lambda width: [nn.ReLU()]),
        (td.MLP((6, 5), "tanh", norm=True), lambda width: [nn.LayerNorm(width), nn.Tanh()]),
        (td.MLP((6, 5), "leaky-relu", True, False), lambda width: [nn.LayerNorm(width, 1e-5, False), nn.LeakyReLU()]),
        (td.MLP((6, 5), "silu"), lambda width: [nn.SiLU()]),
        (td.MLP((6, 5), "gelu"), lambda width: [nn.GELU()]),
        (td.MLP((6, 5), "elu"), lambda width: [nn.ELU()]),
    ],
)
def test_an_mlp_is_the_module_that_it_describes(mlp, after):
    module = nn.Sequential(nn.Flatten(), nn.Linear(4, 6), *after(6), nn.Linear(6, 5), *after(5), nn.Linear(5, 3))
    inputs = reals(3, 7, 2, 2)
    check_against(module, over(mlp, inputs[0]), inputs, 3)


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.inner = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.inner(x)


def convolutions():
    block = Residual(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(inplace=True))
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.LayerNorm([4, 3, 2]), block, nn.Flatten(), nn.Linear(24, 3))


def embeddings():
    return nn.Sequential(nn.Embedding(6, 4), nn.RMSNorm(4, 1e-6), nn.Flatten(), nn.Linear(24, 3))


def tied():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first)


@pytest.mark.parametrize("learners", [1, 3])
@pytest.mark.parametrize(
    ("factory", "inputs"),
    [
        (convolutions, reals(3, 7, 2, 5, 4)),
        (embeddings, (10 * reals(3, 7, 2, 3)).long() % 6),
        (tied, reals(3, 7, 3)),
    ],
)
def test_a_users_module_gives_its_own_values_and_gradients(factory, inputs, learners):
    check_against(factory(), over(td.Network(factory), inputs[0]), inputs, learners)


def first_layers(init, inputs=200, hidden=100):
    mlp = over(td.MLP(hidden, norm=True, init=init), torch.zeros(2, inputs))
    _, wide, norm, _, narrow = mlp.module(mlp.initial(np.array([0]))[0]).requires_grad_(False)
    assert (norm.weight == 1).all()
    assert not norm.bias.any()
    assert bool(wide.bias.any()) == (init == "torch")
    return wide, narrow


@pytest.mark.parametrize(
    ("init", "law"),
    [
        ("torch", stats.uniform(-1, 2)),
        ("lecun", stats.truncnorm(-2, 2, scale=1 / stats.truncnorm(-2, 2).std())),
        ("he", stats.truncnorm(-2, 2, scale=math.sqrt(2) / stats.truncnorm(-2, 2).std())),
    ],
)
def test_first_weights_have_their_law(init, law):
    assert stats.kstest(first_layers(init)[0].weight.ravel() * math.sqrt(200), law.cdf).pvalue > 0.001


def test_orthogonal_first_weights():
    tall, narrow = (layer.weight for layer in first_layers("orthogonal", 40))
    assert_allclose(tall.T @ tall, 2 * np.eye(40), atol=1e-5)
    assert_allclose(narrow @ narrow.T, 2 * np.eye(3), atol=1e-5)
    assert 10 < (tall.diagonal() > 0).sum() < 30


def test_sparse_first_weights():
    matrix = first_layers("sparse", 25)[0].weight
    assert (matrix != 0).sum(1).tolist() == [2] * 100
    assert matrix.any(0).all()
    assert stats.kstest(5 * matrix[matrix != 0], stats.uniform(-1, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize("features", [td.MLP(8, init="orthogonal"), td.Network(nn.Linear, "running")])
def test_first_weights_depend_on_the_seed_alone(features):
    features, before = over(features, torch.zeros(2, 4)), torch.get_rng_state()
    many = features.initial(np.array([5, 2**63 - 1, 0, 5]))
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert torch.equal(many[[0, 3]], features.initial(np.array([5])).expand(2, -1))
    assert len(many.unique(dim=0)) == 3


def test_threads_may_share_a_network():
    inputs = reals(1, 7, 3).float()
    network = over(td.Network(tied), inputs[0])

    def work(seed):
        return torch.cat([network.values(network.initial(np.array([seed])), inputs) for _ in range(30)])

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(work, range(4))), map(work, range(4))))


def test_a_module_that_fails_gets_its_own_weights_back():
    module = nn.Linear(4, 3)
    network, before = over(td.Network(lambda: module), torch.zeros(2, 4)), parameters_to_vector(module.parameters())
    with pytest.raises(RuntimeError):
        network.values(torch.ones(1, 15), torch.ones(1, 2, 2, 2))
    assert torch.equal(parameters_to_vector(module.parameters()), before)


def test_a_step_with_an_mlp_needs_no_watching():
    assert Watch([td.train(POLE, td.QLearning(), features=td.MLP(inputs="scaled"), **BRIEF).settings.features]).built_in


@pytest.mark.parametrize(
    ("env", "features", "obs"),
    [
        (POLE, td.MLP(4, inputs="running"), reals(5, 4)),
        (POLE, td.MLP(4, inputs="scaled"), reals(5, 4)),
        (POLE, td.Network(lambda inputs, outputs: nn.Linear(inputs, outputs), "running"), reals(5, 4)),
        (CATCH, td.MLP(4, inputs="running"), reals(5, 1, 5, 4)),
        (WALK, td.MLP(4), torch.arange(7)),
        (WALK, td.MLP(4, inputs="scaled"), torch.arange(7)),
        (WALK, td.MLP(4, inputs="raw"), torch.arange(7)),
        (WALK, td.MLP((), inputs="running"), torch.arange(7)),
        (WALK, td.Network(lambda: nn.Embedding(7, 1), "raw"), torch.arange(7)),
    ],
)
def test_an_exported_module_takes_observations(env, features, obs):
    result = td.train(env, td.QLearning(0.01) if env.n_actions else td.TD(0.01), features=features, seeds=2, **BRIEF)
    module = pickle.loads(pickle.dumps(result.module(seed=1)))
    expected = result.predict(obs)[1].view(len(obs), -1)
    assert_allclose(module(obs).detach(), expected, atol=1e-12)
    assert_allclose(copy.deepcopy(module).float()(obs).detach(), expected, atol=1e-4)


@pytest.mark.parametrize("inputs", ["auto", "scaled", "running"])
def test_a_loaded_mlp_predicts_without_its_task(inputs, tmp_path):
    mlp, obs = td.MLP(td.Sweep([(4, 3), (5,)]), norm=True, inputs=inputs), torch.arange(3)
    result = td.train(SlipperyGrid(), td.QLearning(0.01), features=mlp, out=tmp_path, **BRIEF)
    assert torch.equal(td.load(tmp_path).predict(obs), result.predict(obs))


def test_a_swept_mlp_resumes_as_single_runs_go(tmp_path):
    def mlp(width):
        return td.MLP((width, 3), inputs="running")

    td.train(POLE, td.QLearning(0.01), features=mlp(td.Sweep([2, 4])), seeds=2, out=tmp_path, **BRIEF)
    resumed = td.resume(tmp_path, steps=8)
    alone = td.train(POLE, td.QLearning(0.01), features=mlp(4), seeds=[1], **BRIEF | {"steps": 8})
    assert_allclose(resumed.variants[1].weights[1], alone.weights[0], atol=1e-12)


def test_an_mlp_has_flags(tmp_path):
    flags = "--features mlp --hidden 4,3 --norm --no-affine --features-init he --activation tanh --inputs running"
    run = f"train random-walk td --alpha 0.01 --steps 2 --engine tensor {flags}"
    assert main([*run.split(), "--out", str(tmp_path)]) == 0
    assert repr(td.load(tmp_path).settings.features) == repr(
        td.MLP((4, 3), "tanh", True, False, "he", inputs="running")
    )


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.rand_like(x))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: td.MLP((64, 0)), "each width in hidden must be"),
        (lambda: td.MLP("64"), "hidden must be the widths"),
        (lambda: td.MLP(activation="swish"), "activation must be 'relu' or"),
        (lambda: td.MLP(norm="no"), "norm must be True or False"),
        (lambda: td.MLP(bounds=([0], [1])), "only to inputs='scaled'"),
        (lambda: td.MLP(sizes=(1, 2)), "sizes must be"),
        (lambda: over(td.MLP((10**5, 10**5)), reals(2, 4)), "10,000,900,003 weights"),
        (lambda: over(td.Network(Noisy), reals(2, 4)), "random"),
        (lambda: td.train(CATCH, td.Sarsa(), features=td.MLP(inputs="scaled"), **BRIEF), "inputs='scaled' needs"),
        (lambda: td.train(POLE, td.Sarsa(), features=td.MLP(2), **BRIEF).predict([[0.0] * 3]), "4 number.* got 3"),
    ],
)
def test_bad_settings_are_refused(make, cause):
    with pytest.raises(td.SettingError, match=cause):
        make()
