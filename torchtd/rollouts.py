"""td.rollout: recording episodes under a fixed policy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd.budget import STUCK_AFTER
from torchtd.envs import Batch, Environment, FiniteMDP
from torchtd.envs.base import check_env
from torchtd.episodes import Episodes
from torchtd.errors import NeverTerminates, SettingError
from torchtd.experience import act
from torchtd.policies import Fixed, Policy, as_policy, check_fixed, sees_states, table_by_state
from torchtd.settings import check_count, require_single
from torchtd.state import free_bytes, readable

MAX_EPISODES = 10**8
LONG = 2_000  # steps, after which it is worth asking the model whether the episodes can end at all
COPIES = 4  # of the recorded steps, while they are put in order


@torch.no_grad()
def rollout(
    env: Environment, policy: Any = None, *, episodes: int = 1, seed: int = 0, max_episode_steps: int | None = None
) -> Episodes:
    """Run episodes side by side and record them. Episode i is the first one of environment i under this seed."""
    check_env(env)
    policy = as_policy(policy)
    check_fixed(policy, env.n_actions, "td.rollout")
    count = check_count("episodes", episodes, MAX_EPISODES)
    batch = Batch(env, count, seed=seed, max_episode_steps=max_episode_steps, dtype=torch.float64)
    by_state = _acts_on_states(env, policy)
    unlimited = max_episode_steps is None and env.max_episode_steps is None

    def choose(state: Tensor, obs: Tensor) -> Tensor:
        if policy is None:
            return batch.noise.full(0)
        return act(policy, state if by_state else obs, torch.zeros(len(obs), env.n_actions), batch.noise)

    steps: list[list[np.ndarray]] = []
    number, room = torch.arange(count), free_bytes(torch.device("cpu")) // COPIES
    obs = batch.obs
    action = choose(batch.state, obs)
    while len(number):
        next_obs, reward, terminated, truncated = batch.step(action)
        next_action = choose(batch.final_state, next_obs)
        steps.append([column.numpy() for column in (number, obs, action, reward, next_obs, next_action, terminated)])
        going = ~(terminated | truncated)
        number, obs, action = number[going], next_obs[going], next_action[going]
        if len(number) < len(going):
            batch.keep(going)
        if (room := room - sum(column.nbytes for column in steps[-1])) < 0:
            free = readable(free_bytes(torch.device("cpu")))
            raise SettingError(f"episodes={count:,} will not fit in {free} of memory: use fewer, or max_episode_steps")
        if unlimited and len(number) and len(steps) in (LONG, STUCK_AFTER):
            _check_ending(env, policy, len(steps))
    return _in_order(env, steps)


def _acts_on_states(env: Environment, policy: Policy | None) -> bool:
    if policy is not None:
        require_single(policy, "td.rollout")
    if not isinstance(policy, Fixed):
        return False
    if len(policy.probabilities) != env.n_observations and (mdp := env.model()) and sees_states(policy, mdp):
        return True
    policy.table(env.n_observations, env.n_actions)
    return False


def _check_ending(env: Environment, policy: Policy | None, steps: int) -> None:
    if steps >= STUCK_AFTER:
        raise NeverTerminates(f"an episode has not ended after {steps:,} steps: set max_episode_steps")
    mdp = env.model()
    if mdp and (policy is None or type(policy).table is not Policy.table) and _can_get_stuck(mdp, policy):
        raise NeverTerminates("the policy never terminates on some episodes: set max_episode_steps")


def _can_get_stuck(mdp: FiniteMDP, policy: Policy | None) -> bool:
    from torchtd.exact import graphs, model

    chain = model.Model.of(mdp)
    chain = chain.under(table_by_state(policy, mdp)) if policy else chain
    return bool(graphs.can_reach(chain.moves, graphs.closed_loops(chain) >= 0)[chain.start > 0].any())


def _in_order(env: Environment, steps: list[list[np.ndarray]]) -> Episodes:
    number, *columns = (np.concatenate(column) for column in zip(*steps, strict=True))
    order, lengths = np.argsort(number, kind="stable"), np.bincount(number)
    obs, action, reward, next_obs, next_action, terminated = (column[order] for column in columns)
    tabular = env.n_observations is not None and obs.ndim == 1 and obs.dtype.kind in "iu"
    if tabular and not 0 <= min(obs.min(), next_obs.min()) <= max(obs.max(), next_obs.max()) < env.n_observations:
        raise SettingError(f"an observation of the env is outside 0..{env.n_observations - 1}")
    return Episodes(
        state=obs.astype(np.int64) if tabular else obs,
        action=action if env.n_actions else None,
        reward=reward,
        next_state=next_obs.astype(np.int64) if tabular else next_obs,
        next_action=next_action if env.n_actions else None,
        terminated=terminated,
        lengths=lengths,
        dataset=np.zeros_like(lengths),
        states=list(range(env.n_observations)) if tabular else None,
        actions=list(range(env.n_actions)) if env.n_actions else None,
    )
