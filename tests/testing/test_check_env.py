import dataclasses
import itertools

import numpy as np
import pytest
import torch

import torchtd as td
from tests.support.every_env import every_env
from torchtd.testing import BrokenContract, check_env


@every_env
def test_built_in_environments_keep_the_contract(make):
    assert check_env(make(), steps=40) is None


@dataclasses.dataclass(frozen=True)
class Ring(td.Environment):
    """Action 1 moves on unless it slips, and action 0 ends the episode."""

    slip: float = 0.2
    n_observations: int = 5
    n_actions = 2

    def reset(self, noise):
        return noise.integer(self.n_observations, "start")

    def step(self, state, action, noise):
        return (state + (noise.uniform("slip") >= self.slip)) % self.n_observations, -1.0, action == 0

    def model(self):
        state, action, moved = np.indices((self.n_observations, 2, 2)).reshape(3, -1)
        return td.envs.FiniteMDP(
            state=state,
            action=action,
            next_state=(state + moved) % self.n_observations,
            reward=-1,
            terminated=action == 0,
            probability=np.where(moved, 1 - self.slip, self.slip),
            start=np.full(self.n_observations, 1 / self.n_observations),
        )


def ring(**members):
    return type("Broken", (Ring,), {"model": Ring.model, **members})


def altered(change):
    """A ring whose step gives `change(env, noise, next_state, reward, terminated)`."""
    return ring(step=lambda env, state, action, noise: change(env, noise, *Ring.step(env, state, action, noise)))


def car(**members):
    return type("Broken", (td.envs.MountainCar,), members)


def slippery(env):
    return Ring(0.4, env.n_observations).model()


CALLS = itertools.count()
FAULTS = [
    (td.Environment, "needs a reset"),
    (ring(reset=lambda env, noise: 0), "reset must return a state tensor"),
    (ring(reset=lambda env, noise: torch.randint(5, (len(noise),))), "reset is not pure"),
    (ring(reset=lambda env, noise: torch.arange(len(noise)) % 5), "reset gives one .* its place"),
    (ring(reset=lambda env, noise: noise.full(0)), "starts at observation 0 in 512 of 512 .* 0.2"),
    (altered(lambda env, noise, s, r, end: (s, r)), r"must return \(next_state, reward, terminated\)"),
    (altered(lambda env, noise, s, r, end: (s, end, r)), "third item is a real number"),
    (altered(lambda env, noise, s, r, end: (s * 0.5, r, end)), "returned a state of torch.float"),
    (altered(lambda env, noise, s, r, end: (s + 1, r, end)), r"observation 5 is outside 0\.\.4"),
    (altered(lambda env, noise, s, r, end: (s, r / s, end)), "a reward is not finite"),
    (altered(lambda env, noise, s, r, end: (s, torch.rand(len(s)), end)), "step is not pure"),
    (altered(lambda env, noise, s, r, end: (s, next(CALLS), end)), "step is not pure"),
    (altered(lambda env, noise, s, r, end: (s, s.double().mean(), end)), "step gives one .* depends on the others"),
    (altered(lambda env, noise, s, r, end: (s, env.slip.mul_(0.5), end)), "changes the setting slip in place"),
    (altered(lambda env, noise, s, r, end: (s, r if env.slip > 0 else 0, end)), "a Python condition tests a tensor"),
    (altered(lambda env, noise, s, r, end: (s, r, end | (s == 3))), "by action 1 to the end, .* impossible"),
    (altered(lambda env, noise, s, r, end: (s, r - 0.01 * (s == 3), end)), "mean reward is -1.0.* says -1"),
    (altered(lambda env, noise, s, r, end: (s, noise.normal("r"), end)), "mean reward is .* says -1"),
    (altered(lambda env, noise, s, r, end: (torch.tensor(s.tolist()), r, end)), "tolist.*fused=False"),
    (ring(observation=lambda env, state: state.double()), "must be one whole number, but it is torch.float64"),
    (ring(observation=lambda env, state: (state, state)), "must give one tensor"),
    (ring(model=slippery), r"from observation 0 by action 1 to 0 in \d+ of \d+ tries, .* chance of 0.4"),
    (lambda: ring(model=slippery)(n_observations=5000), "takes the likely outcomes more often"),
    (ring(model=lambda env: Ring(n_observations=6).model()), r"n_observations is 5, but model\(\) has 6"),
    (ring(model=lambda env: {}), "must return a FiniteMDP"),
    (ring(available=torch.ones(5, 3, dtype=torch.bool)), r"available must be a bool tensor .* \[5, 2\]"),
    (ring(available=torch.zeros(5, 2, dtype=torch.bool)), "leaves observation 0 with no action"),
    (ring(available=torch.ones(5, 2, dtype=torch.bool)), "same available actions"),
    (car(bounds=((0, 0), (1, 0))), "each low below its high"),
    (car(bounds=((-2,), (2,))), "bounds are for 1 numbers"),
    (car(bounds=((-2, -0.001), (2, 0.001))), "number 1 of an observation .* outside its bounds"),
    (car(observation=lambda env, state: torch.stack(state, 1).float()), "in a run of torch.float64"),
    (car(reset=lambda env, noise: (noise.full(0.0) / 0, noise.full(0.0))), "the state from reset is not finite"),
    (lambda: Ring(td.Sweep([0, 0.1])), "one value of slip"),
]


@pytest.mark.parametrize(("make", "fault"), FAULTS, ids=[fault for _, fault in FAULTS])
def test_a_fault_is_named(make, fault):
    with pytest.raises(BrokenContract, match=fault):
        check_env(make(), steps=20)


@pytest.mark.parametrize(
    "make",
    [
        Ring,
        lambda: Ring(n_observations=5000),
        altered(lambda env, noise, s, r, end: (s, r + 5 * noise.normal("r"), end)),
        altered(lambda env, noise, s, r, end: (torch.where(end, 99, s), r, end)),
        altered(lambda env, noise, s, r, end: (torch.tensor(s.tolist()), r, end)),
    ],
)
def test_what_the_contract_allows(make):
    assert [check_env(make(), steps=12, seed=seed, fused=False) for seed in range(2)] == [None, None]
