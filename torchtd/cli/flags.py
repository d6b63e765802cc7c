"""Flags derived from the fields of environments, rules and policies."""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torchtd as td
from torchtd.cli.parsing import Parser, number, numbers
from torchtd.settings import given_fields, is_real

ENVS = {"racetrack": td.envs.Racetrack, "random-walk": td.envs.RandomWalk}
RULES = {"td": td.TD, "monte-carlo": td.MonteCarlo, "sarsa": td.Sarsa, "q-learning": td.QLearning}
SCHEDULES = {"linear": td.LinearDecay, "inverse": td.InverseDecay, "exponential": td.ExponentialDecay}


def sweepable(text: str) -> Any:
    """A number, a comma list for a sweep, or a schedule such as linear:1:0.05:episodes=1000."""
    if ":" not in text:
        values = numbers(text)
        return values[0] if len(values) == 1 else td.Sweep(values)
    kind, *ends, scale = text.split(":")
    unit, _, length = scale.partition("=")
    if kind not in SCHEDULES or len(ends) != 2 or unit not in ("steps", "episodes"):
        raise argparse.ArgumentTypeError(f"a schedule is {'|'.join(SCHEDULES)}:START:END:steps=N or ...:episodes=N")
    try:
        return SCHEDULES[kind](*map(sweepable, ends), **{unit: sweepable(length)})
    except td.SettingError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_choice(parser: Parser, name: str, kinds: Mapping[str, Any], argv: Sequence[str]) -> None:
    """Add a positional argument that names a class, and a flag for each field of the class that `argv` names."""
    parser.add_argument(name, choices=kinds, metavar=name.upper(), help=", ".join(kinds))
    for word in [word for word in argv if word in kinds][:1]:
        add_fields(parser.add_argument_group(word), kinds[word])


def add_fields(group: Any, kind: type) -> None:
    for field in given_fields(kind):
        default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        text = field.metadata.get("help", "") + ("" if default is None else f" (default: {default})")
        group.add_argument(f"--{field.name.replace('_', '-')}", help=text, **_reader(field))


def build(kind: type, arguments: dict[str, Any]) -> Any:
    """Make an instance from the arguments that are its fields, and take them out."""
    return kind(**{field.name: arguments.pop(field.name) for field in given_fields(kind) if field.name in arguments})


def _reader(field: dataclasses.Field[Any]) -> dict[str, Any]:
    if "choices" in field.metadata:
        return {"choices": field.metadata["choices"]}
    if isinstance(field.default, tuple):
        return {"type": lambda text: tuple(numbers(text)), "metavar": "X,Y"}
    return {"type": sweepable, "metavar": "X"} if is_real(field) else {"type": number, "metavar": "N"}
