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

from torchtd.errors import SettingError
from torchtd.exact.linear import bellman_solver
from torchtd.experience import Log
from torchtd.features import Table
from torchtd.job import Job
from torchtd.logged import Logged
from torchtd.result import Result, logged_actions
from torchtd.rules import MonteCarlo, Rule
from torchtd.runner import engine_for, run
from torchtd.settings import changed
from torchtd.sweep import Grid
from torchtd.weights import Weights

HISTORY = 20  # passes that the acceleration remembers
PLAIN_PASSES = 300  # before any acceleration, where the answer depends on the way to it
PATIENCE = 100  # passes without progress
LEAK = 1e-9  # keeps the Newton step finite where the log has a loop with no way out
ROUNDING = 1e-14  # of a mean increment, relative to the largest value
SETTLED = 1e-8  # the most that a mean increment may be, relative to the first ones, when rounding stops the progress


def settle(whole: Job, source: Logged, engine: str, progress: bool | None) -> Result:
    log, dataset, visits = source.log, source.dataset_of_row, source.visits
    if visits is None or not isinstance(whole.settings.features, Table):
        raise SettingError("update='batch' needs features=Table(); td.LSTD gives the batch answer of linear TD(λ)")
    # The answer does not depend on the step size, so it is found once, with a step size of 1.
    settings = changed(whole.settings, {"rule": changed(whole.settings.rule, {"alpha": 1.0})})
    matters = [axis.path[:2] != ("rule", "alpha") for axis in whole.grid.axes]
    job = dataclasses.replace(whole, settings=settings, grid=Grid(list(itertools.compress(whole.grid.axes, matters))))
    first = job.learners()
    if sum(isinstance(part, Weights) for part in first.memory.episodic) > 1:
        raise SettingError("update='batch' needs a rule with one array of weights")
    stepper, counts = engine_for(job, engine), np.tile(visits.flatten(1).numpy(), (job.grid.size // len(visits), 1))

    def mean_increment(weights: np.ndarray) -> np.ndarray:
        learners = job.learners()
        learners.memory.values.flat.copy_(torch.from_numpy(weights))
        stepper.run(learners, lambda: None)
        if not learners.memory.values.increments.isfinite().all():
            raise SettingError("update='batch' has no answer: the rule's increments are not finite")
        return learners.memory.values.increments.numpy() / counts.clip(1)

    newton = _Newton(first.rule, log, dataset, visits, counts)
    weights, settled = _accelerate(mean_increment, newton, first.memory.values.flat.numpy())
    for learner in np.flatnonzero(~settled)[:1]:
        where = [f"{name}={value!r}" for name, value in job.grid.coordinates(int(learner)).items() if name != "seed"]
        raise SettingError(
            f"update='batch' has no answer{' at ' * bool(where)}{', '.join(where)}: repeated presentation never "
            "settles, as when a loop with rewards has no way out at gamma=1, or when Watkins's cut keeps flipping"
        )
    result = run(whole, engine_for(whole, engine), progress, {})
    shape = [size if counted else 1 for size, counted in zip(whole.grid.shape, matters, strict=True)]
    result.weights.copy_(torch.from_numpy(weights).view(*shape, *visits.shape[1:]))
    return result


class _Newton:
    """The step that would be exact if the rule's λ-returns followed the log's transition counts."""

    def __init__(self, rule: Rule, log: Log, dataset: np.ndarray, visits: Tensor, counts: np.ndarray) -> None:
        learners, entries = counts.shape
        self._actions = visits.shape[2] if visits.dim() > 2 else 1
        self._greedy = visits.dim() > 2 and not rule.on_policy
        self._allowed = (
            np.tile(logged_actions(visits).numpy(), (learners // len(visits), 1, 1)) if self._greedy else None
        )
        going = ~log.terminated.numpy()
        here, there = (
            (dataset * entries + obs.long().numpy() * self._actions + action.numpy() % self._actions)[going]
            for obs, action in ((log.obs, log.action), (log.next_obs, log.next_action))
        )
        seen = sparse.coo_array((np.ones(len(here)), (here, there)), shape=(visits.numel(),) * 2).tocsr()
        self._seen = sparse.kron(sparse.eye_array(learners // len(visits)), seen, format="coo")
        gamma, lam = (
            np.broadcast_to(value if isinstance(value, Tensor | float) else default, learners)
            for value, default in ((rule.gamma, 1.0), (getattr(rule, "lam", float(isinstance(rule, MonteCarlo))), 0.5))
        )
        self._lam = lam[self._seen.row // entries]
        self._chance = self._seen.data / counts.ravel()[self._seen.row] * gamma[self._seen.row // entries] * (1 - LEAK)
        self._chance *= self._greedy | (self._lam < 1)  # uncut returns at λ = 1 do not depend on the values
        # A max can have many fixed points, with cut traces or on a loop that costs nothing. Only small steps find
        # the one that repeated presentation reaches.
        free = bool((log.reward.numpy()[going] >= 0).any())
        self.path_matters = self._greedy & ((lam > 0) | ((gamma == 1) & free))
        self.reach = 100 * len(log.reward) * float(log.reward.abs().max()) if self._greedy else np.inf
        self._best = np.full((learners, entries // self._actions), -1)

    def aim(self, weights: np.ndarray) -> np.ndarray:
        """Follow the greedy actions of these weights, if the rule does. Return the learners for which they changed."""
        best = np.zeros_like(self._best)
        if self._allowed is not None:
            best = np.where(self._allowed, weights.reshape(self._allowed.shape), -np.inf).argmax(2)
        moved, self._best = (best != self._best).any(1), best
        if moved.any():
            row, logged = self._seen.row, self._seen.col
            state = logged // self._actions
            target = state * self._actions + best.ravel()[state] if self._greedy else logged
            self._solve = bellman_solver(sparse.csr_array((self._chance, (row, target)), self._seen.shape))
            self._traced = sparse.csr_array(
                (self._chance * self._lam * (target == logged), (row, target)), self._seen.shape
            )
        return moved

    def step(self, increment: np.ndarray) -> np.ndarray:
        flat = increment.ravel()
        return self._solve(flat - self._traced @ flat).reshape(increment.shape)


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
