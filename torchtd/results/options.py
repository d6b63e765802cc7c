"""The arguments of a training run that cannot be swept."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from torchtd.config.checks import check_choice, check_count
from torchtd.config.grid import Grid, Places
from torchtd.config.sweep import Sweep, is_number
from torchtd.engines import ENGINES
from torchtd.envs.base import MAX_STEPS
from torchtd.errors import SettingError
from torchtd.ops.devices import check_dtype
from torchtd.results.warm_start import Start
from torchtd.step.job import MAX_BINS

if TYPE_CHECKING:
    from torchtd.results.result import Result

MAX_ENVS = 2**24  # float32 counts the hits on one entry exactly up to here

Callback = Callable[["Result"], Any]


def budget_of(steps: Any, episodes: Any) -> tuple[str, int]:
    if (steps is None) == (episodes is None):
        raise SettingError("give a budget: either steps or episodes" + (", not both" if steps is not None else ""))
    unit = "step" if episodes is None else "episode"
    return unit, check_count(f"{unit}s", episodes if steps is None else steps, MAX_STEPS)


@dataclasses.dataclass
class Options:
    """Those that the result depends on, and that are saved with it."""

    unit: str
    budget: int
    envs: int
    update: str
    record: Any
    bins: int
    keep_values: bool
    engine: str
    device: Any  # its name; a saved run's, or a cluster's, may not be present here
    dtype: torch.dtype
    start: Start | None

    def __post_init__(self) -> None:
        for name in (name for name, value in vars(self).items() if isinstance(value, Sweep)):
            raise SettingError(f"{name} cannot be swept")
        check_choice("update", self.update, ("step", "episode"))
        check_choice("engine", self.engine, ENGINES)
        self.envs, self.bins = check_count("envs", self.envs, MAX_ENVS), check_count("bins", self.bins, MAX_BINS)
        self.dtype, self.keep_values = check_dtype(self.dtype), bool(self.keep_values)
        self.device = str(self.device) if isinstance(self.device, torch.device) else self.device
        self.record = list(self.record) if isinstance(self.record, Iterator | set) else self.record

    @property
    def can_extend(self) -> bool:
        """Whether a finished run is the start of a longer one. Environments that wait for each other's end are not."""
        return self.keep_values and (self.unit == "step" or self.envs == 1)

    def narrow(self, grid: Grid, places: Places) -> "Options":
        return dataclasses.replace(self, start=self.start and self.start.narrow(grid, places))

    def arguments(self) -> dict[str, Any]:
        rest = {name: value for name, value in vars(self).items() if name not in ("unit", "budget", "start")}
        return {f"{self.unit}s": self.budget, **rest}


@dataclasses.dataclass(frozen=True)
class Oversight:
    """Those that say where a run goes and how it is watched."""

    progress: bool | None = None
    callback: Callback | None = None
    client: Any = None
    checkpoint_every: float | None = None

    def checked(self, out: Any) -> "Oversight":
        every = self.checkpoint_every
        if every is not None and not (is_number(every) and every >= 0):
            raise SettingError(f"checkpoint_every must be a number of seconds, got {every!r}")
        if every is not None and out is None:
            raise SettingError("checkpoint_every needs out=, the folder to write the checkpoints in")
        if self.callback is not None and not callable(self.callback):
            raise SettingError(f"callback must be a function of a Result, got {self.callback!r}")
        if self.client is not None and not hasattr(self.client, "scheduler_info"):
            raise SettingError(f"client must be a dask.distributed.Client, got {self.client!r}")
        if self.client is not None and self.callback is not None:
            raise SettingError("callback cannot be used with client, since each shard goes at its own pace")
        return self
