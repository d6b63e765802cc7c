"""An argument parser whose errors are one line, and that says what a misspelt word may have meant."""

import argparse
import difflib
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torchtd.errors import SettingError

SYNONYMS = {"lambda": "lam", "lr": "alpha", "learning_rate": "alpha", "discount": "gamma", "eps": "epsilon"}


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **options: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}
        self.positionals: list[str] = []
        self.hints: dict[str, str] = {}  # what to say of a flag that this parser lacks
        super().__init__(
            f"torchtd {command}".strip(),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )

    def add_argument(self, *names: str, group: Any = None, **options: Any) -> argparse.Action:
        add = super().add_argument if group is None else group.add_argument
        action = add(*names, **options)
        self.flags |= dict.fromkeys(action.option_strings, action)
        if not action.option_strings:
            self.positionals.append(action.dest)
        return action

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message} (see {self.prog} --help)")

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        words = self._joined(argv)
        unknown = [flag for flag in self.peek(argv) if _is_flag(flag) and flag not in self.flags]
        if unknown and "--help" not in words and "-h" not in words:
            self.error(f"{unknown[0]} {self._hint(unknown[0])}")
        return {name: value for name, value in vars(self.parse_args(words)).items() if value is not None}

    def peek(self, argv: Sequence[str]) -> dict[str, str]:
        """A first reading, before every flag is known: the positional arguments by name, and each flag's value."""
        words = self._joined(argv)
        bare = [word for word in words if not word.startswith("-")]
        flags = {flag: value for flag, _, value in (word.partition("=") for word in words if _is_flag(word))}
        return dict(zip(self.positionals, bare, strict=False)) | flags

    def _joined(self, argv: Sequence[str]) -> list[str]:
        """Each flag and its value as one word, so that neither -1,1 nor an unknown flag's value is misread."""
        words: list[str] = []
        for word in argv:
            if words and self._needs_value(words[-1]) and not word.startswith("--") and word != "-h":
                words[-1] += f"={word}"
            else:
                words.append(word)
        return words

    def _needs_value(self, word: str) -> bool:
        if word in self.flags:
            return self.flags[word].nargs != 0
        return _is_flag(word) and "=" not in word and not word.startswith("--no-")

    def _hint(self, flag: str) -> str:
        if flag in self.hints and f"{flag}s" not in self.flags:  # --seed is far more often meant as --seeds
            return self.hints[flag]
        close = closest(flag, self.flags)
        return f"is not a flag; did you mean {close!r}?" if close else "is not a flag"


def flag_of(*names: str) -> str:
    return "--" + "-".join(names).replace("_", "-")


def _is_flag(word: str) -> bool:
    return word.startswith("--") and word != "--"


def path(text: str) -> Path:
    """A path with its home folder written out. Unlike `Path.expanduser`, it leaves a name such as ~draft as it is."""
    return Path(os.path.expanduser(text))


def closest(word: str, known: Collection[str]) -> str | None:
    bare = word.lstrip("-")
    word = word.removesuffix(bare) + SYNONYMS.get(bare.lower().replace("-", "_"), bare)
    close = difflib.get_close_matches(word, known, 1, 0.7) or difflib.get_close_matches(word.lower(), known, 1, 0.7)
    return close[0] if close else None


def suggestion(word: str, known: Collection[str]) -> str:
    close = closest(word, known)
    return f"did you mean {close!r}?" if close else f"choose from {', '.join(known) or 'none'}"


def check_keys(keys: Iterable[str], known: Collection[str], where: str) -> None:
    if unknown := [key for key in keys if key not in known]:
        raise SettingError(f"{where} has no key {unknown[0]!r}; {suggestion(unknown[0], dict.fromkeys(known))}")
