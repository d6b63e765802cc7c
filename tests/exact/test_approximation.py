"""Ground truth for features, against dense formulas, published values and the rules themselves."""

import dataclasses

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchtd as td

WALK = td.envs.RandomWalk(19, rewards=(-1, 1), jump=3)
BAIRD = td.envs.Baird()
ON_BAIRD = BAIRD, td.Matrix(BAIRD.features), BAIRD.behaviour
STATES, ACTIONS = 12, 3


@dataclasses.dataclass
class Dense:
    """A random task and two policies, as dense arrays."""

    seed: int
    ending: float
    gamma: float = 0.9

    def __post_init__(self):
        random = np.random.default_rng(self.seed)
        moves = random.dirichlet(np.full(STATES, 0.5), (STATES, ACTIONS))
        ends = self.ending * random.random((STATES, ACTIONS, 1))
        chances, rewards = np.concatenate([moves * (1 - ends), ends], 2), random.normal(size=(STATES, ACTIONS))
        self.start = random.dirichlet(np.ones(STATES))
        self.policy, self.target = random.dirichlet(np.full(ACTIONS, 5), (2, STATES))
        state, action, after = np.indices(chances.shape).reshape(3, -1)
        self.env = td.envs.FiniteMDP(
            state=state,
            action=action,
            next_state=after,
            terminated=after == STATES,
            probability=chances.ravel(),
            reward=rewards[state, action],
            start=self.start,
            gamma=self.gamma,
        )
        self.acting, self.P = (np.einsum("sa,sat->st", p, chances[..., :-1]) for p in (self.policy, self.target))
        self.r = (self.target * rewards).sum(1)
        restarting = self.acting + np.outer(1 - self.acting.sum(1), self.start)
        self.mu = np.linalg.matrix_power(restarting, 1024)[0]
        self.v = np.linalg.solve(np.eye(STATES) - self.gamma * self.P, self.r)

    def fixed_point(self, X, lam):
        weighted = X.T * self.mu @ np.linalg.inv(np.eye(STATES) - self.gamma * lam * self.P)
        return np.linalg.pinv(weighted @ (X - self.gamma * self.P @ X), 1e-10) @ weighted @ self.r

    def errors(self, X, w):
        projection = X @ np.linalg.pinv(X.T * self.mu @ X, 1e-10) @ X.T * self.mu
        bellman = self.r + self.gamma * self.P @ X @ w - X @ w
        return np.sqrt([self.mu @ (X @ w - self.v) ** 2, self.mu @ (projection @ bellman) ** 2])


def matrices():
    random, states = np.random.default_rng(0), np.arange(STATES)
    real = random.normal(size=(STATES, 4))
    return {
        "table": np.eye(STATES),
        "groups": np.eye(5)[states // 3],  # one is never used
        "tiles": np.hstack([np.eye(3)[states // 4], np.eye(4)[(states + 2) // 4]]),
        "real": real,
        "dependent": np.hstack([real, 30 * real @ random.normal(size=(4, 2)), np.zeros((STATES, 1))]),
        "wide": random.normal(size=(STATES, 20)),
        "mostly zero": np.eye(30)[states // 2] * (1 + states[:, None]),
    }


def chain(*rows, **fields):
    state, after, chance = np.array(rows).T
    return td.envs.FiniteMDP(
        state=state, next_state=after.clip(0), terminated=after < 0, probability=chance, reward=1, **fields
    )


@pytest.mark.parametrize("ending", [0, 0.3])
@pytest.mark.parametrize("kind", matrices())
def test_dense_formulas(kind, ending):
    for seed in range(2):
        task, X = Dense(seed, ending), matrices()[kind]
        given = task.env, td.Matrix(X), task.policy
        assert_allclose(td.stationary(task.env, task.policy), task.mu, atol=1e-12)
        for lam in 0, 0.7, 1:
            found = td.fixed_point(*given, lam=lam, target=task.target)
            assert_allclose(found.weights, task.fixed_point(X, lam), atol=1e-8)
            assert_allclose(found.v, X @ task.fixed_point(X, lam), atol=1e-8)
        weights = np.random.default_rng(seed).normal(size=(2, 1, X.shape[1]))
        errors = [error(weights, *given, target=task.target) for error in (td.value_error, td.projected_error)]
        assert_allclose(torch.stack(errors, -1)[:, 0], [task.errors(X, w) for w in weights[:, 0]], rtol=1e-8)


class TestStationary:
    def test_the_books_walk(self):
        shares = td.stationary(td.envs.RandomWalk(1000, jump=100))
        assert shares[498:501].tolist() == pytest.approx([0.0017, 0.0137, 0.0017], abs=5e-5)

    def test_a_simple_walk_is_a_triangle(self):
        n = 2001
        triangle = np.minimum(np.arange(1, n + 1), np.arange(n, 0, -1))
        assert_allclose(td.stationary(td.envs.RandomWalk(n)), triangle / triangle.sum(), rtol=1e-8)

    def test_endless_loops_share_all_by_their_chances_of_being_entered(self):
        ways = (0, -1, 0.6), (0, 1, 0.1), (0, 2, 0.3), (1, 1, 1), (2, 3, 1), (3, 2, 1), (4, 4, 1)
        assert_allclose(td.stationary(chain(*ways)), [0, 0.25, 0.375, 0.375, 0])

    def test_a_loop_with_very_rare_states(self):
        n = 60
        ways = [way for s in range(n) for way in ((s, max(s - 1, 0), 0.1), (s, min(s + 1, n - 1), 0.9))]
        assert_allclose(td.stationary(chain(*ways)), 8 / 9 * 9.0 ** np.arange(1 - n, 1), rtol=1e-8)

    def test_a_policy_that_sees_more_than_the_learner(self):
        env = td.envs.FiniteMDP(
            state=[0, 0, 1, 1], action=[0, 1, 0, 1], next_state=[1, 0, 1, 0], reward=[1, 0, 0, 1], observations=[0, 0]
        )
        assert_allclose(td.stationary(env, td.solve(env, gamma=0.5).policy), [0.5, 0.5])

    def test_a_time_limit(self):
        env = chain((0, 1, 1), (1, 1, 0.5), (1, 2, 0.5), (2, 2, 1), max_episode_steps=3)
        assert_allclose(td.stationary(env), np.array([1, 1.5, 0.5]) / 3)
        assert_allclose(td.stationary(env, max_episode_steps=2), [0.5, 0.5, 0])


class TestFixedPoint:
    @pytest.mark.parametrize("lam", [0, 0.4, 1])
    @pytest.mark.parametrize("n", [13, 401])
    def test_boyans_weights(self, n, lam):
        env = td.envs.BoyanChain(n)
        found = td.fixed_point(env, td.Matrix(env.features), lam=lam)
        assert_allclose(found.weights, np.arange(2 - 2 * n, 1, 8), atol=1e-8)

    @pytest.mark.parametrize("limit", [None, 2, 6])
    def test_lstd_finds_it(self, limit):
        task = {"features": td.Tiles(2, 3), "max_episode_steps": limit}
        rule = td.LSTD(gamma=0.9, lam=td.Sweep([0.0, 0.8]), ridge=1e-3)
        result = td.train(WALK, rule, steps=400_000, record=[], dtype=torch.float64, **task)
        exact = [td.fixed_point(WALK, gamma=0.9, lam=lam, **task).weights for lam in (0, 0.8)]
        assert_allclose(result.weights[:, 0], torch.stack(exact), atol=0.015)

    @pytest.mark.parametrize("limit", [None, 3])
    def test_off_policy_td_finds_it(self, limit):
        task = Dense(0, 0.3)
        given = {"features": td.Matrix(matrices()["tiles"]), "policy": task.policy, "max_episode_steps": limit}
        rule = td.OffPolicyTD(0.002, lam=0.7, target=task.target)
        result = td.train(task.env, rule, seeds=64, steps=200_000, record=[], **given)
        exact = td.fixed_point(task.env, lam=0.7, target=task.target, **given)
        standard_error = result.weights.std(0) / 8
        assert standard_error.max() < 0.01
        assert ((result.weights.mean(0) - exact.weights).abs() < 4 * standard_error).all()

    def test_nearly_dependent_features_keep_their_digits(self):
        walk = td.envs.RandomWalk(200, rewards=(-1, 1), jump=20)
        same_span = td.Matrix(np.polynomial.legendre.legvander(np.linspace(-1, 1, 200), 10))
        exact, found = (td.fixed_point(walk, features) for features in (same_span, td.Polynomial(10)))
        assert_allclose(found.v, exact.v, atol=1e-7)
        assert td.projected_error(found.weights, walk, td.Polynomial(10)) < 1e-7

    def test_a_large_table_stays_sparse(self):
        walk = td.envs.RandomWalk(20_001)
        found = td.fixed_point(walk, gamma=0.9, lam=0.5)
        assert_allclose(found.v, td.evaluate(walk, gamma=0.9).v, atol=1e-12)
        assert td.projected_error(found.weights, walk, gamma=0.9) < 1e-12

    def test_states_that_look_alike_share_a_weight(self):
        env = chain((0, 1, 1), (1, 2, 1), (2, -1, 1), observations=[0, 1, 0])  # worth 3, 2 and 1
        assert_allclose(td.fixed_point(env, lam=1).v, [2, 2, 2])
        assert_allclose(td.fixed_point(env).weights, [3, 4])  # w0 = 1 + w1 / 2 and w1 = 1 + w0

    def test_a_singular_update_has_none(self):
        env = td.envs.FiniteMDP(state=[0, 1], next_state=1, reward=1, gamma=0.5, max_episode_steps=1)
        with pytest.raises(td.SettingError, match="no single fixed point"):
            td.fixed_point(env, td.Matrix([[1], [2]]))


class TestCurves:
    def test_each_learner_has_its_own_settings(self):
        task, kinds = Dense(1, 0.3), {name: matrices()[name] for name in ("table", "dependent")}
        result = td.train(
            task.env,
            td.OffPolicyTD(1e-5, gamma=td.Sweep([0.5, 0.9]), target=task.target),
            policy=task.policy,
            features=td.Sweep({name: td.Matrix(X) for name, X in kinds.items()}),
            init=td.Sweep([0.1, 1.0]),
            steps=20,
            record=["ve", "pbe"],
        )
        assert list(result.curves) == ["ve", "pbe"]
        for gamma in 0.5, 0.9:
            for name, X in kinds.items():
                one = result.sel(gamma=gamma, features=name, init=1.0)
                exact = Dense(1, 0.3, gamma).errors(X, one.weights[0].numpy())
                assert_allclose([one.curves["ve"][0, -1], one.curves["pbe"][0, -1]], exact, rtol=1e-6)
        assert_allclose(td.value_error(result), result.curves["ve"][..., -1], rtol=1e-6)
        assert_allclose(td.projected_error(result), result.curves["pbe"][..., -1], rtol=1e-6)

    def test_swept_widths_and_time_limits(self):
        features, limits = td.RadialBasis(4, td.Sweep([0.5, 2.0])), td.Sweep([3, 50])
        result = td.train(WALK, td.TD(), features=features, max_episode_steps=limits, steps=300, record=["rms", "ve"])
        exact = td.evaluate(WALK).v
        shares = torch.stack([td.stationary(WALK, max_episode_steps=limit) for limit in limits.values])[:, None]
        assert_allclose(result.curves["ve"][..., -1], (shares * (result.values - exact) ** 2).sum(-1) ** 0.5, rtol=1e-5)
        assert set(result.curves) == {"rms", "ve"}

    @pytest.mark.parametrize("features", [td.Aggregate(4), td.Tiles(3, 3), td.Fourier(3)])
    def test_rms_is_unweighted_and_sparse_errors_have_the_same_bits_alone(self, features):
        run = {"features": features, "steps": 30, "record": ["rms", "ve"], "dtype": torch.float64, "engine": "tensor"}
        result, alone = (td.train(WALK, td.TD(), seeds=seeds, **run) for seeds in (20, [17]))
        exact = (result.values - td.evaluate(WALK).v).square().mean(-1).sqrt()
        assert_allclose(result.curves["rms"][:, -1], exact, rtol=1e-12)
        assert not features.sparse or result.curves.sel(seed=[17]).equals(alone.curves)

    def test_a_network(self):
        features = td.Network(lambda inputs, outputs: torch.nn.Linear(inputs, outputs), inputs="scaled")
        result = td.train(WALK, td.TD(), features=features, seeds=2, steps=5, record="ve")
        exact = ((result.values - td.evaluate(WALK).v) ** 2 @ td.stationary(WALK)).sqrt()
        assert_allclose(result.curves["ve"][:, -1], exact, rtol=1e-6)
        assert_allclose(td.value_error(result.weights, WALK, features), exact, rtol=1e-5)
        with pytest.raises(td.SettingError, match=r"record='pbe'.*linear"):
            td.train(WALK, td.TD(), features=features, steps=5, record="pbe")

    def test_a_diverged_learner_has_no_error_and_a_saved_run_has_its_own(self, tmp_path):
        rule = td.OffPolicyTD(td.Sweep([0.0, 5.0]), target=BAIRD.target)
        given = dict(zip(("env", "features", "policy"), ON_BAIRD, strict=True))
        result = td.train(rule=rule, init=BAIRD.initial_weights, steps=2000, record="ve", out=tmp_path / "run", **given)
        first = np.sqrt((6 * 3**2 + 12**2) / 7)
        assert_allclose(td.value_error(td.load(tmp_path / "run"))[:, 0], [first, np.nan])
        assert_allclose(result.curves["ve"][0], first, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.stationary(BAIRD), "policy must be a fixed one"),
        (lambda: td.stationary(td.envs.MountainCar(), td.Uniform()), "no model"),
        (lambda: td.stationary(WALK, max_episode_steps=10**9), "at most 1,000,000"),
        (lambda: td.fixed_point(WALK, lam=td.Sweep([0, 1])), "one number as lam"),
        (lambda: td.fixed_point(WALK, gamma=2), "gamma must be between"),
        (lambda: td.fixed_point(WALK, td.Fourier(td.Sweep([1, 2]))), "one value of order"),
        (lambda: td.fixed_point(WALK, td.Tiles(100, 100)), "limit is 5,000"),
        (lambda: td.fixed_point(*ON_BAIRD, gamma=1), "never terminates"),
        (lambda: td.fixed_point(*ON_BAIRD[:2], BAIRD.target, target=BAIRD.behaviour), "policy never does"),
        (lambda: td.fixed_point(WALK, td.Function(lambda s: 1 / s[:, None])), "observation 0 are not finite"),
        (lambda: td.value_error([0], chain((0, 0, 1))), "never terminates"),
        (lambda: td.value_error([0, 0], WALK), r"shape \[\.\.\., 19\]"),
        (lambda: td.value_error(WALK, [0]), "weights and then an env"),
        (lambda: td.value_error([0]), "env must be"),
        (lambda: td.value_error(td.train(WALK, td.TD(), steps=1), gamma=0.5), "own settings"),
        (lambda: td.value_error(td.train(BAIRD, td.Sarsa(), steps=1)), "action values"),
        (lambda: td.train(BAIRD, td.Sarsa(), steps=1, record="ve"), "record='ve'.*action values"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(td.TorchTDError, match=message):
        call()
