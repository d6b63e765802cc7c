"""A user's own environment and rule."""

import dataclasses
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchtd as td
from scripts.own_env_and_rule import SlipperyGrid, SurpriseSarsa
from tests.support.tasks import random_mdp, spied
from torchtd.errors import CannotFuse, OutOfRange


def test_the_example_rule_matches_its_equations():
    result, seen = spied(SlipperyGrid(), SurpriseSarsa(0.2, 0.95, trust=0.5), steps=400)
    q, z, surprise = np.zeros((49, 4)), np.zeros((49, 4)), np.ones(49)
    for (step,) in seen:
        following = 0 if step.terminated else q[step.next_state, step.next_action]
        error = step.reward + 0.95 * following - q[step.state, step.action]
        z[step.state, step.action] = 1
        q += 0.2 * error * z
        z *= 0 if step.terminated else 0.95 * surprise[step.next_state] / (surprise[step.next_state] + 0.5)
        surprise[step.state] += 0.1 * (abs(error) - surprise[step.state])
    assert_allclose(result.values[0], q, atol=1e-12)
    assert_allclose(result.extra["surprise"][0], surprise, atol=1e-12)


@pytest.mark.parametrize("envs", [1, 7])
def test_the_examples_run_fused_with_their_fields_swept(envs):
    env, rule = SlipperyGrid(slip=td.Sweep([0.0, 0.2])), SurpriseSarsa(trust=td.Sweep([0.1, 10.0]))
    fused, tensor = (td.train(env, rule, seeds=5, envs=envs, steps=200, engine=name) for name in ("auto", "tensor"))
    assert (fused.engine, fused.dims) == ("fused", ("slip", "trust", "seed"))
    assert torch.equal(fused.values, tensor.values)
    assert torch.equal(fused.extra["surprise"], tensor.extra["surprise"])


def test_the_example_learns_the_shortest_path():
    result = td.train(SlipperyGrid(slip=0), SurpriseSarsa(0.2), policy=td.EpsilonGreedy(0), seeds=8, episodes=3000)
    assert (result.curves["length"][:, -1] == 12).all()


class Cart(NamedTuple):
    position: torch.Tensor
    pushes: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Drift(td.Environment):
    patience: int = 5
    n_observations = 8

    def reset(self, noise):
        return Cart(noise.uniform() - 0.5, noise.full(0))

    def step(self, state, action, noise):
        position = state.position + 0.1 * noise.normal() + 0.05 * torch.cos(3 * state.position)
        return Cart(position, state.pushes + 1), position, state.pushes + 1 >= self.patience

    def observation(self, state):
        return ((state.position + 1) * 4).long().clamp(0, 7)


def test_a_state_may_be_a_tuple_and_a_whole_number_field_may_be_swept():
    fused, tensor = (
        td.train(Drift(td.Sweep([2, 9])), td.TD(), episodes=20, engine=name) for name in ("fused", "tensor")
    )
    assert fused.summary["steps"].values.tolist() == [[40], [180]]
    assert_allclose(fused.values, tensor.values, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class Delayed(td.Rule):
    """Adds the reward of 40 steps ago, from a ring buffer too large for registers."""

    def memory(self, new):
        return {"ring": new.variable(0.0, 40), "count": new.variable(0)}

    def update(self, t, values, ring, count):
        place = (count.get() % 40)[:, None]
        values.add(t.obs, by=ring.get().gather(1, place)[:, 0])
        ring.set(ring.get().scatter(1, place, t.reward[:, None]))
        count.set(count.get() + 1)


def test_a_rule_may_keep_variables(engine):
    result = td.train(Drift(), Delayed(), seeds=3, episodes=20, bins=20, engine=engine)
    assert_allclose(result.values.sum(1), result.curves["return"][:, :12].sum("episode"), rtol=1e-5)


def walk_with(after):
    @dataclasses.dataclass(frozen=True)
    class Walk(td.Environment):
        n_observations = 5

        def reset(self, noise):
            return noise.full(0)

        def step(self, state, action, noise):
            return after(state, noise), 1.0, False

    return Walk()


COUNTER = torch.zeros(1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (lambda s, noise: torch.randint(5, s.shape), "randint.*global generator"),
        (lambda s, noise: torch.stack([s, s + 1], 1).sort(1).values[:, 1] % 5, "no lowering for aten.sort"),
        (lambda s, noise: s if (s > 2).all() else s + 1, "aten.all.*depends on another"),
        (lambda s, noise: s if s[0] > 2 else s * 0, "Python condition"),
        (lambda s, noise: s + torch.tensor([x == 9 for x in s]), "list of tensors"),
        (lambda s, noise: s + (random.random() < 0), "calls random.random"),
        (lambda s, noise: s + (np.random.rand() < 0), "changes Python state, in `numpy.random"),
        (lambda s, noise: (s + s.float().mean(0).long()) % 5, "aten.mean.*depends on another"),
        (lambda s, noise: (s + torch.arange(len(s))) % 5, "place in the batch"),
        (lambda s, noise: torch.tensor([(x + 1) % 5 for x in s.tolist()]), "tolist"),
        (lambda s, noise: torch.full_like(s, (s[0].item() + 1) % 5), "item"),
        (lambda s, noise: (s + COUNTER.add_(1)) % 5, "not part of the learner's state"),
        (lambda s, noise: (s + len(s)) % 5, "disagrees with the tensor code"),
    ],
)
def test_auto_falls_back_and_says_why(after, cause):
    with pytest.warns(td.TorchTDWarning, match=cause):
        result = td.train(walk_with(after), td.TD(gamma=0.5), seeds=2, steps=10)
    assert (result.engine, result.summary["steps"].sum()) == ("tensor", 20)
    with pytest.raises(CannotFuse, match=cause):
        td.train(walk_with(after), td.TD(gamma=0.5), seeds=2, steps=10, engine="fused")


@pytest.mark.parametrize("seeds", [1, 40])
@pytest.mark.parametrize("jump", [1, -1, 2**32])
def test_an_observation_out_of_range_is_an_error(jump, seeds, engine):
    env = walk_with(lambda s, noise: s + jump * (noise.uniform() < 0.02))
    with pytest.raises(OutOfRange, match=r"observation of the env is outside 0\.\.4"):
        td.train(env, td.TD(), seeds=seeds, steps=5000, engine=engine)


@pytest.mark.parametrize(
    ("after", "cause"),
    [(lambda s, noise: s + 0.5, "state of torch.float32"), (lambda s, noise: 3, "one row per environment")],
)
def test_a_wrong_state_is_named(after, cause, engine):
    with pytest.raises(td.SettingError, match=cause):
        td.train(walk_with(after), td.TD(), steps=5, engine=engine)


class Counting(td.Environment):
    n_observations, calls = 1, 0

    def reset(self, noise):
        return noise.full(0)

    def step(self, state, action, noise):
        self.calls += 1
        return state, float(self.calls > 100), True


@dataclasses.dataclass(frozen=True)
class OwnGenerator(Counting):
    rng: np.random.Generator = dataclasses.field(default_factory=np.random.default_rng)

    def step(self, state, action, noise):
        return state, float(self.rng.random() < 1e-9), True


@pytest.mark.parametrize("env", [Counting(), OwnGenerator()], ids=["counter", "generator"])
def test_python_state_is_not_frozen_into_a_kernel(env):
    with pytest.warns(td.TorchTDWarning, match="changes Python state") as caught:
        assert td.train(env, td.TD(), steps=3).engine == "tensor"
    assert caught[0].filename == __file__


def test_arguments_may_be_changed_in_place(engine):
    @dataclasses.dataclass(frozen=True)
    class Careless(SlipperyGrid):
        def step(self, position, action, noise):
            outcome = super().step(position, action, noise)
            action.zero_(), position.zero_()
            return outcome

        def observation(self, position):
            position[:, 0] *= self.size
            return position.sum(1)

    @dataclasses.dataclass(frozen=True)
    class Scribbling(td.Sarsa):
        def update(self, t, values, trace):
            super().update(t, values, trace)
            for tensor in t.reward, t.terminated, t.obs, t.action, t.next_action, t.next_obs:
                tensor.zero_()

    clean = td.train(SlipperyGrid(3), td.Sarsa(), seeds=4, steps=100)
    result = td.train(Careless(3), Scribbling(), seeds=4, steps=100, engine=engine)
    assert torch.equal(result.values, clean.values)
    assert result.curves.equals(clean.curves)


def test_a_setting_changed_in_place_is_an_error(engine):
    @dataclasses.dataclass(frozen=True)
    class Doubling(td.Rule):
        def update(self, t, values):
            step = self.alpha
            step *= 2

    with pytest.raises(td.SettingError, match="alpha was changed in place"):
        td.train(td.envs.RandomWalk(), Doubling(), steps=5, engine=engine)


def test_a_changed_task_does_not_inherit_the_model():
    class Richer(td.envs.RandomWalk):
        def step(self, state, action, noise):
            after, reward, ended = super().step(state, action, noise)
            return after, 10 * reward, ended

    assert "rms" not in td.train(Richer(), td.TD(), steps=5).curves
    with pytest.raises(td.SettingError, match="no model"):
        td.evaluate(Richer())


@pytest.mark.parametrize("states", [5, 40])
def test_an_entry_out_of_range_is_an_error(states, engine):
    @dataclasses.dataclass(frozen=True)
    class Stray(td.Rule):
        def memory(self, new):
            return {"entries": new.entries(1)}

        def update(self, t, values, entries):
            entries.visit(t.obs + states, lambda count: [count + 1])

    with pytest.raises(OutOfRange, match="an entry"):
        td.train(td.envs.RandomWalk(states), Stray(), steps=5, engine=engine)


def test_inference_mode_keeps_the_fused_engine():
    with torch.inference_mode():
        assert td.train(td.envs.RandomWalk(), td.TD(), steps=5).engine == "fused"


@dataclasses.dataclass(frozen=True)
class Bands(td.Features):
    width: float = 2.0

    def count(self, n_observations):
        return n_observations

    def active(self, obs):
        return (obs[:, None] / self.width[:, None]).long()


@pytest.mark.parametrize("rule", [td.TD(), td.QLearning()], ids=["prediction", "control"])
def test_a_feature_maps_setting_can_be_swept(rule):
    env = random_mdp(0, actions=3 * rule.control)
    swept = td.train(env, rule, features=Bands(td.Sweep([1, 4])), seeds=2, steps=200)
    table, wide = (td.train(env, rule, features=features, seeds=2, steps=200) for features in (td.Table(), Bands(4)))
    assert torch.equal(swept.values[1], wide.weights[:, torch.arange(12) // 4])
    for place, alone in enumerate((table, wide)):
        assert torch.equal(swept.values[place], alone.values)
        score = (lambda result: result.greedy_return()) if rule.control else (lambda result: result.curves["rms"])
        assert_allclose(score(swept)[place], score(alone), rtol=1e-6)


def test_a_step_that_swaps_its_reward_and_its_flag_is_refused():
    class Swapped(td.envs.RandomWalk):
        def step(self, state, action, noise):
            return state, state == 0, -1.0

    with pytest.raises(td.SettingError, match="reward, terminated"):
        td.train(Swapped(), td.TD(), steps=1, engine="tensor")


def test_a_default_that_would_be_ignored_is_refused():
    class Plain(td.envs.CliffWalking):
        slip: float = 0.2

    @dataclasses.dataclass(frozen=True)
    class Unannotated(td.Sarsa):
        lam = 0.9

    for kind in Plain, Unannotated:
        with pytest.raises(td.SettingError, match="would be ignored"):
            kind()
