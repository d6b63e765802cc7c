"""Optima and greedy returns of small random tasks, against every policy's values in exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import torchtd as td
from torchtd.exact.greedy import greedy_returns

pytestmark = pytest.mark.filterwarnings("ignore::torchtd.errors.TorchTDWarning")
STATES, ACTIONS, END = 4, 3, None


def random_task(seed, sizes, chances=(0.5, 0.25)):
    """[state][action]: the outcomes (next state, reward, chance) of the available actions. Only an end can pay."""
    rng, task = np.random.default_rng(seed), [{0: [(END, 0.0, 1.0)]}]
    for _ in range(1, STATES):
        task.append({})
        for action in rng.permutation(ACTIONS)[: rng.integers(2, ACTIONS + 1)].tolist():
            chance = float(rng.choice(chances))
            task[-1][action] = []
            for share in [1.0] if rng.random() < 0.5 else [chance, 1 - chance]:
                after, size = [END, *range(STATES)][rng.integers(STATES + 1)], float(rng.choice(sizes))
                sign = rng.choice([-1, 1, 1]) if after is END else rng.choice([-1, 0, 0])
                task[-1][action].append((after, sign * size, share))
    return task


def env_of(task, start=0):
    rows = [
        (state, action, after or 0, reward, chance, after is END)
        for state, actions in enumerate(task)
        for action, outcomes in actions.items()
        for after, reward, chance in outcomes
    ]
    columns = dict(zip(("state", "action", "next_state", "reward", "probability", "terminated"), zip(*rows)))  # noqa: B905
    width = max(columns["action"]) + 1
    return td.envs.FiniteMDP(**columns, start=start, available=[[a in one for a in range(width)] for one in task])


def followed(task, policy):
    """Each state's outcomes when the actions in `policy[state]` are equally likely."""
    return [
        [(after, Fraction(reward), Fraction(chance) / len(taken)) for a in taken for after, reward, chance in one[a]]
        for one, taken in zip(task, policy, strict=True)
    ]


def reached(chain, state):
    found = {state}
    for _ in chain:
        found |= {after for one in found - {END} for after, _, _ in chain[one]}
    return found


def values_of(chain, gamma=1, pay=lambda after, reward: reward):
    """By Gauss and Jordan. At gamma = 1 an endless loop is worth nothing, or -infinity if it costs."""
    reach = [reached(chain, state) for state in range(len(chain))]
    loops = {
        s for s, ahead in enumerate(reach) if gamma == 1 and END not in ahead and all(s in reach[t] for t in ahead)
    }
    costly = {state for state in loops if any(pay(after, reward) for after, reward, _ in chain[state])}
    rows = np.eye(len(chain), len(chain) + 1, dtype=int).astype(object) * Fraction(1)
    for state in set(range(len(chain))) - loops:
        for after, reward, chance in chain[state]:
            rows[state, -1] += chance * pay(after, reward)
            if after is not END:
                rows[state, after] -= Fraction(gamma) * chance
    for state in range(len(chain)):
        pivot = rows[state] / rows[state, state]
        rows -= rows[:, [state]] * pivot
        rows[state] = pivot
    return [-math.inf if reach[state] & costly else value for state, value in enumerate(rows[:, -1])]


def every_policy(task):
    return [[[action] for action in actions] for actions in itertools.product(*task)]


def support(solution):
    return [np.flatnonzero(row).tolist() for row in solution.policy.probabilities]


@pytest.mark.parametrize("gamma", [0.5, 0.999, 1])
def test_each_optimal_value_is_accurate_and_attained_whatever_the_others(gamma):
    for seed in range(20):
        task = random_task(seed, sizes=10.0 ** np.arange(-30, 31, 6))
        chains = [followed(task, policy) for policy in every_policy(task)]
        values = np.array([values_of(chain, gamma) for chain in chains])
        best = values.max(0)
        solution = td.solve(env_of(task), gamma=gamma)
        chain, optimal = followed(task, support(solution)), chains[(values == best).all(1).argmax()]
        at_stake = -np.min([values_of(one, gamma, lambda after, reward: -abs(reward)) for one in (chain, optimal)], 0)
        for found in solution.v.tolist(), values_of(chain, gamma):
            for ours, true, size in zip(found, best, at_stake, strict=True):
                assert ours == true or abs(ours - true) <= 1e-9 * size < math.inf, seed


def test_without_a_discount_the_optimal_policy_ends_soonest():
    hurried = 0
    for seed in range(40):
        task = random_task(seed, sizes=[0, 1, 1])
        chains = [followed(task, policy) for policy in every_policy(task)]
        values = np.array([values_of(chain) for chain in chains])
        best = values.max(0)
        times = np.array([values_of(chain, pay=lambda after, reward: -1) for chain in chains])[(values == best).all(1)]
        ours = followed(task, support(td.solve(env_of(task))))
        assert values_of(ours) == list(best), seed
        assert values_of(ours, pay=lambda after, reward: -1) == list(times.max(0)), seed
        hurried += (times != times.max(0)).any()
    assert hurried > 10


def test_a_greedy_return_is_true_however_late_the_end_and_cut_only_in_a_trap():
    late = trapped = 0
    for seed in range(25):
        task = random_task(seed, sizes=[1, 5], chances=[2**-12, 2**-40])
        policies = every_policy(task)[::3]
        q = np.array([[np.arange(ACTIONS) == taken[0] for taken in policy] for policy in policies])
        env, learners = env_of(task, start=1), np.arange(len(policies))
        q = q[..., : env.n_actions]
        returns, finished = greedy_returns(env, lambda learner, obs, q=q: q[learner, obs], learners, None)
        discounted, _ = greedy_returns(env, lambda learner, obs, q=q: q[learner, obs], learners, None, 0.999)
        for learner, chain in enumerate(followed(task, policy) for policy in policies):
            chance = values_of(chain, pay=lambda after, reward: after is END)[1]
            assert finished[learner] == pytest.approx(float(chance), abs=1e-12), seed
            assert discounted[learner] == pytest.approx(float(values_of(chain, 0.999)[1]), rel=1e-9, abs=1e-12), seed
            stuck = [END not in reached(chain, state) for state in range(STATES)]
            before = values_of([[(END, 0, 1)] if lost else one for one, lost in zip(chain, stuck, strict=True)])[1]
            step = np.eye(STATES + 1)  # its last column sums what is paid in traps
            step[:STATES] = 0
            for state, outcomes in enumerate(chain):
                for after, reward, share in outcomes:
                    step[state, -1] += float(share * reward) if stuck[state] else 0
                    step[state, after or 0] += 0 if after is END else float(share)
            expected = float(before) + np.linalg.matrix_power(step, 1000)[1, -1]
            assert returns[learner] == pytest.approx(expected, rel=1e-9, abs=1e-9), seed
            late += values_of(chain, pay=lambda after, reward: -1)[1] < -1000 and chance == 1
            trapped += 0 < chance < 1
    assert late > 10
    assert trapped > 3


@pytest.mark.parametrize("length", [60, 400])
def test_a_lock_that_opens_once_in_an_age(length):
    # Each state goes on or back to the first with equal chance.
    state = np.arange(length).repeat(2)
    after = np.where(np.arange(2 * length) % 2, 0, state + 1)
    lock = td.envs.FiniteMDP(
        state=state, action=[0, 1] * length, next_state=after, reward=-1, terminated=after == length
    )
    expected = -(2.0 ** (length + 1) - 2.0 ** np.arange(1, length + 1))
    assert_allclose(td.evaluate(lock, td.Uniform()).v, expected, rtol=1e-12)
    ties = np.zeros((1, length, 2))
    found = greedy_returns(lock, lambda learner, obs: ties[learner, obs], np.arange(1), None)
    assert_allclose(found[:, 0], [expected[0], 1], rtol=1e-12)
