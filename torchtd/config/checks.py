"""Checks of one argument, whose errors name it."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from torchtd.config.sweep import Setting, Sweep, Varying, is_number, plain, values_of
from torchtd.errors import SettingError


def check_number(name: str, value: Setting, low: float = -math.inf, high: float = math.inf) -> None:
    if isinstance(value, Varying):
        for extreme in value.extremes():
            check_number(name, extreme, low, high)
        return
    values = values_of(value)
    if not values:
        raise SettingError(f"{name} is an empty sweep: give it at least one value")
    for number in values:
        try:
            finite = is_number(number) and math.isfinite(number)
        except OverflowError:  # a whole number beyond any float
            finite = False
        if not finite:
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


def check_seed(name: str, seed: Any) -> int:
    return check_count(name, seed, 2**63 - 1, low=0)


def check_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text is refused, since "no" is true to Python."""
    if not isinstance(plain(value), Integral) or plain(value) not in (0, 1):
        raise SettingError(f"{name} must be True or False, got {value!r}")
    return bool(value)
