"""Where transitions come from: an environment under a policy, or a log."""

import dataclasses
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchtd.budget import Clock
from torchtd.envs.base import Environment, map_state, move, observe, start
from torchtd.errors import SettingError
from torchtd.noise import Noise
from torchtd.policies import Policy
from torchtd.primitives import when
from torchtd.rules import Transition
from torchtd.schedules import scheduled
from torchtd.settings import Setting
from torchtd.state import State, Variable
from torchtd.weights import Weights


class Experience(Protocol):
    def advance(self, clock: Clock, noise: Noise, values: Weights, gamma: Tensor) -> Transition:
        """Take one step."""

    def restart(self, done: Tensor, noise: Noise) -> None:
        """Begin a new episode where `done`, given the noise of its first step."""


def _transition(noise: Noise, gamma: Tensor, terminated: Tensor, **rest: Any) -> Transition:
    return Transition(
        terminated=terminated, discount=torch.where(terminated, 0, gamma), noise=noise.within("rule"), **rest
    )


class Simulation:
    """An on-policy rule commits to its next action before its update. Any other action is chosen when it is due."""

    def __init__(
        self, state: State, env: Environment, policy: Policy | None, limit: Setting, on_policy: bool, noise: Noise
    ) -> None:
        self._env, self._policy = env, policy
        self._limit = None if limit is None else state.constant(limit, torch.int64)
        self._parts = map_state(lambda part: Variable(state, part), start(env, noise))
        self._committed = Variable(state, noise.full(0)) if on_policy and policy else None
        self._fresh = Variable(state, noise.full(True))  # at an episode's start, where nothing is committed yet
        self._on_policy = on_policy

    def observation(self) -> Tensor:
        return observe(self._env, map_state(Variable.get, self._parts))

    def advance(self, clock: Clock, noise: Noise, values: Weights | None, gamma: Tensor) -> Transition:
        before = map_state(Variable.get, self._parts)
        obs, steps, episodes = observe(self._env, before), clock.steps.get(), clock.episodes.get()

        def choose(obs: Tensor, steps: Tensor, noise: Noise) -> Tensor:
            if self._policy is None:
                return noise.full(0)
            blank = noise.full(0.0)[:, None].expand(-1, self._env.n_actions)
            seen = values.read_all(obs) if values and self._policy.reads_values else blank
            return _act(scheduled(self._policy, steps, episodes), obs, seen, noise)

        if committed := self._committed:
            when(self._fresh.get(), lambda fresh: committed.set(choose(obs, steps, noise), fresh))
        action = committed.get() if committed else choose(obs, steps, noise)
        after, reward, terminated = move(self._env, before, action, noise)
        next_obs = observe(self._env, after)
        next_action = choose(next_obs, steps + 1, noise.after()) if self._on_policy else None
        if committed and next_action is not None:
            committed.set(next_action)
            self._fresh.set(False)
        map_state(Variable.set, self._parts, after)
        truncated = noise.full(False) if self._limit is None else (clock.age() + 1 >= self._limit) & ~terminated
        return _transition(
            noise,
            gamma,
            terminated,
            obs=obs,
            action=action,
            reward=reward,
            next_obs=next_obs,
            next_action=next_action,
            truncated=truncated,
        )

    def restart(self, done: Tensor, noise: Noise) -> None:
        map_state(lambda part, first: part.set(first, done), self._parts, start(self._env, noise))
        if self._committed:
            self._fresh.set(True, done)


def _act(policy: Policy, obs: Tensor, values: Tensor, noise: Noise) -> Tensor:
    """`policy.choose`, checked."""
    action = policy.choose(obs.clone(), values.clone(), noise.within("policy"))
    if not isinstance(action, Tensor) or action.shape != (len(noise),) or action.is_floating_point():
        raise SettingError(f"{type(policy).__name__}.choose must return one whole number for each environment")
    return action.long()


@dataclasses.dataclass(frozen=True)
class Log:
    """Recorded steps, in the order of learning."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_action: Tensor
    terminated: Tensor
    truncated: Tensor


class Replay:
    """Each lane reads the log from its own first row onwards."""

    def __init__(self, state: State, log: Log, first: np.ndarray) -> None:
        self._log, self._first = log, state.constant(first, torch.int64)

    def advance(self, clock: Clock, noise: Noise, values: Weights, gamma: Tensor) -> Transition:
        row = (self._first + clock.steps.get()).clamp(max=len(self._log.obs) - 1)  # a lane that has stopped still reads
        step = {name: column[row] for name, column in vars(self._log).items()}
        step |= {name: step[name].long() for name in ("obs", "action", "next_obs", "next_action")}
        return _transition(noise, gamma, **step)

    def restart(self, done: Tensor, noise: Noise) -> None:
        pass
