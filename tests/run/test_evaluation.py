"""Curves and greedy returns measure what the rule learnt, and act as it did."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchtd as td
from tests.support.tasks import mdp_of, random_mdp
from torchtd.run import plan as planning

MDP, CLIFF = random_mdp(0, states=4, actions=2), td.envs.CliffWalking()
QUICK = {"steps": 20, "bins": 2, "engine": "tensor"}


@dataclasses.dataclass(frozen=True)
class Unsaid(td.Rule):
    """Learns the values of the policy that takes action 1 with chance `bias`."""

    bias: float = 0.8
    target: torch.Tensor = dataclasses.field(default_factory=lambda: torch.ones(3))  # no policy, despite its name
    needs_prob = True

    def update(self, t, values):
        ratio = torch.where(t.action == 1, self.bias, 1 - self.bias) / t.prob
        values.add(
            t.obs, by=self.alpha * ratio * (t.reward + t.discount * values.read(t.next_obs) - values.read(t.obs))
        )


@dataclasses.dataclass(frozen=True)
class Said(Unsaid):
    def target_policy(self, behaviour):
        return td.Fixed([[1 - self.bias, self.bias]] * 4)


def test_a_rule_that_does_not_name_its_target_gets_no_error_curve():
    result = td.train(MDP, Unsaid(), policy=td.Uniform(), **QUICK)
    assert list(result.curves) == ["return", "length"]
    with pytest.raises(td.SettingError, match="target_policy"):
        td.value_error(result)
    for name in "rms", "ve", "pbe":
        with pytest.raises(td.SettingError, match=f"record='{name}' .* Unsaid may be off-policy.*target_policy"):
            td.train(MDP, Unsaid(), policy=td.Uniform(), record=name, **QUICK)


def test_a_task_without_actions_has_no_other_policy_to_learn_about():
    class Own(td.TraceRule):
        def bootstrap(self, t, values):
            return values.read(t.next_obs)

    assert "rms" in td.train(td.envs.RandomWalk(), Own(), **QUICK).curves


def test_each_learner_is_scored_against_its_own_target():
    result = td.train(MDP, Said(bias=td.Sweep([0.2, 0.9])), policy=td.Uniform(), record=["rms", "ve"], **QUICK)
    shares = td.stationary(MDP, td.Uniform())
    for place, bias in enumerate([0.2, 0.9]):
        squares = (result.values[place, 0] - td.evaluate(MDP, [[1 - bias, bias]] * 4).v).square()
        assert_allclose(result.curves["rms"][place, 0, -1], squares.mean().sqrt(), rtol=1e-5)
        assert_allclose(result.curves["ve"][place, 0, -1], (shares @ squares).sqrt(), rtol=1e-5)


@dataclasses.dataclass
class Shifted:
    values: td.Weights
    shift: torch.Tensor

    def read_all(self, obs):
        return self.values.read_all((obs + self.shift.long()) % CLIFF.n_observations)


@dataclasses.dataclass(frozen=True)
class Elsewhere(td.Rule):
    """Q-learning that keeps each state's values in another row of a second table."""

    shift: float = 5.0
    control = True

    def memory(self, new):
        return {"table": new.weights(), "unused": new.variable()}

    def acting(self, values, table, unused):
        return Shifted(table, self.shift)

    def update(self, t, values, table, unused):
        shifted, here = Shifted(table, self.shift), (t.obs + self.shift.long()) % CLIFF.n_observations
        error = t.reward + t.discount * shifted.read_all(t.next_obs).amax(1) - table.read(here, t.action)
        table.add(here, t.action, by=self.alpha * error)


def test_a_result_acts_through_the_rules_own_acting(tmp_path):
    options, rule = {"policy": td.EpsilonGreedy(0), "episodes": 300}, Elsewhere(0.5, shift=td.Sweep([5, 9]))
    result, plain = td.train(CLIFF, rule, **options, out=tmp_path), td.train(CLIFF, td.QLearning(0.5), **options)
    dropped, loaded = td.train(CLIFF, rule, **options, keep_values=False), td.load(tmp_path)
    for returns in result.greedy_return(), result.greedy_return(3), dropped.greedy_return(), loaded.greedy_return():
        assert returns.values.tolist() == [[-13], [-13]]
    every = np.arange(CLIFF.n_observations)
    for again in result, td.resume(tmp_path, rule=rule):
        assert torch.equal(again.values[1], plain.values)
        assert torch.equal(again.predict([3, 1])[0], plain.predict([3, 1]))
        assert torch.equal(again.policy(shift=9).probabilities, plain.policy().probabilities)
        assert (td.gym.policy(again, shift=5)(every) == td.gym.policy(plain)(every)).all()
    for call in lambda: loaded.predict(0), lambda: loaded.policy(shift=5), lambda: loaded.greedy_return(3):
        with pytest.raises(td.SettingError, match=r"Elsewhere.* acting\(\) of its own"):
            call()


def test_acting_on_what_a_result_does_not_keep_is_refused():
    class Forgetful(Elsewhere):
        def acting(self, values, table, unused):
            return Shifted(table, unused.get())

    for rule in Forgetful(), Elsewhere(shift=td.LinearDecay(5, 0, steps=9)):
        result = td.train(CLIFF, rule, **QUICK)
        assert "greedy_return" not in result.to_frame("summary")
        for call in result.greedy_return, result.policy, lambda result=result: result.predict(0):
            with pytest.raises(td.SettingError, match="acts on more than the weights"):
                call()


def test_double_q_with_a_network_acts_on_the_mean_of_both():
    network = td.Network(
        lambda n, m: torch.nn.Sequential(torch.nn.Linear(n, 3), torch.nn.Tanh(), torch.nn.Linear(3, m))
    )
    result = td.train(MDP, td.DoubleQ(0.5), features=network, **QUICK)
    modules = [result.settings.features.module(result.extra[name][0]) for name in ("first", "second")]
    mean = sum(module(torch.eye(4)).detach() for module in modules) / 2
    assert_allclose(result.values[0], mean, atol=1e-6)
    assert_allclose(result.greedy_return(), td.evaluate(MDP, mean.argmax(1), gamma=1).start_value, rtol=1e-6)


@dataclasses.dataclass(frozen=True)
class Corridor(td.Environment):
    """It has no model. Action 1 goes forward, and action 0 stays."""

    gamma: float = 1.0
    n_observations, n_actions = 1200, 2

    def reset(self, noise):
        return noise.full(0)

    def step(self, state, action, noise):
        return state + action, -1.0, state + action == 1200


@pytest.mark.parametrize(("first", "expected", "finished"), [([0, 1], -1200, 1), ([1, 0], -1000, 0)])
def test_a_played_episode_is_cut_only_if_it_does_not_finish(first, expected, finished):
    init, gammas = torch.tensor([first] * 1200), td.Sweep([1, 0.999])
    result = td.train(Corridor(gammas), td.QLearning(0), init=init, steps=1)
    returns, discounted = result.greedy_return(2), result.greedy_return(2, discounted=True)
    assert returns.values.tolist() == [[expected]] * 2
    assert returns["finished"].values.tolist() == [[finished]] * 2
    assert_allclose(discounted[:, 0], [expected, -1000 * (1 - finished * 0.999**1200)], rtol=1e-4)


def test_played_episodes_that_finish_slowly_are_followed_to_their_end():
    slow = mdp_of((0, 0, 0, -1, 0.999), (0, 0, None, -1, 0.001))
    returns = td.train(slow, td.QLearning(), steps=1).greedy_return(episodes=2000)
    assert returns["finished"].item() == 1
    assert returns.item() == pytest.approx(-1000, abs=4 * 1000 / 2000**0.5)


@pytest.mark.parametrize(
    ("rule", "update"), [(td.MonteCarlo(), "step"), (td.LambdaReturn(), "step"), (td.TD(0.01), "episode")]
)
def test_dropping_many_steps_gives_one_warning(rule, update, monkeypatch):
    """Every episode has 7 steps, so 10 steps leave 3 unfinished."""
    chain = mdp_of(*((state, None, state + 1 if state < 6 else None, 1) for state in range(7)), start=0)
    monkeypatch.setattr(planning.Plan, "_slice_size", lambda *_: 1)
    options = {"update": update, "envs": 40, "seeds": 2, "record": [], "engine": "tensor"}
    with pytest.warns(td.TorchTDWarning, match="nothing from up to 30% of their steps") as caught:
        td.train(chain, rule, steps=10, **options)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        td.train(chain, rule, steps=7, **options)
        td.train(chain, td.TD(), steps=10, **options | {"update": "step"})


def test_a_users_env_keeps_its_discount_and_its_available_actions(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Own(td.envs.FiniteMDP):
        pass

    moves = {"state": [0, 1], "action": 1, "next_state": 1, "reward": [-1, -4], "terminated": [False, True]}
    env = Own(**moves, start=0, gamma=0.5, available=[[False, True]] * 2)
    td.train(env, td.QLearning(), **QUICK, out=tmp_path)
    for result in td.load(tmp_path), td.train(env, td.QLearning(), **QUICK, keep_values=False):
        assert result.discounted
        assert (result.greedy_return().item(), result.greedy_return(discounted=True).item()) == (-5, -3)
    assert td.load(tmp_path).policy().probabilities.tolist() == [[0, 1], [0, 1]]
