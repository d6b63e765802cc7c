"""Recorded episodes as the source of a job."""

import dataclasses
import functools
import math

import numpy as np
import torch
from torch import Tensor

from torchtd.config.checks import check_kind
from torchtd.episodes.episodes import Episodes
from torchtd.episodes.labels import UNKNOWN
from torchtd.errors import SettingError
from torchtd.features import Space, Table
from torchtd.ops.devices import on_device
from torchtd.ops.noise import Noise
from torchtd.ops.state import State
from torchtd.policies import EpsilonGreedy
from torchtd.results.result import logged_actions
from torchtd.rules import Rule
from torchtd.rules.targets import check_target
from torchtd.step.experience import Log, LogReader
from torchtd.step.job import Allowed, Components, Source


class Logged(Source):
    """`dtype` is that of the example observations which features are tried on."""

    def __init__(self, steps: Episodes, dtype: torch.dtype) -> None:
        self._steps, self._dtype = steps, dtype
        self.n_actions = len(steps.actions or ())  # also where the values have no action axis
        self.counts = np.bincount(steps.dataset)  # of episodes
        self.dataset_of_row = np.repeat(steps.dataset, steps.lengths)
        self._first = steps.starts[np.cumsum(self.counts) - self.counts]

        def numbered(column: np.ndarray | None) -> Tensor:
            return torch.from_numpy(
                np.zeros(len(steps.reward), np.int32) if column is None else column.clip(0).astype(np.int32)
            )

        obs, next_obs = map(torch.from_numpy if steps.states is None else numbered, (steps.state, steps.next_state))
        reward, terminated, truncated = map(torch.from_numpy, (steps.reward, steps.terminated, steps.truncated))
        prob = None if steps.prob is None else torch.from_numpy(steps.prob)
        self.log = Log(
            obs, numbered(steps.action), reward, next_obs, numbered(steps.next_action), terminated, truncated, prob
        )
        self._log_on = functools.cache(functools.partial(on_device, self.log))  # one copy serves every shard

    def complete(self, settings: Components) -> tuple[Components, Space]:
        rule = settings.rule
        check_kind("rule", rule, Rule, "td.TD()")
        space = self._space(self.n_actions if _learns_actions(self._steps, rule) else 0)
        settings = settings.with_defaults(None, None)
        features = settings.features.over(space)
        if space.n_observations is None and isinstance(features, Table):
            raise SettingError("these episodes have continuous states: pass features, such as td.Tiles()")
        # The log does not say what policy acted, so an expectation is under the default one.
        policy = EpsilonGreedy() if rule.needs_policy else None
        return dataclasses.replace(settings, policy=policy, features=features), space

    def budget(self, datasets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = np.diff(self._first, append=len(self.dataset_of_row))
        return steps[datasets], self.counts[datasets]

    def experience(
        self, state: State, bound: Components, datasets: np.ndarray, noise: Noise, with_prob: bool
    ) -> LogReader:
        log = self._log_on(state.dtype, state.device)
        log = log if with_prob else dataclasses.replace(log, prob=None)
        return LogReader(state, log, self._first[datasets], bound.policy, self.n_actions)

    def allowed(self, state: State, bound: Components, datasets: np.ndarray) -> Allowed | None:
        """The actions that were logged in a state; for continuous states, those that were logged anywhere."""
        if not bound.rule.learns_actions(self.n_actions > 0, fixed_policy=False):
            return None
        numbered, visits = self._steps.states is not None, self._visits
        logged = logged_actions(visits).flatten(0, 1).to(state.device)
        first = state.constant(datasets * visits.shape[1], torch.int64)

        def allowed(obs: Tensor) -> Tensor:
            own = state.spread(first, state.envs)  # a minibatch has more rows
            return logged[own + obs if numbered else own]

        return allowed

    def visits(self, by_action: bool) -> Tensor | None:
        """[dataset, state(, action)], where states are numbered."""
        if self._steps.states is None:
            return None
        return self._visits if by_action else self._visits.sum(-1)

    @functools.cached_property
    def _visits(self) -> Tensor:
        """[dataset, state, action]. All continuous states count as one, and a log without actions has one."""
        states = self._steps.states
        shape = len(self.counts), len(states) if states else 1, max(self.n_actions, 1)
        state = self._steps.state if states else np.zeros_like(self.dataset_of_row)
        places = np.ravel_multi_index((self.dataset_of_row, state, self.log.action.numpy()), shape)
        return torch.from_numpy(np.bincount(places, minlength=math.prod(shape))).view(shape)

    def _space(self, n_actions: int) -> Space:
        """Continuous states are bounded by the least and the most that the log holds."""
        steps, example = self._steps, self.log.obs[[0, -1]]
        if steps.states is not None:
            return Space(len(steps.states), None, example.long, n_actions)
        seen = np.concatenate([steps.state, steps.next_state[steps.truncated]]).reshape(-1, steps.state[0].size)
        example = example.to(self._dtype) if example.is_floating_point() else example
        return Space(None, (seen.min(0).tolist(), seen.max(0).tolist()), example.clone, n_actions)


def _learns_actions(steps: Episodes, rule: Rule) -> bool:
    """Whether the values have an action axis, once the log is seen to hold what the rule needs."""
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
    return learns_actions
