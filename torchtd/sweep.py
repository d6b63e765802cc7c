"""The grid of learners: every swept setting crossed with the seeds."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchtd.errors import SettingError
from torchtd.settings import Component, Path, Setting, Sweep, changed, check_count, is_number, replace_settings
from torchtd.state import State

C = TypeVar("C", bound=Component)

MAX_SEEDS = 2**40
RESERVED = {"seed", "dataset", "step", "episode", "state", "action"}


class Axis(NamedTuple):
    name: str
    values: Sequence[Any]
    path: Path = ()  # of the swept setting


def check_seed(name: str, seed: Any) -> int:
    return check_count(name, seed, 2**63 - 1, low=0)


def seed_axis(seeds: Any) -> Axis:
    if isinstance(seeds, Sweep):
        seeds = seeds.values
    seeds = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        return Axis("seed", range(check_count("seeds", seeds, MAX_SEEDS)))
    listed = [check_seed("each of seeds", seed) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise SettingError("seeds must be a count, or a list of one or more different seeds")
    return Axis("seed", listed)


class Grid:
    """Learners are numbered in row-major order over the swept axes and then the seeds or datasets."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = list(axes)
        self._paths = [axis.path for axis in self.axes[:-1]]
        self.dims = tuple(axis.name for axis in self.axes)
        self.shape = tuple(len(axis.values) for axis in self.axes)
        self.size = math.prod(self.shape)

    @classmethod
    def over(cls, settings: Component, repeats: Axis) -> "Grid":
        sweeps: dict[Path, Sweep] = {}

        def collect(path: Path, value: Setting, real: bool) -> None:
            if isinstance(value, Sweep):
                sweeps[path] = value

        replace_settings(settings, collect)
        names = _axis_names(list(sweeps))
        return cls(
            [*(Axis(name, sweeps[path].values, path) for name, path in zip(names, sweeps, strict=True)), repeats]
        )

    def places(self, axis: int, learners: np.ndarray) -> np.ndarray:
        """Where each of the numbered learners lies along an axis."""
        return learners // math.prod(self.shape[axis:][1:]) % self.shape[axis]

    def seeds(self, learners: np.ndarray) -> np.ndarray:
        places, (name, values, _) = self.places(-1, learners), self.axes[-1]
        if name != "seed":
            return np.zeros_like(places)  # a dataset's result must not depend on which others are there
        return places if isinstance(values, range) else np.asarray(values)[places]

    def bind(self, settings: C, learners: np.ndarray, state: State) -> C:
        """Turn every setting into a tensor of `state`, swept or not, so that one kernel serves all their values."""

        def column(path: Path, value: Setting, real: bool) -> Tensor:
            if isinstance(value, Sweep):
                value = np.asarray(value.values)[self.places(self._paths.index(path), learners)].repeat(state.envs)
            return state.setting(str(path[-1]), value, state.dtype if real else torch.int64)

        return replace_settings(on_device(settings, state.dtype, state.device), column)

    def pick(self, settings: C, learner: int) -> C:
        """One learner's settings, as plain numbers."""
        places = dict(zip(self._paths, np.unravel_index(learner, self.shape), strict=False))
        return replace_settings(
            settings, lambda path, value, _: value.values[places[path]] if path in places else value
        )

    def groups(self, learners: np.ndarray, *prefixes: Path) -> Iterator[np.ndarray]:
        """Split `learners` into those that agree on every setting under `prefixes`; yield their positions."""
        key = np.zeros(len(learners), np.int64)
        for axis, path in enumerate(self._paths):
            if any(path[: len(prefix)] == prefix for prefix in prefixes):
                key = key * self.shape[axis] + self.places(axis, learners)
        order = np.argsort(key, kind="stable")
        yield from np.split(order, np.flatnonzero(np.diff(key[order])) + 1)

    def coordinates(self, learner: int) -> dict[str, Any]:
        places = np.unravel_index(learner, self.shape)
        return {axis.name: axis.values[int(place)] for axis, place in zip(self.axes, places, strict=True)}

    def find(self, coordinates: dict[str, Any]) -> int:
        """The number of the learner at `coordinates`. An axis with one value may be left out."""
        for name in coordinates.keys() - set(self.dims):
            raise SettingError(f"{name} is not an axis of this result, whose axes are {', '.join(self.dims)}")
        places = []
        for name, values, _ in self.axes:
            if name not in coordinates and len(values) > 1:
                raise SettingError(f"choose one learner: {name} has {len(values)} values, such as {name}={values[0]!r}")
            wanted = coordinates.get(name, values[0])
            places.append(_place(name, wanted, values))
        return int(np.ravel_multi_index(places, self.shape))


def _place(name: str, wanted: Any, values: Sequence[Any]) -> int:
    if wanted in values:
        return values.index(wanted)
    if isinstance(wanted, float) and all(map(is_number, values)):  # 0.3 finds the 0.30000000000000004 of a linspace
        nearest = int(np.abs(np.array(values) - wanted).argmin())
        if math.isclose(values[nearest], wanted, rel_tol=1e-6):
            return nearest
    raise SettingError(f"{name}={wanted!r} was not run; its values start {list(values[:10])}")


def on_device(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Copy a component with the tensors that it holds on `device`, and the real ones in `dtype`."""
    if isinstance(value, Tensor):
        return value.detach().to(dtype if value.is_floating_point() else value.dtype).to(device)
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        return changed(value, {name: on_device(part, dtype, device) for name, part in vars(value).items()})
    return value


def repeated(component: C, count: int, dtype: torch.dtype, device: torch.device) -> C:
    """Give a component without sweeps the form that it has in a step of `count` environments."""

    def column(path: Path, value: Setting, real: bool) -> Tensor:
        return torch.full((count,), float(value), dtype=dtype, device=device)

    return replace_settings(on_device(component, dtype, device), column)


def _axis_names(paths: list[Path]) -> list[str]:
    """Name an axis after its field, and also after its argument where that alone would be ambiguous."""
    short = ["_".join(map(str, path[1:] or path)) for path in paths]
    taken = Counter([*short, *RESERVED])
    return [name if taken[name] == 1 else "_".join(map(str, path)) for name, path in zip(short, paths, strict=True)]
