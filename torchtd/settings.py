"""Settings: the numeric fields of environments, rules and policies, their limits, and sweeps over them."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from torchtd.errors import SettingError

# A number, a Sweep or a Schedule as the user passes it; a tensor with one entry an environment inside a step.
Setting = Any
Path = tuple[str | int, ...]
C = TypeVar("C")


class Sweep:
    """The values of one setting to try. Every sweep in a call becomes an axis of the result."""

    def __init__(self, values: Iterable[Any]) -> None:
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise SettingError(f"Sweep takes a list of numbers, got {values!r}")
        self.values = tuple(value.item() if getattr(value, "ndim", None) == 0 else value for value in values)

    def __repr__(self) -> str:
        shown = [repr(value) for value in self.values]
        return f"Sweep([{', '.join(shown if len(shown) <= 8 else [*shown[:3], '...', shown[-1]])}])"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sweep) and self.values == other.values

    def __hash__(self) -> int:
        return hash(self.values)


def setting(default: Any, *, low: float = -math.inf, high: float = math.inf, help: str = "") -> Any:
    """Declare a numeric dataclass field with its limits and its help on the command line."""
    return dataclasses.field(default=default, metadata={"limits": (low, high), "help": help})


def choice(default: str, *others: str, help: str = "") -> Any:
    """Declare a dataclass field that takes one of a few words."""
    return dataclasses.field(default=default, metadata={"choices": (default, *others), "help": help})


def derived() -> Any:
    """Declare a dataclass field that `__post_init__` computes."""
    return dataclasses.field(init=False, repr=False, compare=False)


def given_fields(component: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(component) if field.init]


@dataclasses.dataclass(frozen=True)
class Component:
    """A frozen dataclass whose fields are checked as it is made."""

    def __post_init__(self) -> None:
        for field in given_fields(self):
            value = getattr(self, field.name)
            if "choices" in field.metadata:
                check_choice(field.name, value, field.metadata["choices"])
            elif "limits" in field.metadata and not (value is None and field.default is None):
                for part in value if isinstance(value, tuple) and isinstance(field.default, tuple) else [value]:
                    check_number(field.name, part, *field.metadata["limits"])
            elif isinstance(value, Sweep):
                check_number(field.name, value)


class Varying(Component):
    """A setting that changes during a run."""

    def extremes(self) -> Sequence[Setting]:
        """The settings between which it stays."""
        raise NotImplementedError


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def values_of(value: Setting) -> tuple[Any, ...]:
    """Every value that a setting takes across a sweep."""
    return value.values if isinstance(value, Sweep) else (value,)


def check_number(name: str, value: Setting, low: float = -math.inf, high: float = math.inf) -> None:
    if isinstance(value, Varying):
        for extreme in value.extremes():
            check_number(name, extreme, low, high)
        return
    values = values_of(value)
    if not values:
        raise SettingError(f"{name} is an empty sweep: give it at least one value")
    for number in values:
        if not is_number(number) or not math.isfinite(number):
            hint = f"; to try several values, pass Sweep({number!r})" if isinstance(number, list) else ""
            raise SettingError(f"{name} must be a finite number, got {number!r}{hint}")
        if not low <= number <= high:
            limits = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
            raise SettingError(f"{name} must be {limits}, got {number:g}")
    if len(set(values)) < len(values):
        raise SettingError(f"{name} repeats a value in its sweep: {value!r}")


def check_count(name: str, value: Any, high: int, low: int = 1) -> int:
    """Return `value` as an int. Whole floats such as 1e6 count."""
    if isinstance(value, Sweep):
        raise SettingError(f"{name} cannot be swept, because it changes the shape of the batch")
    whole = is_number(value) and (isinstance(value, Integral) or float(value).is_integer())
    if not whole or not low <= value <= high:
        raise SettingError(f"{name} must be a whole number from {low} to {high:,}, got {value!r}")
    return int(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def check_kind(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        got = f"the class {value.__name__} itself" if isinstance(value, type) else type(value).__name__
        raise SettingError(f"{name} must be a td.{kind.__name__}, such as {example}; got {got}")


def is_real(field: dataclasses.Field[Any]) -> bool:
    """Whether a field holds real numbers even when it is given a whole one, as in `alpha=1`."""
    return "limits" in field.metadata or isinstance(field.default, float) or "float" in str(field.type)


def replace_settings(component: C, replace: Callable[[Path, Setting, bool], Any], path: Path = ()) -> C:
    """Copy `component`, with `replace(path, value, is_real)` in place of each real number and each sweep in it."""

    def visit(value: Any, path: Path, real: bool) -> Any:
        if isinstance(value, Component):
            return replace_settings(value, replace, path)
        if type(value) is tuple and (real or any(isinstance(part, Sweep) for part in value)):
            return tuple(visit(part, (*path, place), real) for place, part in enumerate(value))
        if isinstance(value, Sweep) or is_number(value):
            real = real or not all(isinstance(number, Integral) for number in values_of(value))
            if real or isinstance(value, Sweep):
                return replace(path, value, real)
        return value

    fields = given_fields(component)
    return changed(component, {f.name: visit(getattr(component, f.name), (*path, f.name), is_real(f)) for f in fields})


def changed(component: C, attributes: dict[str, Any]) -> C:
    """Copy a frozen component with new attributes, unchecked, so that they may be tensors."""
    duplicate = copy.copy(component)
    vars(duplicate).update(attributes)
    return duplicate


def require_single(component: Any, caller: str) -> None:
    """Refuse sweeps where one value of each setting is needed."""

    def refuse(path: Path, value: Setting, real: bool) -> Setting:
        if isinstance(value, Sweep):
            raise SettingError(f"{caller} takes one value of {path[0]}, not a sweep")
        return value

    replace_settings(component, refuse)
