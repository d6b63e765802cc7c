"""Reads a CSV file of logged steps, as people and spreadsheets save one, into the arrays of `Episodes`."""

import csv
import itertools
import os
import re
import warnings
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchtd.episodes.frames import BadRow, as_floats, column_name, known_columns, read_frame, refuse
from torchtd.errors import SettingError

MAX_BYTES = 4 * 10**9
MAX_ROWS = 50_000_000
HEADER_WITHIN = 100  # lines
SEPARATORS = ",;\t|"
ENCODING = "utf-8-sig"
GROUPED = {  # a thousands separator, and the numbers in which it can be nothing else
    r",": r"[+-]?\d{1,3}(,\d{3})+(\.\d+|,\d{3})",
    r"\.": r"[+-]?\d{1,3}(\.\d{3})+(,\d+|\.\d{3})",
    "[ \xa0\u202f]": "[+-]?[0-9]{1,3}([ \xa0\u202f][0-9]{3})+([.,][0-9]+)?",
}
SURPLUS = "past the last column"
PANDAS = tuple(int(number) for number in pd.__version__.split(".")[:2])
EXACT = {"float_precision": "round_trip"} if PANDAS < (3, 1) else {}  # earlier versions may miss a float's last digit


class Header(NamedTuple):
    line: int
    separator: str
    headings: list[str]


def read_log(path: str | os.PathLike[str], coordinates: list[str], decimal: str | None) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"Episodes.read_csv takes the path of a file, got {type(path).__name__}")
    if decimal not in (None, ".", ","):
        raise SettingError(f"decimal must be '.' or ',', got {decimal!r}")
    file = Path(os.path.expanduser(path))
    if not file.is_file():
        raise SettingError(f"there is no file '{file}'")
    if file.stat().st_size > MAX_BYTES:
        raise SettingError(f"{file} is larger than {MAX_BYTES / 1e9:g} GB, the most that is read")
    try:
        header = _header(file, coordinates)
        return read_frame(_table(file, header, coordinates, decimal), coordinates)
    except BadRow as error:
        raise SettingError(f"{file}, line {_line(file, header, error.row)}: {error.cause}") from None
    except UnicodeDecodeError:
        raise SettingError(f"{file} is not UTF-8 text: save it as CSV in UTF-8") from None
    except (SettingError, csv.Error) as error:
        raise SettingError(f"{file}: {error}") from None


def _header(file: Path, coordinates: list[str]) -> Header:
    """The first line that names the most of the required columns, with the separator that makes it do so."""
    with file.open(encoding=ENCODING) as text:
        lines = text.read(10**6).split("\n")[:HEADER_WITHIN]
    readings = [
        Header(number, separator, next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines, 1)
        for separator in SEPARATORS
    ]
    required = {"episode", "reward", *(coordinates or ["state"])}
    return max(readings, key=lambda one: (len(required & set(map(column_name, one.headings))), len(one.headings) > 1))


def _table(file: Path, header: Header, coordinates: list[str], decimal: str | None) -> pd.DataFrame:
    """The used columns. The index counts the rows after the header, empty ones too."""
    known = known_columns(header.headings, coordinates)
    names = [*(known.get(place, f"column {place}") for place in range(len(header.headings))), SURPLUS]
    numeric = [name for name in known.values() if name.removeprefix("next_") in ("reward", "prob", "t", *coordinates)]
    mark = decimal or ("," if header.separator == ";" else ".")
    # Labels are read as text, and an unused column as its first byte.
    kinds = {name: "S1" if name.startswith("column ") else "object" for name in names if name not in numeric}
    frame = _parse(file, header, names, kinds, mark)
    if len(frame) > MAX_ROWS:
        raise SettingError(f"it has more than {MAX_ROWS:,} rows, the most that are read")
    refuse(frame, frame[SURPLUS].notna(), lambda row: _too_long(header))
    columns = {}
    for name in known.values():
        column = frame.pop(name)
        if name in numeric:
            columns[name] = column if column.dtype.kind in "biuf" else _from_text(column, mark, decimal is not None)
        else:
            codes, cells = pd.factorize(column)
            columns[name] = _labelled(codes, [cell.strip() or None for cell in cells])
    for name in {"state", "action", "dataset"}.intersection(columns).difference(numeric):
        if not any(isinstance(_number(label), str) for label in columns[name].categories):
            for both in {name, f"next_{name}"}.intersection(columns):
                columns[both] = _labelled(columns[both].codes, [_number(label) for label in columns[both].categories])
    if "dataset" in columns:
        columns["dataset"] = columns["dataset"].reorder_categories(columns["dataset"].categories.sort_values())
    return pd.DataFrame(columns, copy=False)


def _parse(file: Path, header: Header, names: list[str], kinds: dict[str, str], mark: str) -> pd.DataFrame:
    with file.open(encoding=ENCODING) as text, warnings.catch_warnings():
        deque(itertools.islice(text, header.line), 0)
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # text among numbers is dealt with later
        warnings.simplefilter("error", pd.errors.ParserWarning)
        try:
            return pd.read_csv(
                text,
                sep=header.separator,
                names=names,
                index_col=False,
                dtype=kinds,
                decimal=mark,
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                nrows=MAX_ROWS + 1,
                **EXACT,
            )
        except pd.errors.ParserWarning:
            raise BadRow.at(0, _too_long(header)) from None
        except pd.errors.ParserError as error:
            if found := re.search(r"fields in line (\d+)", str(error)):
                raise BadRow.at(int(found[1]) - 1, _too_long(header)) from None
            if found := re.search(r"inside string starting at row (\d+)", str(error)):
                raise BadRow.at(int(found[1]), "a quotation mark is never closed") from None
            raise SettingError(str(error)) from None


def _too_long(header: Header) -> str:
    return f"it has more cells than the header's {len(header.headings)}: quote a cell that holds {header.separator!r}"


def _line(file: Path, header: Header, row: int) -> int:
    """The line on which a row starts. A quoted cell may span several."""
    with file.open(encoding=ENCODING, errors="replace") as text:
        rows = csv.reader(itertools.islice(text, header.line, None), delimiter=header.separator, skipinitialspace=True)
        try:
            deque(itertools.islice(rows, row), 0)
        except csv.Error:  # a cell longer than the csv module takes
            return header.line + row + 1
        return header.line + rows.line_num + 1


def _from_text(column: pd.Series, mark: str, certain: bool) -> pd.Series:
    """Numbers with the less usual decimal mark, or dates. A cell that is neither stays, to be reported."""
    codes, cells = pd.factorize(column)
    text = pd.Series([cell.strip().replace("−", "-") if isinstance(cell, str) else "" for cell in cells], dtype=str)
    if column.name == "t" and text.str.match(r"\d{4}-\d\d-\d\d").any():
        times = pd.to_datetime(column.str.strip(), format="ISO8601", utc=True, errors="coerce")
        wrong = times.isna() & column.notna()
        refuse(column, wrong, lambda row: f"t must be a date like the others, got '{column.iloc[row]}'")
        return times
    for grouping, whole in GROUPED.items():
        text = text.mask(text.str.fullmatch(whole), text.str.replace(grouping, "", regex=True))
    other = "." if mark == "," else ","
    doubtful = text.str.contains(other, regex=False)
    if not certain:  # one number such as 0,5 settles it, unless the column has both marks
        grouped = doubtful & text.str.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
        doubtful = grouped & (grouped.equals(doubtful) or text.str.contains(mark, regex=False).any())
    fix = "save numbers without one" if certain else f"save numbers without one, or set decimal to {other!r}"
    wrong = np.append(doubtful, False)[codes]
    refuse(column, wrong, lambda row: f"{column.name} '{column.iloc[row]}' may have a thousands separator: {fix}")
    numbers = as_floats(text.str.replace(",", "."))
    cells = np.where(np.isnan(numbers), np.asarray(cells, object), numbers)
    return pd.Series(np.append(cells, np.nan)[codes]).infer_objects()


def _labelled(codes: np.ndarray, labels: list[Any]) -> pd.Categorical:
    """A column of `labels[codes]`, where labels may repeat or be None, and the code of an empty cell is -1."""
    places, distinct = pd.factorize(pd.Index(labels, dtype=object))
    return pd.Categorical.from_codes(np.append(places, -1)[codes], distinct)


def _number(label: str) -> int | float | str:
    """The number that is written just so, or else the label itself: 007 and 1.10 are text."""
    if re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?", label):
        return int(label.removesuffix(".0"))
    return float(label) if re.fullmatch(r"-?[0-9]+\.[0-9]+", label) and repr(float(label)) == label else label
