"""Recorded episodes as the source of a job."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchtd.config.grid import on_device
from torchtd.episodes.episodes import Episodes
from torchtd.episodes.labels import UNKNOWN
from torchtd.errors import SettingError
from torchtd.features import Space
from torchtd.ops.noise import Noise
from torchtd.ops.state import State
from torchtd.results.result import logged_actions
from torchtd.rules import Rule
from torchtd.rules.targets import check_target
from torchtd.step.experience import Log, LogReader
from torchtd.step.job import Components


class Logged:
    """A learner's dataset is its place on the grid's last axis."""

    may_stick = False

    def __init__(self, steps: Episodes, rule: Rule, dtype: torch.dtype, device: torch.device) -> None:
        self._steps, self.dtype, self.device = steps, dtype, device
        self.n_actions = _action_count(steps, rule)
        self.logged_action_count = len(steps.actions or ())  # also where the values have no action axis
        self.counts = np.bincount(steps.dataset)
        self.dataset_of_row = np.repeat(steps.dataset, steps.lengths)
        self._first = steps.starts[np.cumsum(self.counts) - self.counts]

        def numbered(column: np.ndarray | None) -> Tensor:
            return torch.from_numpy(
                np.zeros(len(steps.reward), np.int32) if column is None else column.clip(0).astype(np.int32)
            )

        obs, next_obs = map(torch.from_numpy if steps.states is None else numbered, (steps.state, steps.next_state))
        reward, terminated, truncated = map(torch.from_numpy, (steps.reward, steps.terminated, steps.truncated))
        prob = torch.from_numpy(steps.prob) if rule.needs_prob and steps.prob is not None else None
        log = Log(
            obs, numbered(steps.action), reward, next_obs, numbered(steps.next_action), terminated, truncated, prob
        )
        self.log: Log = on_device(log, dtype, device)

    def space(self) -> Space:
        """Continuous states are bounded by the least and the most that the log holds."""
        steps, example = self._steps, self.log.obs[[0, -1]].cpu()
        if steps.states is not None:
            return Space(len(steps.states), None, example.long, self.n_actions)
        seen = np.concatenate([steps.state, steps.next_state[steps.truncated]]).reshape(-1, steps.state[0].size)
        return Space(None, (seen.min(0).tolist(), seen.max(0).tolist()), example.clone, self.n_actions)

    @functools.cached_property
    def visits(self) -> Tensor | None:
        """[dataset, state(, action)], where states are numbered."""
        return None if self._steps.states is None else self._counted(self._steps.state, len(self._steps.states))

    def experience(
        self, state: State, bound: Components, learners: np.ndarray, noise: Noise, with_prob: bool
    ) -> LogReader:
        first = self._first[learners % len(self.counts)]
        return LogReader(state, self.log, first, bound.policy, self.logged_action_count)

    def episodes(self, learners: np.ndarray) -> np.ndarray:
        return self.counts[learners % len(self.counts)]

    def allowed(self, state: State, bound: Components, learners: np.ndarray) -> Callable[[Tensor], Tensor] | None:
        """The actions that were logged in a state; for continuous states, those that were logged anywhere."""
        if not self.n_actions:
            return None
        visits = self._counted(np.zeros_like(self.dataset_of_row), 1) if self.visits is None else self.visits
        logged = logged_actions(visits).flatten(0, 1).to(self.device)
        first = state.constant(learners % len(self.counts) * visits.shape[1], torch.int64)
        return lambda obs: logged[first if self.visits is None else first + obs]

    def _counted(self, states: np.ndarray, count: int) -> Tensor:
        shape = (len(self.counts), count, *([self.n_actions] if self.n_actions else []))
        places = np.ravel_multi_index((self.dataset_of_row, states, self._steps.action)[: len(shape)], shape)  # type: ignore[call-overload,arg-type]
        return torch.from_numpy(np.bincount(places, minlength=math.prod(shape))).view(shape)


def _action_count(steps: Episodes, rule: Rule) -> int:
    """The length of the values' action axis, once the log is seen to hold what the rule needs."""
    name, learns_actions = type(rule).__name__, rule.learns_actions(steps.actions is not None, fixed_policy=False)
    if learns_actions and (steps.actions is None or steps.next_action is None):
        raise SettingError(f"rule {name} learns action values, but the episodes have no action column")
    check_target(rule, None, steps.states and len(steps.states), len(steps.actions or ()), learns_actions)
    if rule.needs_prob and steps.prob is None:
        raise SettingError(
            f"rule {name} samples by importance, so the episodes need a prob column: each action's chance"
        )
    if learns_actions and rule.on_policy and (steps.next_action[steps.truncated] == UNKNOWN).any():  # type: ignore[index]
        raise SettingError(f"rule {name} needs next_action wherever an episode is cut short")
    return len(steps.actions or ()) * learns_actions
