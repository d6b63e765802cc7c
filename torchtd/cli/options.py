"""The other arguments of td.train and td.fit, as fields, so that they are flags and keys as the parts' fields are."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from torchtd.cli.components import Builder
from torchtd.cli.fields import guessed
from torchtd.config.checks import check_choice
from torchtd.config.component import choice, given_fields, setting
from torchtd.config.sweep import is_number
from torchtd.engines import ENGINES
from torchtd.run.metrics import METRICS


def option(default: Any, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help})


@dataclasses.dataclass(frozen=True)
class Learning:
    init: float = setting(0.0, help="first value of every weight")
    bins: int = option(100, "most points in a curve")
    engine: str = choice(*ENGINES)
    device: str = option("cpu", "such as cuda")
    dtype: str = choice("float32", "float64")


@dataclasses.dataclass(frozen=True)
class Training(Learning):
    steps: int | None = option(None, "budget of each environment, in steps")
    episodes: int | None = option(None, "budget of each environment, in episodes")
    seeds: tuple[int, ...] = option((1,), "a count, or a list such as 3,7 or 7,")
    envs: int = option(1, "environments that feed each learner")
    update: str = choice("step", "episode", help="when increments are applied")
    max_episode_steps: int | None = option(None, "time limit (default: the environment's)")
    record: tuple[str, ...] | None = option(None, f"curves, of {','.join(METRICS)}")
    keep_values: bool = option(True, "--no-keep-values saves curves and greedy returns only")


@dataclasses.dataclass(frozen=True)
class Fitting(Learning):
    update: str = choice("step", "episode", "batch", help="when increments are applied; batch repeats until it settles")


def keywords(kind: type, given: Mapping[str, Any], builder: Builder) -> dict[str, Any]:
    """The keyword arguments for those keys of `given` that are fields of `kind`."""
    values = builder.fields(kind, given, "")
    if isinstance(given.get("seeds"), str) and is_number(count := guessed(given["seeds"])):
        values["seeds"] = count
    for field in given_fields(kind):
        if "choices" in field.metadata and field.name in values:
            check_choice(field.name, values[field.name], field.metadata["choices"])
    if "dtype" in values:
        values["dtype"] = getattr(torch, values["dtype"])
    return values
