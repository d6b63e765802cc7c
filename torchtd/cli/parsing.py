"""An argument parser whose errors are one line, and the readers of its values."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from torchtd.errors import SettingError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(
            f"torchtd {command}".strip(),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message} (see {self.prog} --help)")

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        joined: list[str] = []
        for word in argv:  # argparse would take "-1,1" for a flag
            if joined and re.fullmatch(r"--[\w-]+", joined[-1]) and re.match(r"-[\d.]", word):
                joined[-1] += f"={word}"
            else:
                joined.append(word)
        return {name: value for name, value in vars(self.parse_args(joined)).items() if value is not None}


def number(text: str) -> int | float:
    for kind in int, float:
        try:
            return kind(text)
        except ValueError:
            pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def numbers(text: str) -> list[int | float]:
    return [number(part) for part in text.split(",") if part.strip()]
