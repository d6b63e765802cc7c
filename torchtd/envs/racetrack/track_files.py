"""Reads a map from a file or an array, in any of the formats that circulate, by way of the text that a run stores."""

import collections
import dataclasses
import functools
import itertools
import os
import re
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from torchtd.config.sweep import Sweep
from torchtd.envs.racetrack.tracks import DRAWINGS, FINISH, KINDS, ROAD, START, WALL
from torchtd.errors import SettingError

TRACKS = ("notebook", *DRAWINGS, "random")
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


class Text(str):
    """The text of a map, which remembers where it came from."""

    __name__: str

    @classmethod
    def of(cls, text: str, name: str) -> "Text":
        named = cls(text)
        named.__name__ = name
        return named


def name_of(text: str) -> str:
    return getattr(text, "__name__", "the track text" if "\n" in text else f"track {text!r}")


def is_path(track: Any) -> bool:
    """Whether `captured` would look for a file."""
    if isinstance(track, str):
        return not (track in TRACKS or "\n" in track or "\r" in track)
    return isinstance(track, os.PathLike)


def captured(track: Any) -> Any:
    """A built-in name, or else the text of the map; or a sweep of those."""
    if isinstance(track, Sweep):
        tracks = [captured(one) for one in track.values]
        names = [getattr(one, "__name__", one) for one in tracks]
        distinct = len(set(names)) == len(names) and not any("\n" in name for name in names)
        labels = track.labels or (names if distinct else range(len(tracks)))
        return Sweep(dict(zip(labels, tracks, strict=True)), track.along)
    if not is_path(track):
        return track if isinstance(track, str) else Text.of(_array_text(track), "the track array")
    if isinstance(track, str) and not os.path.exists(os.path.expanduser(track)):
        if re.fullmatch(r"(?=.*s)(?=.*f)[#.sf]+", track[: 2 * MAX_SIDE], re.IGNORECASE):  # a map of one row
            return f"{track}\n"
        raise SettingError(f"track must be a file, or one of {', '.join(TRACKS)}; there is no file {track[:200]!r}")
    return Text.of(f"{_file_text(track)}\n", os.fspath(track))


def _file_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        raise SettingError(f"cannot read the track {os.fspath(path)!r}: {cause}") from error


def _array_text(array: Any) -> str:
    """The text of rows that are each a string or a sequence of cells."""
    array = array.to_numpy() if hasattr(array, "to_numpy") else array
    if hasattr(array, "tolist"):
        if len(array.shape) == 2:
            check_size("the track array", *array.shape)
        array = array.tolist()
    if not isinstance(array, list | tuple) or not all(isinstance(row, str | list | tuple) for row in array):
        raise SettingError("track must be a built-in name, a file, the text of a map, or an array [row, column]")

    def text(row: Any) -> str:
        cells = [str(cell) for cell in row]
        return ("" if all(len(cell) == 1 for cell in cells) else ",").join(cells)

    return "".join(f"{text(row)}\n" for row in array)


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
                hint = " (spaces are road here, at the end of a line too)" if self._meaning(" ") == ROAD else ""
                if line is self.lines[0] and not self.declared:
                    hint += ". If it is a title or a note, remove it"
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
        more = ", ..." if len(found) > 8 else ""
        return (
            f"The map has {', '.join(found[:8])}{more}. Say which symbols are wall, road, start "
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
