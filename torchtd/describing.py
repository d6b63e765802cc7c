"""Settings as JSON and plain tensors, and back. Only torchtd's own classes are ever rebuilt, so no code is run."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd import envs, features, policies, rules, schedules
from torchtd.job import Settings
from torchtd.settings import Component, Sweep, given_fields

BUILT_IN = {
    name: kind
    for module in (envs, rules, policies, features, schedules)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Component)
} | {"Settings": Settings}


@dataclasses.dataclass(frozen=True, repr=False)
class Unloaded(Component):
    """Stands for a user's own class in a loaded result."""

    name: str
    fields: dict[str, Any]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.fields.items())})"


def is_built_in(component: Any) -> bool:
    return BUILT_IN.get(type(component).__name__) is type(component)


def describe(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Its arrays are added to `tensors`."""
    if isinstance(value, Component):
        name, fields = type(value).__name__, {field.name: getattr(value, field.name) for field in given_fields(value)}
        if isinstance(value, Unloaded):
            name, fields = value.name, value.fields
        described = {key: describe(part, tensors) for key, part in fields.items()}
        return {"class" if is_built_in(value) else "user class": name, "fields": described}
    if isinstance(value, Sweep):
        return {"sweep": describe(value.values, tensors)}
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        key = f"settings/{len(tensors)}"
        tensors[key] = value.detach().cpu().clone() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"tensor": key}
    if isinstance(value, tuple | list):
        return [describe(part, tensors) for part in value]
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, str | int | float) else str(value)


def rebuild(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return tuple(rebuild(part, tensors) for part in value)
    if not isinstance(value, dict):
        return value
    if "sweep" in value:
        return Sweep(value["sweep"])
    if "tensor" in value:
        return tensors[value["tensor"]]
    fields = {name: rebuild(part, tensors) for name, part in value["fields"].items()}
    return BUILT_IN[value["class"]](**fields) if "class" in value else Unloaded(value["user class"], fields)
