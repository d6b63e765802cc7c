"""The learners of a result that have one shape, and what follows from their weights."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchtd.config.grid import Grid
from torchtd.envs import Racetrack
from torchtd.envs.base import Environment, time_limit
from torchtd.errors import SettingError
from torchtd.features import Features, Table
from torchtd.features.predict import predict, values_at
from torchtd.step.job import Components

GREEDY_HORIZON = 1_000  # steps, where the task has no time limit

Arrays = dict[str, Tensor]  # each with one row a learner, under a name such as "weights" or "curves/return"


def under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@dataclasses.dataclass(eq=False)
class Variant:
    settings: Components  # only numbers are still swept
    grid: Grid  # its part of the result's
    n_actions: int  # 0 for state values
    arrays: Arrays  # "weights" and each "extra/NAME", [learner, ...]; none if they were dropped
    own_acting: bool = False  # its policy chose by the rule's `acting`, and not by these weights alone

    @property
    def weights(self) -> Tensor:
        if not self.arrays:
            raise SettingError("this run had keep_values=False, so it has no weights")
        return self.arrays["weights"]

    @property
    def is_table(self) -> bool:
        return isinstance(self.settings.features, Table)

    def find(self, learners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these learners of the result are in this variant, and their rows here."""
        numbers = self.grid.numbers  # they ascend
        rows = np.searchsorted(numbers, learners).clip(max=len(numbers) - 1)
        found = np.flatnonzero(numbers[rows] == learners)
        return found, rows[found]

    def values(self) -> Tensor:
        if self.is_table:
            return self.weights
        if self._env().n_observations is None:
            raise SettingError(
                "env has no n_observations, so its values cannot be listed: "
                "use predict(obs), or td.gym.policy(result) to act"
            )
        return self.predict(torch.arange(self._env().n_observations))

    def predict(self, obs: Tensor) -> Tensor:
        self._require_features()
        return predict(self.grid, self.settings, self.weights, obs.to(self.weights.device))

    def has_greedy_return(self) -> bool:
        if not (self.n_actions and self.arrays and isinstance(self.settings.features, Features)):
            return False
        env = self.grid.pick(self.settings, 0).env
        return isinstance(env, Environment) and (type(env).model is Racetrack.model or env.model() is not None)

    def greedy_returns(self, diverged: np.ndarray, report: Callable[[], None] = lambda: None) -> np.ndarray:
        """[return or chance of finishing, learner]. `report` is called often on the way."""
        from torchtd.exact.greedy import greedy_returns
        from torchtd.exact.model import task_of

        weights = self.weights

        def learnt(one: Components, learners: np.ndarray, obs: np.ndarray) -> np.ndarray:
            report()
            if self.is_table and weights.is_cpu:  # several times quicker
                values = weights.flatten(0, 1).numpy().take(learners * weights.shape[1] + obs, 0)
            else:
                where = (torch.from_numpy(numbers).to(weights.device) for numbers in (learners, obs))
                values = values_at(one.features, weights, *where).cpu().numpy()
            available = getattr(one.env, "available", None)
            return values if available is None else np.where(available.cpu().numpy()[obs], values, -np.inf)

        found, sound = np.full((2, self.grid.size), np.nan), np.flatnonzero(~diverged)
        for group in self.grid.groups(sound, ("env",), ("features",), ("max_episode_steps",)) if len(sound) else ():
            one = self.grid.pick(self.settings, int(sound[group[0]]))
            assert one.env is not None
            mdp, horizon = task_of(one.env, "greedy_return()"), time_limit(one.env, one.max_episode_steps)
            observed = functools.partial(learnt, one)
            found[:, sound[group]] = greedy_returns(mdp, observed, sound[group], horizon or GREEDY_HORIZON)
        return found

    def require_task(self) -> None:
        self._env()
        self._require_features()

    def _env(self) -> Environment:
        if not isinstance(self.settings.env, Environment):
            why = "comes from td.fit" if self.settings.env is None else "was loaded, and its env is not part of torchtd"
            raise SettingError(f"this needs the environment, but the result {why}")
        return self.settings.env

    def _require_features(self) -> None:
        if not isinstance(self.settings.features, Features):
            raise SettingError("this result was loaded, and its features are not part of torchtd: use its weights")
