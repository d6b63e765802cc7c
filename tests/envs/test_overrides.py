"""A subclass keeps an inherited model only while that describes its task."""

import dataclasses

import pytest
import torch

import torchtd as td
from torchtd.config.sweep import changed
from torchtd.envs import AccessControl, CliffWalking, FiniteMDP, MaximizationBias, RandomWalk


class Doubled:
    def step(self, state, action, noise):
        state, reward, ended = super().step(state, action, noise)
        return state, 2 * reward, ended


class Blind(td.Environment):
    def observation(self, state):
        return state * 0


class Verbose:
    start, reward, uniform = "names", "that steps", "mention"

    def describe(self):
        return repr(self)


def bonus_of(env):
    return env.bonus


class Coin(td.Environment):
    n_observations, prize, fee, bonus = 1, 1.0, 0.0, 0.0

    def reset(self, noise):
        return noise.full(0)

    def step(self, state, action, noise):
        return state, self.prize - self.charge() + bonus_of(self), state == 0

    def charge(self):
        return self.fee


class CoinModel:
    def model(self):
        return FiniteMDP(state=[0], next_state=0, reward=self.prize, terminated=True)


class Modelled(CoinModel, Coin):
    pass


class Cooperative(Modelled):
    def step(self, state, action, noise):
        return super().step(state, action, noise)

    def model(self):
        return super().model()


class DoubledCoin(Coin):
    def step(self, state, action, noise):
        return state, 2.0, state == 0


def kind(*bases, **members):
    return type("Task", bases, members)


def flatten_quantiles(self):
    MaximizationBias.__post_init__(self)
    object.__setattr__(self, "_quantiles", torch.ones(2**16))


def forbid_left(self):
    CliffWalking.__post_init__(self)
    vars(self).update(available=(torch.arange(4) != 3).expand(self.n_observations, 4))


STALE = {
    "mixin before": kind(Doubled, CliffWalking),
    "mixin after": kind(CliffWalking, Blind),
    "grandchild": kind(kind(Doubled, CliffWalking), Verbose),
    "mixin before a mixed-in model": kind(Doubled, CoinModel, Coin),
    "reached by super": kind(Cooperative, DoubledCoin),
    "helper": kind(AccessControl, _next_customer=lambda self, free, noise: noise.full(0)),
    "helper's attribute": kind(Modelled, fee=0.5),
    "property": kind(Modelled, fee=property(lambda self: 0.5)),
    "attribute read by a function": kind(Modelled, bonus=0.5),
    "derived attribute": kind(MaximizationBias, __post_init__=flatten_quantiles),
    "available": kind(CliffWalking, available=torch.ones(37, 4, dtype=torch.bool)),
    "derived available": kind(CliffWalking, __post_init__=forbid_left),
}


@pytest.mark.parametrize("name", STALE)
def test_a_changed_task_has_no_model(name):
    assert STALE[name]().model() is None


@dataclasses.dataclass(frozen=True)
class Icy(Verbose, CliffWalking):
    slip: float = 0.3
    note: str = ""

    def __post_init__(self):
        super().__post_init__()
        assert self.n_observations == len(self.cells), "slip"


class DoubledWithModel(Doubled, RandomWalk):
    def model(self):
        model = super().model()
        return changed(model, {"reward": 2 * model.reward})


def doubled_reward(self, kind, dtype):
    return 2 * CliffWalking._reward(self, kind, dtype)


SOUND = {
    "unrelated members": Icy,
    "mixed-in model": Modelled,
    "attribute that the model reads": kind(Modelled, prize=3.0),
    "helper that the model calls": kind(CliffWalking, _reward=doubled_reward),
    "shadowed mixin": kind(CliffWalking, Doubled),
    "discount and limit": kind(RandomWalk, gamma=0.5, max_episode_steps=9),
    "own model": kind(DoubledWithModel, Verbose),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_model_that_follows_the_task_is_kept(name):
    env = SOUND[name]()
    assert env.model() is not None
    td.testing.check_env(env, steps=8, fused=False)
