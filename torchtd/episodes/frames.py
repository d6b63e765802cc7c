"""Reads a table of logged steps into the arrays of `Episodes`."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from torchtd.episodes.labels import UNKNOWN, as_labels
from torchtd.errors import SettingError

OPTIONAL = ("action", "dataset", "t", "prob")
AT_ENDS = ("terminated", "truncated", "next_action")  # these, and the next state, matter only on an episode's last row
DONE = ("done", "terminal")  # these stand for `terminated` in a log that has no other column to say how episodes end
FLAGS = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
PLAIN = ("integer", "floating", "mixed-integer-float", "string", "boolean")  # kinds of label that netCDF can hold


class BadRow(SettingError):
    """A fault in one row, which a reader of files can restate by line."""

    row: Any
    cause: str

    @classmethod
    def at(cls, row: Any, cause: str) -> "BadRow":
        error = cls(f"row {row}: {cause}")
        error.row, error.cause = row, cause
        return error


def column_name(heading: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(heading).strip().lower())


def coordinates_of(state: Sequence[str] | None) -> list[str]:
    """The names of the columns of a continuous state. There are none where states are labels."""
    if state is None:
        return []
    names = [] if isinstance(state, str) or not np.iterable(state) else [column_name(name) for name in state]
    if not names or len(set(names)) < len(names):
        raise SettingError(f"state must be a list of different columns, such as ['x', 'y']; got {state!r}")
    if taken := [name for name in names if name in ("episode", "reward", *OPTIONAL, *AT_ENDS)]:
        raise SettingError(f"state cannot use the column {taken[0]!r}, which has its own meaning: rename or copy it")
    return names


def known_columns(headings: Sequence[Any], coordinates: list[str]) -> dict[int, str]:
    """The name of each column that is used, by its place."""
    names, state = [column_name(heading) for heading in headings], coordinates or ["state"]
    for name in "episode", *state, "reward":
        if name not in names:
            hint = "; for continuous states, list their columns as `state`" if name == "state" else ""
            raise SettingError(f"the episodes have no {name!r} column; their columns are {list(headings)}{hint}")
    known = ["episode", "reward", *state, *(f"next_{name}" for name in state), *OPTIONAL, *AT_ENDS]
    if "terminated" not in names and "truncated" not in names:
        known += DONE
    for name in known:
        if names.count(name) > 1:
            raise SettingError(f"the episodes have more than one {name!r} column")
    return {place: name for place, name in enumerate(names) if name in known}


def read_frame(frame: pd.DataFrame, coordinates: list[str]) -> dict[str, Any]:
    frame = _used_part(frame, coordinates)
    for name in frame.columns.intersection(["episode", "state", "reward", *coordinates, *OPTIONAL]):
        refuse(frame, frame[name].isna(), lambda row, name=name: f"{name} is missing")
    frame, lengths, dataset, datasets = _in_order(frame)
    last = np.zeros(len(frame), bool)
    last[np.cumsum(lengths) - 1] = True
    ending = next((name for name in DONE if name in frame and name not in coordinates), "terminated")
    ended, truncated = (_flags(frame, name, last) for name in (ending, "truncated"))
    terminated = last & np.where(ended == UNKNOWN, truncated != 1, ended == 1)
    cut = last & ~terminated
    if coordinates:
        pairs = [_coordinate(frame, name, last, cut) for name in coordinates]
        (state, next_state), states = (np.stack(part, 1) for part in zip(*pairs, strict=True)), None
    else:
        state, next_state, states = _numbered(frame, "state", last, cut)
        refuse(frame, cut & (next_state == UNKNOWN), lambda row: "the episode is cut short, but next_state is missing")
    next_state[terminated] = state[terminated]
    action, next_action, actions = _numbered(frame, "action", last, cut) if "action" in frame else (None, None, None)
    prob = _numbers(frame, "prob") if "prob" in frame else None
    if prob is not None:
        refuse(frame, (prob <= 0) | (prob > 1), lambda row: f"prob must be above 0 and at most 1, got {prob[row]:g}")
    return {
        "state": state,
        "action": action,
        "reward": _numbers(frame, "reward"),
        "next_state": next_state,
        "next_action": next_action,
        "terminated": terminated,
        "prob": prob,
        "lengths": lengths,
        "dataset": dataset,
        "states": states,
        "actions": actions,
        "datasets": datasets,
    }


def refuse(frame: pd.DataFrame, wrong: Any, cause: Callable[..., str]) -> None:
    rows = np.flatnonzero(wrong)
    if len(rows):
        raise BadRow.at(frame.index[rows[0]], cause(rows[0]))


def _used_part(frame: pd.DataFrame, coordinates: list[str]) -> pd.DataFrame:
    if not isinstance(frame, pd.DataFrame):
        raise SettingError(f"Episodes.from_frame takes a pandas DataFrame, got {type(frame).__name__}")
    known = known_columns(frame.columns, coordinates)
    frame = frame.iloc[:, list(known)].set_axis(list(known.values()), axis=1).dropna(how="all")
    for name in frame.columns[frame.dtypes == np.dtype(object)]:
        if not frame.empty and not pd.api.types.is_hashable(cell := frame[name].iloc[0]):
            raise SettingError(f"{name} must hold numbers, text or tuples, got a {type(cell).__name__}")
    if frame.empty:
        raise SettingError("the episodes have no rows")
    return frame


def _in_order(frame: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, list[Any] | None]:
    """Sort by dataset, first appearance and time. Also give each episode's length and dataset, and their labels."""
    dataset, datasets = np.zeros(len(frame), np.int64), None
    if "dataset" in frame:
        dataset, labels = pd.factorize(frame["dataset"], sort=True)
        plain = pd.api.types.infer_dtype(labels.tolist()) in PLAIN
        datasets = [label if plain else str(label) for label in labels.tolist()]
    episode = pd.factorize(pd.factorize(frame["episode"])[0] * (dataset.max() + 1) + dataset)[0]
    time = []
    if "t" in frame:
        stamps = frame["t"].dtype.kind in "iumM"  # exact as they are, which float64 might not be
        time = [pd.factorize(frame["t"], sort=True)[0] if stamps else _numbers(frame, "t")]
    order = np.lexsort([*time, episode, dataset])
    frame, first = frame.iloc[order], np.diff(episode[order], prepend=-1) != 0
    for t in time:
        repeated = ~first & (np.diff(t[order], prepend=0) == 0)
        refuse(frame, repeated, lambda row: f"t={frame['t'].iloc[row]} occurs twice in its episode")
    starts = np.flatnonzero(first)
    return frame, np.diff(starts, append=len(frame)), dataset[order][starts], datasets


def as_floats(column: pd.Series) -> np.ndarray:
    """NaN for a cell that is no number. Python reads the text again, since pandas may miss its last digit."""
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan, copy=True)
    if column.dtype.kind not in "biufmM":
        sound = np.isfinite(values)
        with contextlib.suppress(TypeError, ValueError):  # a spelling that pandas alone knows
            values[sound] = column.to_numpy(object)[sound].astype(np.float64)
    return values


def _numbers(frame: pd.DataFrame, name: str) -> np.ndarray:
    values = as_floats(frame[name])
    refuse(frame, ~np.isfinite(values), lambda row: f"{name} must be a finite number, got '{frame[name].iloc[row]}'")
    return values


def _flags(frame: pd.DataFrame, name: str, last: np.ndarray) -> np.ndarray:
    """1 for true, 0 for false, and UNKNOWN for an empty cell or an absent column."""
    if name not in frame:
        return np.full(len(frame), UNKNOWN)
    codes, words = pd.factorize(frame[name])
    flags = np.array([*(FLAGS.get(str(word).strip().lower(), 2) for word in words), UNKNOWN])[codes]
    refuse(frame, flags == 2, lambda row: f"{name} must be true or false, got '{words[codes[row]]}'")
    refuse(frame, (flags == 1) & ~last, lambda row: f"{name} is true, but the episode has later rows")
    return flags


def _numbered(frame: pd.DataFrame, name: str, last: np.ndarray, cut: np.ndarray) -> tuple[Any, Any, list[Any]]:
    """Number the labels of a column in sorted order. Return the numbers, those of the next step, and the labels."""
    column = frame[name]
    given = frame[f"next_{name}"] if f"next_{name}" in frame else pd.Series(np.nan, frame.index)
    known = given.notna().to_numpy() & (cut | ~last)
    used = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else pd.unique(column)
    labels = dict.fromkeys([*as_labels(used), *as_labels(pd.unique(given[known & cut]))])
    try:
        ordered = sorted(int(label) if isinstance(label, float) and label.is_integer() else label for label in labels)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise SettingError(f"{name} mixes labels of {kinds}, which have no order") from None
    index = pd.Index(ordered, tupleize_cols=False)
    numbers, stated = index.get_indexer(column), np.full(len(frame), UNKNOWN)
    stated[known] = index.get_indexer(given[known])
    following = np.where(last, stated, np.roll(numbers, -1))
    _refuse_jumps(frame, name, known & (stated != following))
    return numbers, following, ordered


def _coordinate(frame: pd.DataFrame, name: str, last: np.ndarray, cut: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One column of a continuous state, and its value at the next step."""
    values, after = _numbers(frame, name), f"next_{name}"
    known = frame[after].notna().to_numpy() & (cut | ~last) if after in frame else np.zeros_like(last)
    refuse(frame, cut & ~known, lambda row: f"the episode is cut short, but {after} is missing")
    following = np.roll(values, -1)
    if after in frame:
        stated = following.copy()
        stated[known] = _numbers(frame.loc[known, [after]], after)
        following[cut] = stated[cut]
        _refuse_jumps(frame, name, ~np.isclose(stated, following))
    return values, following


def _refuse_jumps(frame: pd.DataFrame, name: str, wrong: np.ndarray) -> None:
    def cause(row: int) -> str:
        stated, found = frame[f"next_{name}"].iloc[row], frame[name].iloc[row + 1]
        return f"next_{name} is '{stated}', but the episode's next row has {name} '{found}'"

    refuse(frame, wrong, cause)
