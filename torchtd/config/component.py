"""Settings: the fields of environments, rules and policies, their limits, and sweeps over them."""

import dataclasses
import functools
import inspect
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from torchtd.config.checks import check_choice, check_number
from torchtd.config.sweep import Setting, Sweep, changed, is_number, values_of
from torchtd.errors import SettingError

FieldPath = tuple[str | int, ...]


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


def is_real(field: dataclasses.Field[Any]) -> bool:
    """Whether a field holds real numbers even when it is given a whole one, as in `alpha=1`."""
    return "limits" in field.metadata or isinstance(field.default, float) or "float" in str(field.type)


def _takes_tensor(component: Component, field: dataclasses.Field[Any]) -> bool:
    """Whether each learner of a batch can have its own number here. A `__post_init__` may compute with a bare float."""
    declared = "limits" in field.metadata or "whole" in field.metadata
    return declared or (is_real(field) and type(component).__post_init__ is Component.__post_init__)


def sweeps_in(value: Any, path: FieldPath = (), takes_tensor: bool = False) -> Iterator[tuple[FieldPath, Sweep, bool]]:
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


def narrowed(value: Any, places: Mapping[FieldPath, int | Sequence[int] | Sweep], path: FieldPath = ()) -> Any:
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
    value: Any, replace: Callable[[FieldPath, Setting, bool], Any], path: FieldPath = (), real: bool = False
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


def require_single(component: Any, caller: str) -> None:
    """Refuse sweeps where one value of each setting is needed."""
    for path, _, _ in sweeps_in(component):
        raise SettingError(f"{caller} takes one value of {path[0] if path else 'each argument'}, not a sweep")
