"""Whether steps that were played agree with a model, by thresholds too wide for chance alone to cross."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtr, bdtrc

from torchtd.envs import Environment, FiniteMDP
from torchtd.testing.contract import BrokenContract

END = -1  # in place of the next observation
UNLIKELY, SIGMAS = 1e-11, 7  # two ways to say about the same
PAIR, OUTCOME = ["obs", "action"], ["obs", "action", "after"]


class Sample(NamedTuple):
    first: np.ndarray  # observations at the start
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray


def check_model(env: Environment, model: Any, sample: Sample) -> None:
    """The two are compared by observation, since an environment may keep its state in any form."""
    _check_form(env, model)
    seen = np.arange(model.n_states) if model.observations is None else model.observations
    _check_starts(np.bincount(seen, model.start), np.bincount(sample.first, minlength=model.n_observations))
    played = _steps(sample.obs, sample.action, sample.reward, sample.next_obs, sample.terminated)
    action = 0 if model.action is None else model.action
    listed = _steps(seen[model.state], action, model.reward, seen[model.next_state], model.terminated)
    listed = listed.assign(chance=model.probability, paid=model.probability * model.reward)
    groups = listed.groupby(OUTCOME)
    table = groups[["chance", "paid"]].sum().assign(spread=groups["reward"].max() - groups["reward"].min())
    found = played.groupby(OUTCOME)["reward"].agg(times="size", mean="mean", std="std")
    if impossible := found.index.difference(table.index).tolist():
        raise BrokenContract(f"step {_words(impossible[0])}, which model() says is impossible")
    if model.n_observations == model.n_states:  # otherwise the chances depend on what is hidden
        table = table.join(found).fillna(0)
        _check_chances(table)
        _check_rewards(table[table["times"] > 0])


def _check_form(env: Environment, model: Any) -> None:
    if not isinstance(model, FiniteMDP):
        raise BrokenContract(f"model() must return a FiniteMDP or None, got {type(model).__name__}")
    for name in "n_observations", "n_actions":
        if getattr(model, name) != getattr(env, name):
            raise BrokenContract(f"{name} is {getattr(env, name)}, but model() has {getattr(model, name)}")
    if env.available is not None and (model.available is None or not torch.equal(env.available, model.available)):
        raise BrokenContract("model() must have the same available actions: pass available=self.available")


def _steps(obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any) -> pd.DataFrame:
    after = np.where(terminated, END, next_obs.astype(np.int64))
    return pd.DataFrame({"obs": obs.astype(np.int64), "action": action, "after": after, "reward": reward.astype(float)})


def _words(outcome: tuple[int, int, int]) -> str:
    obs, action, after = outcome
    return f"goes from observation {obs} by action {action} to {'the end' if after == END else after}"


def _unlikely(times: Any, tries: Any, chance: Any) -> list[int]:
    """The places of counts that lie far out in either tail of their binomial distribution."""
    times, tries, chance = np.asarray(times, int), np.asarray(tries, int), np.clip(chance, 0, 1)
    return np.flatnonzero(np.minimum(bdtr(times, tries, chance), bdtrc(times - 1, tries, chance)) < UNLIKELY).tolist()


def _check_starts(chance: np.ndarray, times: np.ndarray) -> None:
    impossible = np.flatnonzero((times > 0) & (chance == 0)).tolist()
    if wrong := impossible or _unlikely(times, times.sum(), chance):
        obs = wrong[0]
        raise BrokenContract(
            f"reset starts at observation {obs} in {times[obs]} of {times.sum()} tries, but model() gives that a "
            f"chance of {chance[obs]:.3g}"
        )


def _check_chances(table: pd.DataFrame) -> None:
    times, chance = table["times"], table["chance"]
    tries = times.groupby(PAIR).transform("sum")
    if wrong := _unlikely(times, tries, chance):
        row = wrong[0]
        raise BrokenContract(
            f"step {_words(table.index[row])} in {times.iloc[row]:.0f} of {tries.iloc[row]:.0f} tries, but model() "
            f"gives that a chance of {chance.iloc[row]:.3g}"
        )
    # In a large task no one outcome is tried often, but a wrong chance of slipping shows in their sum.
    surplus = chance - (chance**2).groupby(PAIR).transform("sum")
    total = (times * surplus).sum()
    if abs(total) > SIGMAS * np.sqrt((tries * chance * surplus**2).sum()) + SIGMAS**2 / 3:  # Bernstein's bound
        raise BrokenContract(
            f"step takes the likely outcomes {'more' if total > 0 else 'less'} often than model() says"
        )


def _check_rewards(table: pd.DataFrame) -> None:
    """A model may list the mean of a random reward. A rare outcome may be as noisy as the noisiest."""
    expected, noise = table["paid"] / table["chance"], max(table["std"].max(), table["spread"].max() / 2)
    allowed = SIGMAS * noise / np.sqrt(table["times"]) + 1e-5 * expected.abs().max()
    if wrong := table.index[(table["mean"] - expected).abs() > allowed].tolist():
        outcome = wrong[0]
        raise BrokenContract(
            f"where step {_words(outcome)} its mean reward is {table['mean'][outcome]:g}, but model() says "
            f"{expected[outcome]:g}"
        )
