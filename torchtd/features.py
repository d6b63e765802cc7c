"""Feature maps: which weights an observation switches on."""

import dataclasses

from torch import Tensor

from torchtd.errors import SettingError
from torchtd.primitives import in_range
from torchtd.settings import Component


@dataclasses.dataclass(frozen=True)
class Features(Component):
    """Sparse binary features. A value is the sum of the weights of the active features."""

    def count(self, n_observations: int | None) -> int:
        """The number of features, given the environment's `n_observations`."""
        raise NotImplementedError

    def active(self, obs: Tensor) -> Tensor:
        """The active features of each observation, as whole numbers of shape [env, k]. Repeats add up."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Table(Features):
    """One weight for each observation."""

    def count(self, n_observations: int | None) -> int:
        if n_observations is None:
            raise SettingError("features=Table() needs an env with n_observations, the number of its observations")
        return n_observations

    def active(self, obs: Tensor) -> Tensor:
        if obs.dim() != 1 or obs.is_floating_point():
            raise SettingError(
                f"features=Table() needs one whole number as each observation, got {obs.dtype} of shape "
                f"{['env', *obs.shape[1:]]}: define the env's observation(state)"
            )
        return obs[:, None]


def encode(features: Features, obs: Tensor, count: int) -> Tensor:
    """The active features, checked, so that a bad observation is an error and never a stray write."""
    what = "an observation of the env" if isinstance(features, Table) else "an active feature"
    return in_range(features.active(obs.clone()).long(), count, what)
