"""What a run gives back."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchtd.envs.base import Environment, model_of
from torchtd.errors import SettingError
from torchtd.features import Features, Table
from torchtd.job import Settings
from torchtd.policies import EpsilonGreedy, Fixed, greedy
from torchtd.predicting import predict, values_at
from torchtd.sweep import Grid

if TYPE_CHECKING:
    import xarray

GREEDY_HORIZON = 1_000  # steps, where the task has no time limit


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Result:
    """The learners of one run. Every array starts with the swept axes and then `seed`, as `dims` lists them."""

    settings: Settings
    grid: Grid
    unit: str  # of the curves' axis: "step" or "episode"
    bin_ends: np.ndarray
    envs: int
    update: str
    engine: str
    n_actions: int  # 0 for state values
    curve_arrays: dict[str, np.ndarray]  # [learner, bin, ...]
    summary_arrays: dict[str, np.ndarray]  # [learner]
    stored_weights: Tensor | None
    extra: dict[str, Tensor]  # the rule's other arrays of weights, by name
    greedy_arrays: np.ndarray | None = None  # [return or chance of finishing, learner], once known
    # These are set by td.fit alone.
    visits: Tensor | None = None  # [dataset, state(, action)]
    states: list[Any] | None = None  # the label of each state
    actions: list[Any] | None = None

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}: {size}" for name, size in zip(self.dims, self.grid.shape, strict=True))
        return f"<Result of {self.settings.rule!r} ({axes}), curves {list(self.curve_arrays)}, {self.engine} engine>"

    @property
    def dims(self) -> tuple[str, ...]:
        return self.grid.dims

    @property
    def coords(self) -> dict[str, list[Any]]:
        return {name: list(values) for name, values, _ in self.grid.axes}

    @property
    def weights(self) -> Tensor:
        """[..., feature] or [..., feature, action]."""
        if self.stored_weights is None:
            raise SettingError("this run had keep_values=False, so it has no weights")
        return self.stored_weights

    @property
    def values(self) -> Tensor:
        """[..., state] or [..., state, action]."""
        if isinstance(self.settings.features, Table):
            return self.weights
        if self._env().n_observations is None:
            raise SettingError("env has no n_observations, so its values cannot be listed: use predict(obs)")
        return self.predict(torch.arange(self._env().n_observations))

    @functools.cached_property
    def curves(self) -> "xarray.Dataset":
        """Each recorded metric by learner and bin. A bin's coordinate is its last step or episode."""
        import xarray

        def labelled(name: str, curve: np.ndarray) -> Any:
            more = [f"{name}_{axis}" for axis in range(curve.ndim - 2)]
            return (*self.dims, self.unit, *more), curve.reshape(*self.grid.shape, *curve.shape[1:])

        curves = {name: labelled(name, curve) for name, curve in self.curve_arrays.items()}
        return xarray.Dataset(curves, self.coords | {self.unit: self.bin_ends})

    @functools.cached_property
    def summary(self) -> "xarray.Dataset":
        """For each learner: "steps" and "episodes" over all its environments, "diverged" and "stuck"."""
        import xarray

        return xarray.Dataset({name: self.label(column) for name, column in self.summary_arrays.items()})

    def label(self, by_learner: np.ndarray | Tensor) -> "xarray.DataArray":
        """Put the result's axes on an array with one number for each learner."""
        import xarray

        numbers = by_learner.cpu().numpy() if isinstance(by_learner, Tensor) else by_learner
        return xarray.DataArray(numbers.reshape(self.grid.shape), self.coords, self.dims)

    def greedy_return(self) -> "xarray.DataArray":
        """The expected undiscounted return of acting greedily, with ties uniform. It is NaN for a diverged learner.

        An episode is cut at the time limit, or else at 1,000 steps. The coordinate "finished" is the chance that it
        terminates by then.
        """
        returns, finished = self._greedy()
        return self.label(returns).assign_coords(finished=self.label(finished)).rename("greedy_return")

    def policy(self, **coordinates: Any) -> Fixed:
        """The greedy policy of the learner at these coordinates, such as `alpha=0.1, seed=3`, with ties uniform."""
        self._require_actions("policy()")
        learner = self.grid.find(coordinates)
        if self.summary_arrays["diverged"][learner]:
            raise SettingError(f"the learner at {coordinates} diverged, so it has no greedy policy")
        values = self._by_learner(self.values)[learner].cpu()
        if self.visits is not None:
            values = torch.where(logged_actions(self.visits[learner % len(self.visits)]), values, -torch.inf)
        return EpsilonGreedy(0).fixed(values)

    def predict(self, obs: Any) -> Tensor:
        """Every learner's values for a batch of observations: [..., observation(, action)].

        One number gives no observation axis. A result of `td.fit` takes the log's own labels.
        """
        if not isinstance(self.settings.features, Features):
            raise SettingError("this result was loaded, and its features are not part of torchtd: use its weights")
        if self.states is not None:
            obs = self._state_numbers(obs)
        obs = torch.as_tensor(obs, device=self.weights.device)
        values = predict(self.grid, self.settings, self._by_learner(self.weights), torch.atleast_1d(obs))
        return values.reshape(*self.grid.shape, *values.shape[1 if obs.dim() else 2 :])

    def drop_weights(self) -> None:
        """Free the weights, after computing the greedy returns where the environment allows."""
        if self.has_greedy_return():
            self._greedy()
        self.stored_weights, self.extra = None, {}

    def has_greedy_return(self) -> bool:
        if self.greedy_arrays is not None:
            return True
        env = self.grid.pick(self.settings, 0).env
        has_weights = (
            self.n_actions > 0 and self.stored_weights is not None and isinstance(self.settings.features, Features)
        )
        return has_weights and isinstance(env, Environment) and env.model() is not None

    def _greedy(self) -> np.ndarray:
        if self.greedy_arrays is not None:
            return self.greedy_arrays
        self._require_actions("greedy_return()")
        self._env()
        from torchtd.exact.greedy import greedy_returns

        weights = self._by_learner(self.weights).cpu()

        def best(features: Features, learners: np.ndarray, obs: np.ndarray) -> np.ndarray:
            return greedy(values_at(features, weights, torch.from_numpy(learners), torch.from_numpy(obs))).numpy()

        found = np.full((2, self.grid.size), np.nan)
        sound = np.flatnonzero(~self.summary_arrays["diverged"])
        for group in self.grid.groups(sound, ("env",), ("features",), ("max_episode_steps",)) if len(sound) else ():
            one = self.grid.pick(self.settings, int(sound[group[0]]))
            assert one.env is not None
            mdp, horizon = model_of(one.env, "greedy_return()"), int(one.max_episode_steps or GREEDY_HORIZON)
            found[:, sound[group]] = greedy_returns(mdp, functools.partial(best, one.features), sound[group], horizon)
        self.greedy_arrays = found
        return found

    def _by_learner(self, array: Tensor) -> Tensor:
        return array.flatten(0, len(self.dims) - 1)

    def _env(self) -> Environment:
        if not isinstance(self.settings.env, Environment):
            why = "comes from td.fit" if self.settings.env is None else "was loaded, and its env is not part of torchtd"
            raise SettingError(f"this needs the environment, but the result {why}")
        return self.settings.env

    def _require_actions(self, caller: str) -> None:
        if not self.n_actions:
            raise SettingError(f"{caller} needs action values, but this run learnt state values")

    def _state_numbers(self, labels: Any) -> Any:
        numbers = {label: number for number, label in enumerate(self.states or ())}
        labels = labels.tolist() if hasattr(labels, "tolist") else labels

        def number(label: Any) -> int:
            for key in label, str(label):  # a label that JSON cannot hold is saved as text
                if key in numbers:
                    return numbers[key]
            raise SettingError(f"state {label!r} is not in the recorded episodes")

        return [number(label) for label in labels] if isinstance(labels, list | range) else number(labels)


def logged_actions(visits: Tensor) -> Tensor:
    """The actions that were logged in each state; all of them where none was, since all still hold `init`."""
    return (visits > 0) | (visits.sum(-1, keepdim=True) == 0)
