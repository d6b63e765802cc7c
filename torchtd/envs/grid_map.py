"""Reads the map of a GridWorld."""

import os
import re
from pathlib import Path
from typing import Any

from torchtd.errors import SettingError

SYMBOLS = {".": "open", "#": "wall", "S": "start", "G": "goal", "H": "hole", "C": "cliff"}
BETWEEN = re.compile(r'[\s,;"]')  # what a person or a spreadsheet puts between cells
CELL = r'[^\s,;"]'
# A blank among packed cells, or an empty cell of a spreadsheet.
BLANK = re.compile(rf'{CELL}{{2}} +{CELL}|{CELL} +{CELL}{{2}}|{CELL}(?:[ "]*[,;\t]){{2}}[\s,;"]*{CELL}')


def read_map(source: Any) -> list[str]:
    """The rows, all of one length."""
    if isinstance(source, list | tuple) and all(isinstance(row, str) for row in source):
        source = "\n".join(source)
    if not isinstance(source, str | os.PathLike):
        raise SettingError(f"map must be text such as 'S../.#G', a list of its rows or a file; got {source!r}")
    if os.path.isfile(source):
        name, unit, lines = str(source), "line", _text(source).splitlines()
    else:
        name, unit, lines = "map", "row", str(source).strip().replace("/", "\n").splitlines()
    rows: list[str] = []
    for number, line in enumerate(lines, 1):
        row, where = BETWEEN.sub("", line), f"{name}, {unit} {number}"
        if unknown := re.search(f"[^{''.join(SYMBOLS)}]", row, re.IGNORECASE | re.ASCII):
            known = ", ".join(f"{symbol} ({meaning})" for symbol, meaning in SYMBOLS.items())
            hint = "" if unit == "line" else ", or name a file that exists"
            raise SettingError(f"{where} has the unknown symbol {unknown[0]!r}: draw it with {known}{hint}")
        if BLANK.search(line):
            raise SettingError(f"{where} has a blank cell: draw an open one as '.'")
        if row and rows and len(row) != len(rows[0]):
            raise SettingError(f"{where} has {len(row)} cells, but the first row has {len(rows[0])}")
        rows += [row.upper()] if row else []
    if not any("S" in row for row in rows):
        raise SettingError(f"{name} has no start: mark one or more cells with S")
    return rows


def _text(path: Any) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingError(f"cannot read {path} as UTF-8 text: {error}") from error
