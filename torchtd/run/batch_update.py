"""Batch updating: the values at which repeated presentation of a set of episodes settles.

Those are the values at which one pass's increments sum to zero. The rule itself makes the passes; this module only
chooses where to try next, by Newton steps on the log's own transition counts and Anderson's acceleration (1965).
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchtd.config.component import Place, map_tree, walk
from torchtd.config.grid import Grid
from torchtd.config.sweep import Varying, changed
from torchtd.engines import make_engine
from torchtd.errors import SettingError
from torchtd.exact.linear import bellman_solver
from torchtd.features import Table
from torchtd.memory.memory import Memory
from torchtd.memory.weights import Weights
from torchtd.ops.devices import CPU, repeated
from torchtd.policies import Policy, Softmax, as_policy
from torchtd.results.result import logged_actions
from torchtd.rules import Rule
from torchtd.rules.targets import chances_among
from torchtd.run.logged import Logged
from torchtd.run.shard import Recipe
from torchtd.step.job import Job

HISTORY = 20  # passes that the acceleration remembers
PLAIN_PASSES = 300  # before any acceleration, where the answer depends on the way to it
PATIENCE = 100  # passes without progress
LEAK = 1e-9  # keeps the Newton step finite where the log has a loop with no way out
SHIFT = 0.02  # in the chance of an action, that calls for a new Newton step
ROUNDING = 1e-14  # of a mean increment, relative to the largest value
SETTLED = 1e-8  # the most that a mean increment may be, relative to the first ones, when rounding stops the progress


def settle(recipe: Recipe, whole: Job, start: Tensor | None) -> Tensor:
    """The weights of a part of the recipe's job, from the weights `start` or else from `init`."""
    source = whole.source
    assert isinstance(source, Logged)
    visits = source.visits(whole.n_actions > 0)
    if visits is None or not isinstance(whole.settings.features, Table):
        raise SettingError("update='batch' needs features=Table(); td.LSTD gives the batch answer of linear TD(λ)")
    # The answer does not depend on the step size, so it is found once, with a step size of 1.
    distinct, copies = _apart_from_alpha(whole.grid) if start is None else (np.arange(whole.grid.size),) * 2
    settings = changed(whole.settings, {"rule": whole.settings.rule.with_settings(alpha=1.0)})
    job = dataclasses.replace(whole.part(distinct), settings=settings)
    first = job.learners()
    _check_rule(settings.rule, first.memory)
    if start is not None:
        first.memory.values.flat.copy_(start.flatten(1))
    engine = make_engine(recipe.engine_name, job.miniature, job.grid.size, 1, job.device)
    newton = _Newton(job, first.rule, source, visits)

    def mean_increment(weights: np.ndarray) -> np.ndarray:
        learners = job.learners()
        learners.memory.values.flat.copy_(torch.from_numpy(weights))
        engine.run(learners, lambda: None)
        if not learners.memory.values.increments.isfinite().all():
            raise SettingError("update='batch' has no answer: the rule's increments are not finite")
        return learners.memory.values.increments.numpy() / newton.counts

    weights, settled = _accelerate(mean_increment, newton, first.memory.values.flat.numpy())
    if not settled.all():
        coordinates = job.grid.coordinates(int(settled.argmin()))
        where = ", ".join(f"{name}={value!r}" for name, value in coordinates.items() if name not in ("seed", "alpha"))
        raise SettingError(
            f"update='batch' has no answer{' at ' if where else ''}{where}: repeated presentation never "
            "settles, as when a loop with rewards has no way out at gamma=1, or when Watkins's cut keeps flipping"
        )
    return torch.from_numpy(weights[copies]).view(-1, *visits.shape[1:])


def _apart_from_alpha(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """One of each group of learners that differ only in their step size, and each learner's group."""
    learners = np.arange(grid.size)
    others = [number for number, axis in enumerate(grid.axes) if axis.path[:2] != ("rule", "alpha")]
    places = np.stack([grid.places(axis, learners) for axis in others], 1)
    _, distinct, copies = np.unique(places, return_index=True, return_inverse=True, axis=0)
    return distinct, copies.ravel()


def _check_rule(rule: Rule, memory: Memory) -> None:
    if sum(isinstance(part, Weights) for part in memory.episodic) > 1:
        raise SettingError(f"update='batch' needs a rule with one array of weights, and {type(rule).__name__} has more")
    if any(isinstance(part, Varying) for part, _ in walk(rule)):
        raise SettingError("update='batch' has no time for a schedule to follow: give a number")
    if unsettled := rule.batching().unsettled:
        raise SettingError(
            f"update='batch' does not take {unsettled}, "
            "which need not settle on a finite log: use TreeBackup, or OffPolicyTD with lam=0"
        )


class _Newton:
    """The step that would be exact if the rule's λ-returns followed the log's transition counts."""

    def __init__(self, job: Job, rule: Rule, source: Logged, visits: Tensor) -> None:
        """`rule` is the job's, with a tensor for each setting."""
        log, entries, learners = source.log, visits[0].numel(), job.grid.size
        datasets, batching = job.grid.places(-1, np.arange(learners)), job.settings.rule.batching()
        self._actions = visits.shape[2] if visits.dim() > 2 else 1
        self._states = entries // self._actions
        self._off_policy = visits.dim() > 2 and not rule.on_policy
        self._allowed = logged_actions(visits[datasets]).flatten(0, 1) if self._off_policy else None
        self._target = _target_of(rule, job.settings.policy, learners, self._states)
        here, there = (
            source.dataset_of_row * entries + obs.long().numpy() * self._actions + action.numpy() % self._actions
            for obs, action in ((log.obs, log.action), (log.next_obs, log.next_action))
        )
        going, ratio = ~log.terminated.numpy(), np.ones(len(here))
        if batching.by_ratio and self._target and log.prob is not None:
            table = self._target.table(self._states, source.n_actions)
            ratio = table[log.obs.numpy(), log.action.numpy()] / log.prob.numpy()
        rows = (datasets[:, None] * entries + np.arange(entries)).ravel()  # each learner's, among the datasets'
        counts = np.bincount(here, ratio, visits.numel())[rows]
        self.counts = np.where(counts > 0, counts, 1).reshape(learners, entries)
        seen = sparse.coo_array((ratio[going], (here[going], there[going])), shape=(visits.numel(),) * 2).tocsr()
        seen.eliminate_zeros()
        seen = seen[rows].tocoo()
        owner = seen.row // entries
        gamma = np.broadcast_to(rule.gamma, learners)
        lam = np.broadcast_to(getattr(rule, "lam", 1.0 if batching.full_returns else 0.0), learners)
        self._places, self._lam = (seen.row, owner * entries + seen.col % entries), lam[owner]
        self._chance = seen.data / counts[seen.row] * gamma[owner] * (1 - LEAK)
        if not self._off_policy:
            self._chance[self._lam == 1] = 0  # uncut returns at λ = 1 do not depend on the values
        # A max can have many fixed points, with cut traces or on a loop that costs nothing, and a softmax at any
        # time. Only small steps find the one that repeated presentation reaches.
        self._follows = self._off_policy and (self._target is None or self._target.reads_values)
        free, soft = bool((log.reward.numpy()[going] >= 0).any()), isinstance(self._target, Softmax)
        self.path_matters = self._follows & ((lam > 0) | ((gamma == 1) & free) | soft)
        self.reach = 100 * len(log.reward) * float(log.reward.abs().max()) if self._off_policy else np.inf
        self._aimed = np.full((learners, entries), -1.0)

    def aim(self, weights: np.ndarray) -> np.ndarray:
        """Follow the target's chances under these weights. Return the learners for which they changed much."""
        chances = self._chances(weights)
        moved = (np.abs(chances - self._aimed) > SHIFT).any(1)
        if moved.any():
            self._aimed[moved] = chances[moved]
            chances, shape = self._aimed.ravel(), (weights.size,) * 2
            moves = sparse.csr_array((self._chance, self._places), shape)
            if self._off_policy:
                by_state = sparse.kron(sparse.eye_array(weights.size // self._actions), np.ones((1, self._actions)))
                moves = moves @ by_state.T @ (by_state @ sparse.diags_array(chances))
            self._solve = bellman_solver(sparse.csr_array(moves))
            self._traced = sparse.csr_array((self._chance * self._lam * chances[self._places[1]], self._places), shape)
        return moved

    def _chances(self, weights: np.ndarray) -> np.ndarray:
        if self._allowed is None:
            return np.ones_like(weights)
        values = torch.where(self._allowed, torch.from_numpy(weights).view(-1, self._actions), -torch.inf)
        if self._target is None:
            chances = torch.nn.functional.one_hot(values.argmax(1), self._actions).double()
        else:
            chances = chances_among(self._target, torch.arange(len(values)) % self._states, values, self._allowed)
        return chances.numpy().reshape(weights.shape)

    def step(self, increment: np.ndarray) -> np.ndarray:
        flat = increment.ravel()
        return self._solve(flat - self._traced @ flat).reshape(increment.shape)


def _target_of(rule: Rule, behaviour: Policy | None, learners: int, states: int) -> Policy | None:
    """The policy of the rule's expectation, with its settings repeated for each learner's states. None is a max."""
    target = as_policy(rule.target_policy(behaviour))
    if target is None:
        return None

    def by_state(setting: Tensor, place: Place) -> Tensor:
        return setting.repeat_interleave(states) if setting.shape == (learners,) else setting

    return repeated(map_tree(target, Tensor, by_state), learners * states, torch.float64, CPU)


def _accelerate(
    mean_increment: Callable[[np.ndarray], np.ndarray], newton: _Newton, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The best weights found for each learner, and whether they have settled."""
    history: deque[np.ndarray] = deque(maxlen=HISTORY)  # each is [change in weights or in step, learner, entry]
    increment, previous = mean_increment(weights), None
    scale = np.abs(increment).max(1) + np.abs(weights).max(1)
    best, least, idle = weights.copy(), np.full(len(weights), np.inf), np.zeros(len(weights), int)
    # Further out than this, rounding can hide a drift.
    reach = np.minimum(scale / (10 * LEAK), np.abs(weights).max(1) + newton.reach)
    for passes in itertools.count():
        error, size = np.abs(increment).max(1), np.abs(weights).max(1)
        error = np.where(size <= reach, error, np.inf)
        idle = np.where(error < 0.9 * least, 0, idle + 1)
        better = error < least
        best[better], least[better] = weights[better], error[better]
        settled = least <= SETTLED * scale
        done = (least <= ROUNDING * np.abs(best).max(1)) | (idle > np.where(settled, HISTORY // 2, PATIENCE))
        if done.all():
            break
        increment = np.where(done[:, None], 0, increment)
        plain = newton.path_matters & (passes < PLAIN_PASSES)
        idle[plain & ~done] = 0
        if (plain | done).all():
            moved, step = plain, increment / 2
        else:
            moved = newton.aim(weights) | plain | (newton.path_matters & (passes == PLAIN_PASSES))
            step = np.where(plain[:, None], increment / 2, newton.step(increment))
        now = np.stack([weights, step])
        if previous is not None:
            history.append(now - previous)
        previous = now
        for changes in history:
            changes[:, moved | done] = 0
        weights = weights + step - _correction(history, step)
        increment = mean_increment(weights)
    return best, settled


def _correction(history: deque[np.ndarray], step: np.ndarray) -> np.ndarray | float:
    if not history:
        return 0.0
    changes = np.stack(list(history), -1)
    norms = np.linalg.norm(changes[1], axis=1, keepdims=True)
    changes = changes / np.where(norms > 0, norms, np.inf)
    mix = np.linalg.pinv(changes[1], rcond=1e-8) @ step[..., None]
    return (changes.sum(0) @ mix)[..., 0]
