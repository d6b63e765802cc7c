"""What a dataclass field holds, and how a flag's text becomes that."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from torchtd.cli.parser import number
from torchtd.cli.registry import ROLES, built_in
from torchtd.config.component import is_real
from torchtd.errors import SettingError

MAX_RANGE = 1_000_000
BOOLS = {"true": True, "false": False}
SCALARS = ("word", "bool", "int", "real", "text")  # the forms for which a list is a sweep


def form_of(field: dataclasses.Field[Any]) -> str:
    """One of SCALARS, a role such as "policy", "tuple", "dict" or "any"; by the annotation, or else the default."""
    if "choices" in field.metadata:
        return "word"
    annotation = getattr(field.type, "__name__", "") if isinstance(field.type, type) else str(field.type)
    words = set(re.findall(r"\w+", annotation)) | {kind.__name__ for kind in type(field.default).__mro__}
    for role, (_, base) in ROLES.items():
        if base.__name__ in words and role != "schedule":
            return role
    outer = set(re.findall(r"\w+", re.sub(r"\[.*\]", "", annotation))) | {type(field.default).__name__}
    if field.type is Any and "limits" not in field.metadata and not isinstance(field.default, str):
        return "any"  # such as a column that one number may stand for
    forms = {
        "dict": outer & {"dict", "Mapping"},
        "tuple": isinstance(field.default, tuple),
        "bool": "bool" in outer,
        "text": outer & {"str", "Path", "PathLike"},
        "real": "float" in outer or ("limits" in field.metadata and "int" not in outer),
        "int": "int" in outer,
    }
    found = next((form for form, holds in forms.items() if holds), None)
    return found or ("tuple" if outer & {"tuple", "list", "Sequence"} else "real" if is_real(field) else "any")


def from_text(form: str, text: str) -> Any:
    """The data that an experiment file would hold for a flag's text. A comma list is a list."""
    if form in ("text", *ROLES):
        return text
    if text.startswith(("[", "{")):
        try:
            data = json.loads(text)
        except ValueError as error:
            raise SettingError(f"{text!r} is not JSON: {error}") from None
        return tuple(data) if form in SCALARS and isinstance(data, list) else data  # one value, not a sweep
    if form == "real" and ":" in text:
        return text  # a schedule
    if form == "dict":
        pairs = [part.partition("=") for part in text.split(",") if part]
        if not all(sign for _, sign, _ in pairs):
            raise SettingError(f"{text!r} is not of the form KEY=VALUE,KEY=VALUE")
        return {key.strip() or key: guessed(value.strip()) for key, _, value in pairs}
    if form in ("int", "real", "tuple", "any") and re.search(r"\d,0\d", text):
        raise SettingError(f"a comma makes a list, so {text!r} is not one number: write 1000, or 0.05")
    values = [value for part in listed(text) for value in _values(form, part)]
    if form == "any" and any(isinstance(value, str) for value in values):
        return text
    if form == "any" and len(values) > 1:
        return {"sweep": values}
    return values[0] if len(values) == 1 and form != "tuple" else values


def listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def guessed(text: str) -> Any:
    try:
        return number(text)
    except SettingError:
        return (BOOLS | {"none": None}).get(text.lower(), text)


def _values(form: str, text: str) -> Sequence[Any]:
    """One value, or the whole numbers of a range such as 0..9."""
    if ends := re.fullmatch(r"(-?\d{1,18})\.\.(-?\d{1,18})", text):
        values = range(int(ends[1]), int(ends[2]) + 1)
        if not 0 < len(values) <= MAX_RANGE:
            raise SettingError(f"the range {text} must hold from 1 to {MAX_RANGE:,} numbers")
        return values
    value = text if form == "word" else guessed(text)
    is_schedule = form == "real" and text in built_in("schedule")
    if form in ("int", "real") and isinstance(value, str | bool) and not is_schedule:
        raise SettingError(f"{text!r} is not a number")
    return [value]


def shown(default: Any) -> str:
    """A default as a flag would give it."""
    if isinstance(default, tuple):
        return ",".join(map(shown, default))
    return str(default).lower() if isinstance(default, bool) else str(default)
