"""Reads a Gymnasium task from its `P` table, as FrozenLake, CliffWalking and Taxi have one."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchtd.envs.gymnasium_import import gymnasium
from torchtd.errors import SettingError

TRIAL_STEPS = 1_000
WATCHING = (
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.RecordEpisodeStatistics,
    gymnasium.wrappers.RecordVideo,
    gymnasium.wrappers.RenderCollection,
    gymnasium.wrappers.HumanRendering,
)
OWN_VERSIONS = {"MountainCarEnv": "td.envs.MountainCar(max_episode_steps=200)", "CartPoleEnv": "td.envs.CartPole()"}


def read_task(env: Any, start: Any, options: dict[str, Any], make_mdp: Callable[..., Any]) -> Any:
    """`make_mdp` takes the fields of a FiniteMDP."""
    if isinstance(env, str):
        try:
            made = gymnasium.make(env, **options)
        except Exception as error:  # a task may raise anything for an option that it does not know
            raise SettingError(f"Gymnasium cannot make {env!r}: {type(error).__name__}: {error}") from error
        with made:
            return read_task(made, start, {}, make_mdp)
    if not isinstance(env, gymnasium.Env):
        raise SettingError(f"env must be one Gymnasium environment, or an id such as 'FrozenLake-v1'; got {env!r:.80}")
    if options:
        raise SettingError(f"{', '.join(options)} can go with an id only, since this environment is already made")
    task, name = env.unwrapped, type(env.unwrapped).__name__
    columns, limit = _columns(task, name), _time_limit(env)
    if getattr(task, "fickle_passenger", False):
        raise SettingError(f"{name} with fickle_passenger changes the destination in a way that P does not list")
    own_start = getattr(task, "initial_state_distrib", None)
    if start is None and own_start is None:
        raise SettingError(f"{name} has no initial_state_distrib: pass start=, a state or a probability for each")
    mdp = make_mdp(**columns, start=own_start if start is None else start, max_episode_steps=limit)
    _try_out(task, name, mdp.start if start is None else None)
    return mdp


def _columns(task: Any, name: str) -> dict[str, Any]:
    if not hasattr(task, "P"):
        instead = OWN_VERSIONS.get(name, "a subclass of td.Environment")
        raise SettingError(f"{name} has no table P of its transitions: use {instead}")
    for space in task.observation_space, task.action_space:
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise SettingError(f"{name} must have Discrete spaces that start at 0, but has {space}")
    rows = []
    for state, action in np.ndindex(int(task.observation_space.n), int(task.action_space.n)):
        try:
            outcomes = [(state, action, chance, after, pay, end) for chance, after, pay, end in task.P[state][action]]
        except (LookupError, TypeError, ValueError):
            outcomes = []
        if not outcomes:
            raise SettingError(f"{name}.P[{state}][{action}] must list (probability, next state, reward, terminated)")
        rows += outcomes
    names = "state", "action", "probability", "next_state", "reward", "terminated"
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def _time_limit(env: Any) -> int | None:
    """The shortest limit among the wrappers, of which no other may change the task."""
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if type(env) is gymnasium.wrappers.TimeLimit:
            limits.append(env._max_episode_steps)  # `spec` has it only for a registered task, and only the outermost
        elif type(env) not in WATCHING:
            raise SettingError(
                f"the wrapper {type(env).__name__} may change the task in a way that P does not list: "
                "pass the environment without it"
            )
        env = env.env
    return min(limits, default=None)


def _try_out(task: Any, name: str, start: np.ndarray | None) -> None:
    """Play a copy at random, since a subclass may override `step` or `reset` and leave the tables as they were."""
    task, state = copy.copy(task), None
    task.render_mode = None
    task.reset(seed=0)
    for action in np.random.default_rng(0).integers(task.action_space.n, size=TRIAL_STEPS).tolist():
        if state is None:
            state = task.reset()[0]
            if start is not None and not start[state]:
                raise SettingError(f"{name} starts in state {state}, which initial_state_distrib does not list")
        after, reward, terminated, truncated, _ = task.step(action)
        if truncated:
            raise SettingError(f"{name} cuts episodes short by itself, which P does not list: use a TimeLimit wrapper")
        if not any(
            chance > 0 and end == terminated and (end or listed == after) and math.isclose(pay, reward, rel_tol=1e-6)
            for chance, listed, pay, end in task.P[state][action]
        ):
            raise SettingError(
                f"{name}.step went from state {state} by action {action} to state {after}, with reward {reward} and "
                f"terminated={terminated}, which P does not list"
            )
        state = None if terminated else after
