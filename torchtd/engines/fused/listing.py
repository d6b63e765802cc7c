"""Prints the output of each stage that the environment variable TORCHTD_SHOW names."""

import os
import sys
from collections.abc import Callable
from enum import StrEnum, auto

from torchtd.errors import SettingError


class Stage(StrEnum):
    TAPE = auto()
    PROGRAM = auto()
    PHASES = auto()
    GRAPH = auto()
    LOOPS = auto()
    LLVM = auto()
    OPTIMISED = auto()
    ASSEMBLY = auto()


def wanted() -> list[Stage]:
    names = os.environ.get("TORCHTD_SHOW", "").replace(",", " ").split()
    if names == ["all"]:
        return list(Stage)
    try:
        return [Stage(name) for name in names]
    except ValueError:
        raise SettingError(f"TORCHTD_SHOW is {','.join(names)}: give 'all', or some of {','.join(Stage)}") from None


def show(stage: Stage, text: Callable[[], str]) -> None:
    if stage in wanted():
        print(f"==== {stage} ====\n{text()}", file=sys.stderr)
