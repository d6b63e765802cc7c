"""Reads a map from the text of a track file, in any of the formats that circulate."""

import collections
import dataclasses
import functools
import itertools
import re
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from torchtd.envs.racetrack.tracks import FINISH, KINDS, ROAD, START, WALL
from torchtd.errors import SettingError

MAX_SIDE, MAX_CELLS, MAX_BYTES = 2_000, 1_000_000, 32_000_000
SYMBOLS = {"#": WALL, "@": WALL, "x": WALL, ".": ROAD, "s": START, "f": FINISH, "g": FINISH}
ZMDP_SETTINGS = {"discount": "gamma", "errorprobability": "slip"}
ZMDP_BOUNDS = ("usemaxcost", "maxcost")  # they guide ZMDP's own solver, and leave the task as it is
SIZE_LINE = re.compile(r"(dim:?)?\s*(\d{1,9})\s*[,; \t]\s*(\d{1,9})[,;\s]*", re.IGNORECASE)
SPACED_OUT = r"^(\S|[\d.eE+]{2,30})( +(\S|[\d.eE+]{2,30}))+$"  # as numpy.savetxt writes

Legend = tuple[tuple[str, str], ...]


class Line(NamedTuple):
    number: int
    text: str


class Map(NamedTuple):
    grid: np.ndarray
    settings: dict[str, float]  # that the file itself gives
    lines: list[int]  # of each row


def check_size(name: str, rows: int, columns: int) -> None:
    if max(rows, columns) > MAX_SIDE or rows * columns > MAX_CELLS:
        raise SettingError(
            f"{name}: {rows:,} x {columns:,} is past the limit of {MAX_SIDE:,} cells a side and {MAX_CELLS:,} in all"
        )


def as_legend(legend: Any) -> Legend:
    """Pairs of a symbol and its meaning, from a mapping or a text such as "0=wall,1=road"."""
    if isinstance(legend, str):
        legend = [item.rsplit("=", 1) for item in legend.split(",") if item.strip()]
    pairs = list(legend.items()) if isinstance(legend, Mapping) else legend
    if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise SettingError('legend must be a mapping such as {"0": "wall"}, or a text such as "0=wall,1=road"')
    meanings: dict[str, str] = {}
    for symbol, given in pairs:
        meaning, symbol = str(given).strip().lower(), _plain(str(symbol))
        if meaning not in KINDS:
            raise SettingError(f"legend gives {symbol!r} the meaning {given!r}, which is not one of {', '.join(KINDS)}")
        if meanings.setdefault(symbol, meaning) != meaning:
            raise SettingError(f"legend gives {symbol!r} two meanings")
    return tuple(meanings.items())


def read_map(text: str, name: str, legend: Legend) -> Map:
    """`name` is what errors call the text."""
    if len(text) > MAX_BYTES:
        raise SettingError(f"{name} is past the limit of {MAX_BYTES:,} characters")
    texts = re.split(r"\r\n?|\n", text.removeprefix("\ufeff").replace('"', ""), maxsplit=4 * MAX_SIDE)
    if len(texts) > 4 * MAX_SIDE or max(map(len, texts)) > 32 * MAX_SIDE:  # whatever the header and the separators
        raise SettingError(f"{name} is past the limit of {MAX_SIDE:,} cells a side")
    lines = [Line(number, line) for number, line in enumerate(texts, 1) if line.strip(",;\t")]
    return _Reader(name, lines, {symbol: KINDS.index(meaning) for symbol, meaning in legend}).read()


@dataclasses.dataclass
class _Reader:
    name: str
    lines: list[Line]  # those that are not yet understood
    legend: dict[str, int]
    usual: dict[str, int] = dataclasses.field(default_factory=SYMBOLS.copy)
    settings: dict[str, float] = dataclasses.field(default_factory=dict)
    declared: tuple[Line, int, int] | None = None  # a header, and its rows and columns

    def fail(self, line: Line, cause: str) -> NoReturn:
        raise SettingError(f"{self.name}, line {line.number}: {cause}")

    def read(self) -> Map:
        self._take_header()
        if not any(line.text.strip(",; \t") for line in self.lines):
            raise SettingError(f"{self.name} holds no map")
        rows = self._split()
        self._check_shape(rows)
        grid = self._decode(rows)
        for kind in START, FINISH:
            if not (grid == kind).any():
                symbols = [repr(symbol) for symbol, meaning in (self.usual | self.legend).items() if meaning == kind]
                raise SettingError(
                    f"{self.name}, lines {self.lines[0].number} to {self.lines[-1].number}: "
                    f"the map has no {KINDS[kind]} cell ({' or '.join(symbols)})"
                )
        return Map(grid, self.settings, [line.number for line in self.lines])

    def _take_header(self) -> None:
        written = [Line(number, text.strip()) for number, text in self.lines if text.strip()]
        rule = next((line for line in written if re.fullmatch("-+", line.text)), None)
        if rule and any(line.text.split()[0].lower() in ZMDP_SETTINGS for line in written):
            last, self.usual[" "] = rule, ROAD
            for line in written[: written.index(rule)]:
                self._take_zmdp_option(line)
            if any("@" in line.text for line in written if not line.text.startswith("#")):
                self.lines = [line for line in self.lines if not line.text.startswith("#")]
        elif len(written) > 1 and (size := SIZE_LINE.fullmatch(written[0].text)):
            if not size[1] and len(re.split(r"[,;\s]+", written[1].text)) == 2 and len(written[1].text) < 8:
                return  # a grid of two columns
            last, self.declared = written[0], (written[0], int(size[2]), int(size[3]))
        elif len(written) > 2 and all(re.fullmatch(r"[1-9]\d{0,8}", line.text) for line in written[:2]):
            if re.search(r"\d", written[2].text) and len(written[2].text) == len(written[0].text):
                return  # a narrow grid of digits
            last, self.declared = written[1], (written[0], int(written[1].text), int(written[0].text))
            self.usual |= {" ": ROAD, "o": ROAD}  # mdp-lib's; no rule set here has its extra errors on "o"
        else:
            return
        self.lines = [line for line in self.lines if line.number > last.number]

    def _take_zmdp_option(self, line: Line) -> None:
        if line.text.startswith("#"):
            return
        option, *values = line.text.split()
        try:
            value = float(values[0])
        except (IndexError, ValueError):
            self.fail(line, f"expected a ZMDP option and a number, got {line.text[:40]!r}")
        if option.lower() in ZMDP_SETTINGS:
            if not 0 <= value <= 1:
                self.fail(line, f"{option} must be between 0 and 1, got {value:g}")
            self.settings[ZMDP_SETTINGS[option.lower()]] = value
        elif option.lower() not in ZMDP_BOUNDS and (option.lower(), value) != ("useerroriswind", 0):
            self.fail(line, f"the ZMDP option {option} {value:g} is not implemented")

    def _split(self) -> list[Any]:
        """Cut each line into symbols, and leave in `lines` just the rows of the map."""
        found = set().union(*(line.text for line in self.lines))
        has_road = any(symbol.isdigit() or self._meaning(symbol) == ROAD for symbol in found - {" "})
        if not has_road:
            self.usual[" "] = ROAD
        marks = "".join(mark for mark in ";,\t" if mark not in self.legend)
        written = [Line(number, text.strip()) for number, text in self.lines if text.strip(f"{marks} ")]
        texts = [text.rstrip(f"{marks} ") for _, text in written]

        def in_most(pattern: str) -> bool:
            return 2 * sum(bool(re.search(pattern, text)) for text in texts) > len(texts)

        separator = next((mark for mark in marks if in_most(mark)), None)
        if separator and not has_road:  # an empty cell of a spreadsheet is a space
            self.lines = [line for line in self.lines if line.text.strip()]
            return [line.text.split(separator, MAX_SIDE) for line in self.lines]
        if not separator and self._meaning(" ") is not None:
            return self._with_spaces(marks)
        self.lines = written
        return [text.split(separator, MAX_SIDE) for text in texts] if separator or in_most(SPACED_OUT) else texts

    def _with_spaces(self, marks: str) -> list[str]:
        """Where a space is a cell, drop only those that lie outside the map."""
        drawn = [line.text.rstrip(marks) for line in self.lines if line.text.strip()]
        width = self.declared[2] if self.declared else min(map(len, drawn))
        self.lines = [line for line in self.lines if line.text.strip() or len(line.text) == width]
        texts = [line.text[:width] + line.text[width:].rstrip(f"{marks} ") for line in self.lines]
        for edge, strip in (0, str.lstrip), (-1, str.rstrip):
            if not self.declared and all(text[edge] == " " for text in texts):
                if any(self._meaning(strip(text)[edge]) != WALL for text in drawn):
                    cause = "every row has a space at its edge, which may be road or padding: write road as '.'"
                    self.fail(self.lines[0], cause)
                texts = list(map(strip, texts))
        return texts

    def _check_shape(self, rows: list[Any]) -> None:
        widths = [len(row) for row in rows]
        check_size(self.name, len(rows), max(widths))
        width = statistics.mode(widths[::-1])
        for line, length in zip(self.lines, widths, strict=True):
            if length != width:
                hint = " (spaces are road here, at the end of a line too)" * (self._meaning(" ") == ROAD)
                hint += ". If it is a title or a note, remove it" * (line is self.lines[0] and not self.declared)
                self.fail(line, f"the rows have {width} cells, but this one has {length}{hint}")
        if self.declared and self.declared[1:] != (len(rows), width):
            line, height, length = self.declared
            self.fail(line, f"the header says {height} rows of {length}, but the map has {len(rows)} rows of {width}")

    def _decode(self, rows: list[Any]) -> np.ndarray:
        meanings = {symbol: self._meaning(symbol) for symbol in set().union(*rows)}
        unknown = {symbol for symbol, meaning in meanings.items() if meaning is None}
        for line, row in zip(self.lines, rows, strict=True):
            if not unknown.isdisjoint(row):
                column, symbol = next(cell for cell in enumerate(row, 1) if cell[1] in unknown)
                self.fail(line, f"unknown symbol {_plain(symbol)[:20]!r} in column {column}. {self._ask(rows)}")
        return np.array([[meanings[symbol] for symbol in row] for row in rows], np.int8)

    def _ask(self, rows: list[list[str]]) -> str:
        """Say what was found, and how to give it a meaning."""
        counts = collections.Counter(_plain(symbol)[:20] for symbol in itertools.chain(*rows))
        found = [f"{count:,} of {symbol!r}" for symbol, count in counts.most_common()]
        unknown = sorted(symbol for symbol in counts if self._meaning(symbol) is None)
        example = dict(zip(unknown, KINDS if len(unknown) > 1 else ["road"], strict=False))
        text = ",".join(f"{symbol}={meaning}" for symbol, meaning in example.items())
        return (
            f"The map has {', '.join(found[:8])}{', ...' * (len(found) > 8)}. Say which symbols are wall, road, start "
            f"or finish in this map, in the form legend={example!r} or --legend {text!r}"
        )

    def _meaning(self, symbol: str) -> int | None:
        """The legend's, as written and then in the other case, or else the usual one."""
        symbol = _plain(symbol)
        return self.legend.get(symbol, self.legend.get(symbol.swapcase(), self.usual.get(symbol.lower())))


@functools.lru_cache(maxsize=256)
def _plain(symbol: str) -> str:
    """One spelling for 1, 1.0 and 1.000e+00, and for every kind of blank."""
    try:
        return f"{float(symbol.replace(',', '.')):g}"
    except ValueError:
        return symbol.strip() or " "
