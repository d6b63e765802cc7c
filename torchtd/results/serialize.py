"""Settings as JSON and plain tensors, and back. Only torchtd's own classes are ever rebuilt, so no code is run."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd import envs, features, policies, rules, schedules
from torchtd.config.component import Component, given_fields
from torchtd.config.sweep import Sweep, changed, plain
from torchtd.errors import SettingError, warn
from torchtd.results.warm_start import Start

BUILT_IN: dict[str, type] = {
    name: kind
    for module in (envs, rules, policies, features, schedules)
    for name in getattr(module, "__all__", vars(module))
    if isinstance(kind := getattr(module, name), type) and issubclass(kind, Component)
} | {"Start": Start}
SETTINGS = "settings/"  # starts the name of each tensor that a setting holds
DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64)}


@dataclasses.dataclass(frozen=True, repr=False)
class Unloaded(Component):
    """Stands for a user's own class or function in a loaded result, or for a built-in class that holds one."""

    name: str
    fields: dict[str, Any] | None = None

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in (self.fields or {}).items())
        return self.name if self.fields is None else f"{self.name}({listed})"


def _fields(component: Component) -> dict[str, Any]:
    return {field.name: getattr(component, field.name) for field in given_fields(component)}


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def foreign(value: Any) -> Iterator[Any]:
    """All in `value` that cannot be rebuilt from its description."""
    if isinstance(value, Component) and BUILT_IN.get(type(value).__name__) is type(value):
        value = _fields(value)
    if isinstance(value, Sweep):
        value = () if value.numeric else value.values
    if isinstance(value, Mapping | tuple | list) or (isinstance(value, np.ndarray) and not _is_array(value)):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from foreign(part)
    elif not (
        _is_array(value) or isinstance(plain(value), str | int | float | range | torch.dtype | os.PathLike | None)
    ):
        yield value


def is_built_in(value: Any) -> bool:
    return not any(True for _ in foreign(value))


def require_loaded(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        for part in (part for part in foreign(value) if isinstance(part, Unloaded)):
            raise SettingError(f"{name} holds {part!r}, which a folder cannot rebuild: pass {name}= again")


class Describer:
    """Gives JSON for values, and collects their arrays in `tensors`."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[int, tuple[str, Any]] = {}  # by id, with the array itself so that the id stays its own

    def __call__(self, value: Any) -> Any:
        if _is_array(value) and value.ndim:
            return {"tensor" if isinstance(value, Tensor) else "array": self._key(value)}
        value = plain(value)
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Unloaded):
            return {"user's": value.name, "fields": value.fields and self.each(value.fields)}
        if isinstance(value, Component):
            return {
                "class" if is_built_in(value) else "user's": type(value).__name__,
                "fields": self.each(_fields(value)),
            }
        if isinstance(value, Sweep):
            return {"sweep": self(value.values), "labels": labels_json(value.labels), "along": value.along}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if isinstance(value, Mapping):
            return {"dict": self(list(value.items()))}
        if isinstance(value, tuple | list | np.ndarray):
            return [self(part) for part in value]
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return {"user's": getattr(value, "__name__", type(value).__name__), "fields": None}

    def each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in values.items()}

    def _key(self, array: Tensor | np.ndarray) -> str:
        key, _ = self._keys.setdefault(id(array), (f"{SETTINGS}{len(self._keys)}", array))
        if key not in self.tensors:
            self.tensors[key] = (
                array.detach().cpu().clone() if isinstance(array, Tensor) else torch.tensor(array.copy())
            )
        return key


class Rebuilder:
    """The values that a `Describer` with these tensors described."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._made: dict[str, Any] = {}

    def __call__(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self, value))
            case {"tensor": key}:
                return self.tensors[key]
            case {"array": key}:
                return self.tensors[key].numpy()
            case {"sweep": values, "labels": labels, "along": along}:
                return changed(Sweep(self(values), along), {"labels": self(labels)})
            case {"range": numbers}:
                return range(*numbers)
            case {"dict": items}:
                return dict(self(items))
            case {"dtype": name}:
                return DTYPES[name]
            case {"user's": name, "fields": fields}:
                return Unloaded(name, fields and self.each(fields))
            case dict():
                if (key := json.dumps(value)) not in self._made:  # variants share parts, which may be slow to make
                    self._made[key] = self._make(value["class"], self.each(value["fields"]))
                return self._made[key]
        return value

    def each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in values.items()}

    def _make(self, name: str, fields: dict[str, Any]) -> Any:
        try:
            return BUILT_IN[name](**fields)
        except SettingError as error:  # such as a file that it names and that is gone
            warn(f"{name} is loaded as a description only: {error}")
            return Unloaded(name, fields)


def labels_json(labels: Any) -> Any:
    """Labels that JSON cannot hold become text."""
    if isinstance(labels, range):
        return Describer()(labels)
    if isinstance(labels, tuple | list):
        return [labels_json(label) for label in labels]
    return plain(labels) if isinstance(plain(labels), str | int | float | None) else str(labels)


def alike(one: Any, other: Any) -> bool:
    """Whether two values have the same description, whichever of them could be rebuilt."""

    def described(value: Any) -> tuple[str, list[Any]]:
        describer = Describer()
        text = json.dumps(describer(value)).replace('"class":', '"user\'s":')
        return text, [tensor.numpy().tobytes() for tensor in describer.tensors.values()]

    return described(one) == described(other)
