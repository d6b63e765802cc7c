"""Settings: the fields of environments, rules and policies, their limits, and sweeps over them."""

import copy
import dataclasses
import functools
import inspect
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from torchtd.errors import SettingError

# A number, a Sweep or a Schedule as the user passes it; a tensor with one entry an environment inside a step.
Setting = Any
Path = tuple[str | int, ...]
C = TypeVar("C")


class Sweep:
    """The values of one setting to try. Every sweep in a call becomes an axis of the result.

    The values may be numbers, words or whole components. The keys of a dict label them. Sweeps that name the same
    axis with `along` move together, and are not crossed.
    """

    def __init__(self, values: Iterable[Any] | Mapping[Any, Any], along: str | None = None) -> None:
        self.labels = tuple(map(plain, values)) if isinstance(values, Mapping) else None
        values = values.values() if isinstance(values, Mapping) else values
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise SettingError(f"Sweep takes a list or a dict of values, got {values!r}")
        if along is not None and not (isinstance(along, str) and along.isidentifier()):
            raise SettingError(f"along must be a name for the axis, such as 'trial'; got {along!r}")
        self.values, self.along = tuple(map(plain, values)), along
        self.numeric = all(map(is_number, self.values))
        if not self.numeric and any(isinstance(value, Sweep) for value in self.values):
            raise SettingError("a Sweep cannot be one of a Sweep's values: join their lists")

    def __repr__(self) -> str:
        shown = [repr(value) for value in self.values]
        shown = [f"{label!r}: {text}" for label, text in zip(self.labels, shown, strict=True)] if self.labels else shown
        listed = ", ".join(shown if len(shown) <= 8 else [*shown[:3], "...", shown[-1]])
        along = f", along={self.along!r}" if self.along else ""
        return f"Sweep({{{listed}}}{along})" if self.labels else f"Sweep([{listed}]{along})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sweep):
            return False
        return same((self.values, self.labels, self.along), (other.values, other.labels, other.along))

    def __hash__(self) -> int:
        return hash(self.values)

    def subset(self, places: Sequence[int]) -> "Sweep":
        values, labels = (listed and tuple(listed[place] for place in places) for listed in (self.values, self.labels))
        return changed(Sweep(values or (), self.along), {"labels": labels})


def plain(value: Any) -> Any:
    """The Python number or string in a scalar of NumPy, torch or xarray."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def same(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except (ValueError, RuntimeError):  # they hold different arrays
        return False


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


def _deferrable(post_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(post_init)
    def unless_deferred(self: "Component", *arguments: Any) -> None:
        if not is_deferred(self):
            post_init(self, *arguments)

    unless_deferred.deferrable = True  # type: ignore[attr-defined]
    return unless_deferred


@dataclasses.dataclass(frozen=True)
class Component:
    """A frozen dataclass whose fields are checked as it is made.

    While it holds a sweep that cannot become a tensor, it only stands for its variants, and `__post_init__` waits
    until each of them is made.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls.__post_init__, "deferrable"):
            cls.__post_init__ = _deferrable(cls.__post_init__)  # type: ignore[method-assign]
        if show := vars(cls).get("__repr__"):  # it may read what `__post_init__` computes
            cls.__repr__ = lambda self: call_text(self) if is_deferred(self) else show(self)  # type: ignore

    @_deferrable
    def __post_init__(self) -> None:
        for field in given_fields(self):
            value = getattr(self, field.name)
            _refuse_ignored_default(type(self), field)
            if "choices" in field.metadata:
                check_choice(field.name, value, field.metadata["choices"])
            elif "limits" in field.metadata and not (value is None and field.default is None):
                for part in value if isinstance(value, tuple) and isinstance(field.default, tuple) else [value]:
                    check_number(field.name, part, *field.metadata["limits"])
            elif isinstance(value, Sweep):
                check_number(field.name, value)


def _refuse_ignored_default(kind: type, field: dataclasses.Field[Any]) -> None:
    owner = next((base for base in kind.__mro__ if field.name in vars(base)), None)
    if owner is None or field.default is dataclasses.MISSING or vars(owner)[field.name] is field.default:
        return
    if "__dataclass_fields__" not in vars(owner) or field.name not in inspect.get_annotations(owner):
        raise SettingError(
            f"{owner.__name__}.{field.name} would be ignored: to change a field's default, "
            "annotate it, and put @dataclass(frozen=True) on the class"
        )


class Varying(Component):
    """A setting that changes during a run."""

    def extremes(self) -> Sequence[Setting]:
        """The settings between which it stays."""
        raise NotImplementedError


def is_number(value: object) -> bool:
    return type(value) in (int, float) or (isinstance(value, Real) and not isinstance(value, bool))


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
    if len(set(values)) < len(values) and not value.along:
        raise SettingError(f"{name} repeats a value in its sweep: {value!r}")


def check_count(name: str, value: Any, high: int, low: int = 1) -> int:
    """Return `value` as an int. Whole floats such as 1e6 count."""
    if isinstance(value, Sweep):
        raise SettingError(f"{name} cannot be swept")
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


def _takes_tensor(component: Component, field: dataclasses.Field[Any]) -> bool:
    """Whether each learner of a batch can have its own number here. A `__post_init__` may compute with a bare float."""
    declared = "limits" in field.metadata or "whole" in field.metadata
    return declared or (is_real(field) and type(component).__post_init__ is Component.__post_init__)


def sweeps_in(value: Any, path: Path = (), takes_tensor: bool = False) -> Iterator[tuple[Path, Sweep, bool]]:
    """Each sweep in `value`, with its path and whether it splits the learners into batches of their own."""
    if isinstance(value, Sweep):
        yield path, value, not (takes_tensor and value.numeric)
        for option in () if value.numeric else value.values:
            yield from sweeps_in(option, path, takes_tensor)
    elif isinstance(value, Component):
        for field in given_fields(value):
            yield from sweeps_in(getattr(value, field.name), (*path, field.name), _takes_tensor(value, field))
    elif type(value) is tuple:
        for place, part in enumerate(value):
            yield from sweeps_in(part, (*path, place), takes_tensor)


def is_deferred(component: Component) -> bool:
    return any(splits for _, _, splits in sweeps_in(component))


def narrowed(value: Any, places: Mapping[Path, int | Sequence[int] | Sweep], path: Path = ()) -> Any:
    """`value` with the sweep at each of these paths cut down to one of its values or a list of them, or replaced."""
    if not any(swept[: len(path)] == path for swept in places):
        return value
    if isinstance(value, Sweep):
        chosen = places.get(path, range(len(value.values)))
        if not isinstance(chosen, Sequence | Sweep):
            return narrowed(value.values[chosen], places, path)
        sweep = chosen if isinstance(chosen, Sweep) else value.subset(chosen)
        return changed(sweep, {"values": tuple(narrowed(option, places, path) for option in sweep.values)})
    if isinstance(value, Component):
        fields = {f.name: narrowed(getattr(value, f.name), places, (*path, f.name)) for f in given_fields(value)}
        return type(value)(**fields) if is_deferred(value) else changed(value, fields)
    if type(value) is tuple:
        return tuple(narrowed(part, places, (*path, place)) for place, part in enumerate(value))
    return value


def call_text(component: Component, names: Iterable[str] | None = None) -> str:
    """The component as a call with these of its fields, or with all."""
    names = [field.name for field in given_fields(component)] if names is None else names
    shown = (f"{name}={textwrap.shorten(text_of(getattr(component, name)), 60, placeholder='...')}" for name in names)
    return f"{type(component).__name__}({', '.join(shown)})"


def text_of(value: Any) -> str:
    return getattr(value, "__name__", None) or str(value)


def replace_settings(
    value: Any, replace: Callable[[Path, Setting, bool], Any], path: Path = (), real: bool = False
) -> Any:
    """Copy a component, with `replace(path, value, is_real)` in place of each real number and each sweep in it."""
    if isinstance(value, Component):
        fields = ((field.name, is_real(field)) for field in given_fields(value))
        return changed(value, {n: replace_settings(getattr(value, n), replace, (*path, n), r) for n, r in fields})
    if type(value) is tuple and (real or any(isinstance(part, Sweep) for part in value)):
        return tuple(replace_settings(part, replace, (*path, place), real) for place, part in enumerate(value))
    if isinstance(value, Sweep) or is_number(value):
        real = real or not all(isinstance(number, Integral) for number in values_of(value))
        if real or isinstance(value, Sweep):
            return replace(path, value, real)
    return value


def changed(component: C, attributes: dict[str, Any]) -> C:
    """Copy a frozen component with new attributes, unchecked, so that they may be tensors."""
    duplicate = copy.copy(component)
    vars(duplicate).update(attributes)
    return duplicate


def require_single(component: Any, caller: str) -> None:
    """Refuse sweeps where one value of each setting is needed."""
    for path, _, _ in sweeps_in(component):
        raise SettingError(f"{caller} takes one value of {path[0] if path else 'each argument'}, not a sweep")
