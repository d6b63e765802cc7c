"""An argument parser whose errors are one line, and that says what a misspelt word may have meant."""

import argparse
import difflib
import re
from collections.abc import Collection, Iterable, Sequence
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
        self.hints: dict[str, str] = {}  # what to say of a flag that this parser lacks

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message} (see {self.prog} --help)")

    def has(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        joined: list[str] = []
        for word in argv:  # argparse would take "-1,1" for a flag
            if joined and re.fullmatch(r"--[\w-]+", joined[-1]) and re.match(r"-[\d.]", word):
                joined[-1] += f"={word}"
            else:
                joined.append(word)
        flags = [word.partition("=")[0] for word in joined if re.match(r"--\w", word)]
        for flag in (flag for flag in flags if not self.has(flag) and not {"-h", "--help"} & set(joined)):
            guess = suggestion(flag, self._option_string_actions, listing=False)
            plural = self.has(f"{flag}s")  # --seed is far more often meant as --seeds than as a field
            hint = (
                f"is not a flag; {guess}".removesuffix("; ") if plural or flag not in self.hints else self.hints[flag]
            )
            self.error(f"{flag} {hint}")
        return {name: value for name, value in vars(self.parse_args(joined)).items() if value is not None}

    def peek(self, argv: Sequence[str]) -> dict[str, str]:
        """A first reading, before every flag is known: the positional arguments, and the word after each flag."""
        places, flag = [action.dest for action in self._actions if not action.option_strings], None
        found: dict[str, str] = {}
        for word in argv:
            if word.startswith("--") or word == "-h":
                name, joined, value = word.partition("=")
                is_switch = self._option_string_actions[name].nargs == 0 if self.has(name) else name.startswith("--no-")
                found |= {name[2:]: value} if joined else {}
                flag = None if joined or is_switch else name[2:]
            elif flag or places:
                found[flag or places.pop(0)], flag = word, None
        return found


def number(text: str) -> int | float:
    for kind in int, float:
        try:
            return kind(text)
        except ValueError:
            pass
    raise SettingError(f"{text!r} is not a number")


def suggestion(word: str, known: Collection[str], listing: bool = True) -> str:
    aliases = {"lambda": "lam", "lr": "alpha", "learning_rate": "alpha", "discount": "gamma", "eps": "epsilon"}
    bare = word.lstrip("-")
    word = word.removesuffix(bare) + aliases.get(bare.lower().replace("-", "_"), bare)
    for close in difflib.get_close_matches(word, known, 1, 0.7) or difflib.get_close_matches(
        word.lower(), known, 1, 0.7
    ):
        return f"did you mean {close!r}?"
    return f"choose from {', '.join(known)}" if listing and known else ""


def check_keys(keys: Iterable[str], known: Sequence[str], where: str) -> None:
    for key in (key for key in keys if key not in known):
        raise SettingError(f"{where or 'the file'} has no key {key!r}; {suggestion(key, dict.fromkeys(known))}")
