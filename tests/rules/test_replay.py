"""Replay, DQN and PQN against eager torch, on the transitions and minibatches that they drew."""

import dataclasses

import pytest
import torch
from torch import nn

import torchtd as td
from tests.support import deep_agents
from tests.support.tasks import random_mdp, spied
from torchtd.memory.buffer import Buffer

POLE, MDP, NET = td.envs.CartPole(), random_mdp(3, states=5, gamma=0.9), td.MLP((8, 6), norm=True)
ROWS = torch.randn(5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
FUSED = "tensor"
EXPLORING = td.EpsilonGreedy(0.5)
PACE = {"buffer": 20, "every": 2, "warmup": 5, "refresh": 7, "tau": 1.0}


@dataclasses.dataclass(frozen=True)
class Own(td.Rule):
    control = True

    def update(self, t, values):
        error = t.reward + t.discount * values.read_all(t.next_obs).amax(1) - values.read(t.obs, t.action)
        values.add(t.obs, t.action, by=self.alpha * error)


@pytest.fixture
def watched(monkeypatch):
    """Train on both engines. Give the weights of each, and the steps and minibatches of the tensor engine's run."""

    def train(env, rule, **options):
        options = {"policy": EXPLORING, "steps": 48, "max_episode_steps": 11} | options
        fused = td.train(env, rule, engine=FUSED, dtype=torch.float64, **options)
        batches, take = [], Buffer.take

        def noted(buffer, rows, name):
            if name == "obs":
                batches.append(rows.tolist())
            return take(buffer, rows, name)

        monkeypatch.setattr(Buffer, "take", noted)
        result, steps = spied(env, rule, **options)
        assert any(one.terminated for step in steps for one in step)
        assert any(one.truncated for step in steps for one in step)
        return [result.weights[0].ravel(), fused.weights[0].ravel()], steps, batches

    return train


def first_network(features):
    start = td.train(POLE, td.QLearning(0.0), features=features, steps=1, dtype=torch.float64, engine="tensor")
    return start.settings.features.module(start.weights[0])


class Linear(nn.Module):
    def __init__(self, rows, outputs):
        super().__init__()
        self.rows, self.weight = rows.double(), nn.Parameter(torch.zeros(rows.shape[1], outputs, dtype=torch.float64))

    def forward(self, obs):
        return self.rows[obs] @ self.weight


def assert_learnt(found, module):
    for weights in found:
        torch.testing.assert_close(weights, nn.utils.parameters_to_vector(module.parameters()), rtol=0, atol=1e-9)


@pytest.mark.parametrize(("double", "envs", "pace"), [(False, 1, {}), (True, 3, {"refresh": 1, "tau": 0.1})])
def test_dqn(double, envs, pace, watched):
    rule = td.DQN(0.01, batch=6, double=double, reward_scale=0.5, **PACE | pace)
    found, steps, batches = watched(POLE, rule, features=NET, envs=envs, steps=80, max_episode_steps=14)
    assert steps[0][0].reward == 0.5
    q, bootstrap = first_network(NET), deep_agents.double if double else deep_agents.best
    adam = torch.optim.Adam(q.parameters(), 0.01)
    deep_agents.replay(q, adam, steps, batches, bootstrap, gamma=0.99, **PACE | pace)
    assert_learnt(found, q)


@pytest.mark.parametrize(
    ("rule", "bootstrap", "rows", "envs", "pace"),
    [
        (Own(0.2), deep_agents.best, None, 2, {}),
        (td.Sarsa(0.2), deep_agents.next_taken, None, 1, {"refresh": 1}),
        (td.ExpectedSarsa(0.1), deep_agents.expected(0.5), ROWS, 2, {"tau": 0.5}),
        (td.TD(0.2), deep_agents.best, torch.eye(5) + torch.eye(5).roll(1, 0), 1, {}),
    ],
    ids=["own rule", "no target", "dense", "sparse"],
)
def test_replay_around_a_one_step_rule(rule, bootstrap, rows, envs, pace, watched):
    features, policy = None if rows is None else td.Matrix(rows), EXPLORING if rule.control else td.Uniform()
    replay = td.Replay(rule, batch=4, **PACE | pace)
    found, steps, batches = watched(MDP, replay, features=features, policy=policy, envs=envs, max_episode_steps=6)
    q = Linear(torch.eye(5) if rows is None else rows, 3 if rule.control else 1)
    sgd = torch.optim.SGD(q.parameters(), rule.alpha)
    deep_agents.replay(q, sgd, steps, batches, bootstrap, gamma=0.9, **PACE | pace)
    assert_learnt(found, q)


@pytest.mark.parametrize(("envs", "rollout", "batch"), [(3, 10, 6), (1, 16, 16)])
def test_pqn(envs, rollout, batch, watched):
    settings = {"lam": 0.7, "rollout": rollout, "epochs": 2}
    rule = td.PQN(0.01, batch=batch, reward_scale=0.5, **settings)
    options = {"features": NET, "optimizer": td.Adam(clip=3.0), "envs": envs, "steps": 85, "max_episode_steps": 14}
    found, steps, batches = watched(POLE, rule, **options)
    q = first_network(NET)
    adam = torch.optim.Adam(q.parameters(), 0.01)
    deep_agents.pqn(q, adam, steps, batches, gamma=0.99, clip=3.0, **settings)
    assert_learnt(found, q)
    assert len({tuple(rows) for rows in batches}) > len(batches) // 2


def test_pqn_in_a_table(watched):
    settings = {"lam": 0.5, "rollout": 8, "epochs": 1}
    options = {"features": td.Table(), "optimizer": td.SGD(), "envs": 2, "max_episode_steps": 6}
    found, steps, batches = watched(MDP, td.PQN(0.5, batch=4, **settings), **options)
    q = Linear(torch.eye(5), 3)
    deep_agents.pqn(q, torch.optim.SGD(q.parameters(), 0.5), steps, batches, gamma=0.9, **settings)
    assert_learnt(found, q)
