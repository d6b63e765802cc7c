"""Each feature map against its formula."""

import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchtd as td
from torchtd.ops.devices import repeated

LOW, HIGH = np.array([-1.2, 3.0]), np.array([0.5, 10.0])
BOX = {"bounds": (LOW, HIGH)}
UNIT = np.concatenate([np.random.default_rng(0).random((200, 2)), [[0, 0], [1, 1], [-3, 0.4], [0.4, 7]]])
POINTS, UNIT = torch.from_numpy(LOW + UNIT * (HIGH - LOW)), UNIT.clip(0, 1)


def bound(features, obs):
    return repeated(features, len(obs), torch.float64, torch.device("cpu"))


@pytest.mark.parametrize(
    ("features", "formula"),
    [
        (td.Fourier(3, **BOX), lambda s, c: math.cos(math.pi * (s @ c))),
        (td.Polynomial(3, **BOX), lambda s, c: (s**c).prod()),
        (td.RadialBasis(4, 0.7, **BOX), lambda s, c: math.exp(-((s - c / 3) ** 2).sum() / (2 * (0.7 / 3) ** 2))),
    ],
    ids=["fourier", "polynomial", "radial"],
)
def test_dense_bases(features, formula):
    expected = [[formula(s, np.array(c)) for c in itertools.product(range(4), repeat=2)] for s in UNIT]
    assert features.count(None) == 16
    assert_allclose(bound(features, POINTS).vector(POINTS), expected, atol=1e-13)


def test_aggregation_numbers_the_cells_of_a_grid():
    cells = np.minimum(UNIT * 5, 4).astype(int)
    assert bound(td.Aggregate(5, **BOX), POINTS).active(POINTS)[:, 0].tolist() == (cells @ [5, 1]).tolist()


def test_numbered_states_fall_into_equal_groups():
    states = torch.arange(1000)
    assert torch.equal(bound(td.Aggregate(10, bounds=(0, 999)), states).active(states)[:, 0].long(), states // 100)


@pytest.mark.parametrize(("tilings", "tiles"), [(1, 4), (8, 8), (5, 3)])
def test_two_points_share_a_tile_where_its_shifted_grid_says_so(tilings, tiles):
    features = td.Tiles(tilings, tiles, **BOX)
    active = bound(features, POINTS).active(POINTS).numpy()
    assert 0 <= active.min() <= active.max() < features.count(None)
    assert len(np.unique(active)) == sum(len(np.unique(column)) for column in active.T)  # no tiling shares a weight
    for k, column in enumerate(active.T):
        cells = np.floor(UNIT.clip(max=1 - 1e-12) * tiles + np.array([k, 3 * k]) / tilings)
        assert ((column[:, None] == column) == (cells[:, None] == cells).all(2)).all()


@pytest.mark.parametrize(
    ("rows", "sparse", "binary"),
    [
        ([[1, 0, 1], [0, 1, 1]], True, True),
        ([[1, 0, 0], [0, 1, 1]], False, True),
        ([[2, 0, 0], [0, 1, 1]], False, False),
    ],
)
def test_a_matrix_gives_its_rows(rows, sparse, binary):
    features, weights = td.Matrix(rows), np.array([1.0, 10.0, 100.0])
    result = td.train(td.envs.RandomWalk(2), td.TD(0), features=features, init=weights, steps=1, engine="tensor")
    assert (features.sparse, features.binary) == (sparse, binary)
    assert result.values[0].tolist() == (rows @ weights).tolist()


def test_a_network_learns_as_its_module_would_by_autograd():
    def mlp(inputs, outputs):
        return torch.nn.Sequential(torch.nn.Linear(inputs, 4), torch.nn.Tanh(), torch.nn.Linear(4, outputs))

    walks = td.rollout(td.envs.RandomWalk(3), episodes=3)
    result = td.fit(walks, td.TD(0.2, 0.9, 0.5), features=td.Network(mlp), dtype=torch.float64)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, inputs, z = mlp(3, 1).double(), torch.eye(3, dtype=torch.float64), 0
    for state, reward, after, ended in zip(walks.state, walks.reward, walks.next_state, walks.terminated, strict=True):
        value, parameters = module(inputs[state])[0], list(module.parameters())
        z = 0.45 * z + torch.nn.utils.parameters_to_vector(torch.autograd.grad(value, parameters))
        error = (reward + (0 if ended else 0.9 * module(inputs[after])[0]) - value).item()
        weights = torch.nn.utils.parameters_to_vector(parameters).detach() + 0.2 * error * z
        torch.nn.utils.vector_to_parameters(weights, parameters)
        z = z * (not ended)
    assert_allclose(result.weights[0], weights, atol=1e-13)


def test_bounds_given_as_a_pair_for_each_coordinate_are_refused():
    with pytest.raises(td.SettingError, match="no width"):
        td.train(td.envs.MountainCar(), td.Sarsa(), features=td.Tiles(bounds=[(-1, 1), (-1, 1)]), steps=1)
