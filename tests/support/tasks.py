"""Small tasks and logs for the tests."""

import dataclasses

import numpy as np
import pandas as pd
import torch
from numpy.testing import assert_array_equal

import torchtd as td
from tests.support.oracles import Step


def random_mdp(seed, states=12, actions=3, ending=0.1, **options):
    rng, rows = np.random.default_rng(seed), []
    for state in range(states):
        for action in range(max(actions, 1)):
            chances = [*(1 - ending) * rng.dirichlet(np.ones(rng.integers(1, 4))), ending]
            last = len(chances) - 1
            rows += [(state, action, rng.integers(states), rng.normal(), p, k == last) for k, p in enumerate(chances)]
    state, action, after, reward, probability, terminated = zip(*rows, strict=True)
    return td.envs.FiniteMDP(
        state=state,
        action=action if actions else None,
        next_state=after,
        reward=reward,
        probability=probability,
        terminated=terminated,
        start=rng.dirichlet(np.ones(states)),
        **options,
    )


def mdp_of(*rows, **options):
    """Rows of (state, action, next state or None for the end, reward[, probability])."""
    state, action, after, reward, probability = zip(*((*row, 1.0)[:5] for row in rows), strict=True)
    return td.envs.FiniteMDP(
        state=state,
        action=None if action[0] is None else action,
        next_state=[target or 0 for target in after],
        terminated=[target is None for target in after],
        reward=reward,
        probability=probability,
        **options,
    )


def random_log(seed, states, actions, lengths):
    """Episodes of these lengths, of which every third is cut short."""
    rng, steps = np.random.default_rng(seed), []
    for number, length in enumerate(lengths):
        path, taken = rng.integers(states, size=length + 1).tolist(), rng.integers(actions, size=length + 1).tolist()
        for t in range(length):
            last, cut = t == length - 1, number % 3 == 1
            steps.append(
                Step(path[t], taken[t], rng.normal(), path[t + 1], taken[t + 1], last and not cut, last and cut)
            )
    return steps


def episodes_of(steps, states, actions):
    frame = pd.DataFrame(steps)
    frame["episode"] = (frame.terminated | frame.truncated).shift(fill_value=False).cumsum()
    frame["state"] = pd.Categorical(frame.state, range(states))
    frame["action"] = pd.Categorical(frame.action, range(actions))
    return td.Episodes.from_frame(frame)


def logged_actions(steps):
    allowed = {}
    for step in steps:
        allowed.setdefault(step.state, set()).add(step.action)
    return allowed


def spied(env, rule, **options):
    """Train one float64 learner on the tensor engine. Also return what its rule saw: steps[time][environment]."""
    seen = []

    @dataclasses.dataclass(frozen=True)
    class Spy(type(rule)):
        def update(self, t, values, **memory):
            following = t.action if t.next_action is None else t.next_action
            columns = t.obs, t.action, t.reward, t.next_obs, following, t.terminated, t.truncated
            seen.append([Step(*row) for row in zip(*(column.tolist() for column in columns), strict=True)])
            super().update(t, values, **memory)

    given = {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule) if field.init}
    result = td.train(env, Spy(**given), engine="tensor", dtype=torch.float64, **options)
    return result, seen


def same_bits(a, b):
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(a.nan_to_num(), b.nan_to_num())


def assert_same(result, alone):
    assert torch.equal(result.weights, alone.weights)
    assert result.summary.reset_coords(drop=True).equals(alone.summary.reset_coords(drop=True))
    for name, curve in alone.curve_arrays.items():
        assert_array_equal(result.curve_arrays[name], curve)
