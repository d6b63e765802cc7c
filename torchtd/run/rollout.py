"""td.rollout: recording episodes under a fixed policy."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd.config.checks import check_choice, check_count, check_seed
from torchtd.config.component import require_single
from torchtd.config.grid import Grid, seed_axis
from torchtd.engines import ENGINES, make_engine
from torchtd.envs import Environment
from torchtd.envs.base import time_limit, validate_env
from torchtd.episodes.episodes import Episodes
from torchtd.errors import NeverTerminates, OutOfRange, SettingError
from torchtd.ops.devices import CPU, free_bytes, plain_tensors, readable
from torchtd.ops.noise import Noise
from torchtd.ops.state import State
from torchtd.policies import Fixed, Policy, Uniform, as_policy, check_fixed, sees_states, within_available
from torchtd.step.budget import STUCK_AFTER, Clock
from torchtd.step.experience import Simulation
from torchtd.step.job import bind

COLUMNS = ("obs", "action", "reward", "next_obs", "next_action", "terminated")
MAX_EPISODES = 10**8
BUFFERED = 2**20  # steps over all episodes, between two collections
LONG = 10_000  # steps, after which it is worth asking the model whether the episodes can end at all
COPIES = 4  # of the recorded steps, while they are put in order


@plain_tensors
def rollout(
    env: Environment,
    policy: Any = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    max_episode_steps: int | None = None,
    engine: str = "auto",
) -> Episodes:
    """Run episodes side by side and record them. Episode i is the first one of environment i under this seed."""
    validate_env(env)
    check_choice("engine", engine, ENGINES)
    policy = within_available(as_policy(policy), env)
    check_fixed(policy, env.n_actions, "td.rollout")
    require_single(env, "td.rollout")
    require_single(policy, "td.rollout")
    count, seed = check_count("episodes", episodes, MAX_EPISODES), check_seed("seed", seed)
    limit = time_limit(env, max_episode_steps)
    mdp = env.model() if isinstance(policy, Fixed) and len(policy.probabilities) != env.n_observations else None
    by_state = mdp if mdp and policy and sees_states(policy, mdp) else None
    task = dataclasses.replace(by_state, observations=None, available=None) if by_state else env
    if isinstance(policy, Fixed):
        policy.table(task.n_observations, task.n_actions)

    width = min(max(BUFFERED // count, 16), LONG)
    make = functools.partial(_Rollout, task, policy, seed, limit, width)
    runner = make_engine(engine, lambda lanes, envs: make(lanes), count, 1, CPU)
    batch, room = make(count), free_bytes(CPU) // COPIES
    parts: list[list[np.ndarray]] = []
    while batch.going.any():
        taken = len(parts) * width
        if limit is None and taken >= STUCK_AFTER:
            raise NeverTerminates(f"an episode has not ended after {taken:,} steps: set max_episode_steps")
        if limit is None and len(parts) == LONG // width and _can_get_stuck(task, policy):
            raise NeverTerminates("the policy never terminates on some episodes: set max_episode_steps")
        runner.run(batch, lambda: None)
        parts.append(batch.collect())
        room -= sum(column.nbytes for column in parts[-1])
        if room < 0:
            raise SettingError(
                f"episodes={count:,} will not fit in {readable(free_bytes(CPU))} of memory: "
                "use fewer, or max_episode_steps"
            )
    return _in_order(env, parts, by_state.observations if by_state else None, policy)


class _Rollout:
    """Each lane plays one episode, and writes its steps into buffers until they are full."""

    def __init__(
        self, env: Environment, policy: Policy | None, seed: int, limit: int | None, width: int, lanes: int
    ) -> None:
        self.state = state = State(lanes, 1, torch.float64, CPU)
        grid, numbers = Grid([seed_axis(1)]), np.zeros(lanes, np.int64)
        env, policy = bind(grid, env, numbers, state), policy and bind(grid, policy, numbers, state)
        self._noise = Noise(state.adopt(Noise.from_seed(seed, lanes).counter), state.dtype)
        self._simulation, self._clock = Simulation(state, env, policy, limit, self._noise, True, False), Clock(state)
        self._width, self._filled = state.constant(width, torch.int64), state.zeros(dtype=torch.int64)
        self.going, self.running = state.constant(True, torch.bool), state.constant(True, torch.bool)
        obs = self._simulation.observation()
        self._shapes = [obs.shape[1:] if "obs" in name else () for name in COLUMNS]
        dtypes = [obs.dtype, torch.int64, state.dtype, obs.dtype, torch.int64, torch.bool]
        self._buffers = [  # one for each element of each column
            [state.zeros(width, dtype=dtype, open_ended=True) for _ in np.ndindex(*shape)]
            for shape, dtype in zip(self._shapes, dtypes, strict=True)
        ]

    def step(self) -> None:
        active = self.state.active = self.running.clone()
        noise = self._noise.after(self._clock.steps.get())
        t = self._simulation.advance(self._clock, noise, None, noise.full(1.0))
        place = torch.minimum(self._filled, self._width - 1)[:, None]
        for name, buffers in zip(COLUMNS, self._buffers, strict=True):
            for buffer, element in zip(buffers, getattr(t, name).reshape(len(active), -1).unbind(1), strict=True):
                buffer.scatter_(1, place, torch.where(active[:, None], element[:, None], buffer.gather(1, place)))
        self._clock.tick()
        self.state.check_settings()
        self._filled += active
        self.going &= ~(active & t.done)
        self.running.copy_(self.going & (self._filled < self._width))

    def finish(self) -> None:
        pass

    def collect(self) -> list[np.ndarray]:
        """Empty the buffers. Return the episode of each step, and then COLUMNS."""
        lanes = self._filled.nonzero()[:, 0]
        row, place = (torch.arange(int(self._filled.max())) < self._filled[lanes, None]).nonzero().T
        episode = lanes[row]

        def column(buffers: list[Tensor], shape: tuple[int, ...]) -> np.ndarray:
            return torch.stack([buffer[episode, place] for buffer in buffers], 1).view(-1, *shape).numpy()

        self._filled.zero_()
        self.running.copy_(self.going)
        return [episode.numpy(), *map(column, self._buffers, self._shapes)]


def _can_get_stuck(env: Environment, policy: Policy | None) -> bool:
    task = env.compact_model()
    if task is None or (policy and type(policy).table is Policy.table):
        return False
    from torchtd.exact import graphs, model

    chain = model.Model.of(task).following(policy, task)
    return bool(graphs.can_reach(chain.moves, graphs.closed_loops(chain) >= 0)[chain.start > 0].any())


def _in_order(
    env: Environment, parts: list[list[np.ndarray]], seen: np.ndarray | None, policy: Policy | None
) -> Episodes:
    episode, *columns = (np.concatenate(column) for column in zip(*parts, strict=True))
    order, lengths = np.argsort(episode, kind="stable"), np.bincount(episode)
    obs, action, reward, next_obs, next_action, terminated = (column[order] for column in columns)
    prob = None
    if isinstance(policy, Fixed):
        prob = policy.probabilities.numpy()[obs, action]
    elif isinstance(policy, Uniform):
        prob = np.full(len(obs), 1 / env.n_actions)
    tabular = env.n_observations is not None and obs.ndim == 1 and obs.dtype.kind in "iu"
    if tabular:
        obs, next_obs = (column.astype(np.int64) if seen is None else seen[column] for column in (obs, next_obs))
        if not 0 <= min(obs.min(), next_obs.min()) <= max(obs.max(), next_obs.max()) < env.n_observations:
            raise OutOfRange(f"an observation of the env is outside 0..{env.n_observations - 1}")
    return Episodes(
        state=obs,
        action=action if env.n_actions else None,
        reward=reward,
        next_state=next_obs,
        next_action=next_action if env.n_actions else None,
        terminated=terminated,
        prob=prob,
        lengths=lengths,
        dataset=np.zeros_like(lengths),
        states=list(range(env.n_observations)) if tabular else None,
        actions=list(range(env.n_actions)) if env.n_actions else None,
    )
