"""Reads a table of logged steps into the arrays of `Episodes`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from torchtd.episodes import UNKNOWN
from torchtd.errors import SettingError

REQUIRED = ("episode", "state", "reward")
OPTIONAL = ("action", "dataset", "t", "prob", "terminated", "truncated", "next_state", "next_action")
FLAGS = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}


def read_frame(frame: pd.DataFrame) -> dict[str, Any]:
    frame = _known_columns(frame)
    for name in frame.columns.intersection([*REQUIRED, "action", "dataset", "t", "prob"]):
        _refuse(frame, frame[name].isna(), lambda row, name=name: f"{name} is missing")
    frame, lengths, dataset, datasets = _in_order(frame)
    last = np.zeros(len(frame), bool)
    last[np.cumsum(lengths) - 1] = True
    ended, truncated = (_flags(frame, name, last) for name in ("terminated", "truncated"))
    terminated = last & np.where(ended == UNKNOWN, truncated != 1, ended == 1)
    cut = last & ~terminated
    state, next_state, states = _numbered(frame, "state", last, cut)
    _refuse(frame, cut & (next_state == UNKNOWN), lambda row: "the episode is cut short, but next_state is missing")
    action, next_action, actions = _numbered(frame, "action", last, cut) if "action" in frame else (None, None, None)
    prob = _numbers(frame, "prob") if "prob" in frame else None
    if prob is not None:
        _refuse(frame, (prob <= 0) | (prob > 1), lambda row: f"prob must be above 0 and at most 1, got {prob[row]:g}")
    return {
        "state": state,
        "action": action,
        "reward": _numbers(frame, "reward"),
        "next_state": np.where(terminated, state, next_state),
        "next_action": next_action,
        "terminated": terminated,
        "prob": prob,
        "lengths": lengths,
        "dataset": dataset,
        "states": states,
        "actions": actions,
        "datasets": datasets,
    }


def _refuse(frame: pd.DataFrame, wrong: Any, cause: Callable[..., str]) -> None:
    for row in np.flatnonzero(wrong)[:1]:
        raise SettingError(f"row {frame.index[row]}: {cause(row)}")


def _known_columns(frame: pd.DataFrame) -> pd.DataFrame:
    if not isinstance(frame, pd.DataFrame):
        raise SettingError(f"Episodes.from_frame takes a pandas DataFrame, got {type(frame).__name__}")
    names = pd.Index([str(name).strip().lower() for name in frame.columns])
    for name in REQUIRED:
        if name not in names:
            raise SettingError(f"the episodes have no {name!r} column; their columns are {list(frame.columns)}")
    known = names.isin([*REQUIRED, *OPTIONAL])
    for name in names[known & names.duplicated()]:
        raise SettingError(f"the episodes have more than one {name!r} column")
    frame = frame.loc[:, known].set_axis(names[known], axis=1).dropna(how="all")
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
        plain = pd.api.types.infer_dtype(labels.tolist()) in ("integer", "floating", "string", "boolean")
        datasets = (
            labels.tolist() if plain else [str(label) for label in labels]
        )  # they become an axis of a netCDF file
    episode = pd.factorize(pd.factorize(frame["episode"])[0] * (dataset.max() + 1) + dataset)[0]
    time = []
    if "t" in frame:
        stamps = frame["t"].dtype.kind in "iumM"  # exact as they are, which float64 might not be
        time = [pd.factorize(frame["t"], sort=True)[0] if stamps else _numbers(frame, "t")]
    order = np.lexsort([*time, episode, dataset])
    frame, first = frame.iloc[order], np.diff(episode[order], prepend=-1) != 0
    for t in time:
        repeated = ~first & (np.diff(t[order], prepend=0) == 0)
        _refuse(frame, repeated, lambda row: f"t={frame['t'].iloc[row]} occurs twice in its episode")
    starts = np.flatnonzero(first)
    return frame, np.diff(starts, append=len(frame)), dataset[order][starts], datasets


def _numbers(frame: pd.DataFrame, name: str) -> np.ndarray:
    values = pd.to_numeric(frame[name], errors="coerce").to_numpy(np.float64, na_value=np.nan, copy=True)
    _refuse(frame, ~np.isfinite(values), lambda row: f"{name} must be a finite number, got '{frame[name].iloc[row]}'")
    return values


def _flags(frame: pd.DataFrame, name: str, last: np.ndarray) -> np.ndarray:
    """1 for true, 0 for false, and UNKNOWN for an empty cell or an absent column."""
    if name not in frame:
        return np.full(len(frame), UNKNOWN)
    codes, words = pd.factorize(frame[name])
    flags = np.array([*(FLAGS.get(str(word).strip().lower(), 2) for word in words), UNKNOWN])[codes]
    _refuse(frame, flags == 2, lambda row: f"{name} must be true or false, got '{words[codes[row]]}'")
    _refuse(frame, (flags == 1) & ~last, lambda row: f"{name} is true, but the episode has later rows")
    return flags


def _numbered(frame: pd.DataFrame, name: str, last: np.ndarray, cut: np.ndarray) -> tuple[Any, Any, list[Any]]:
    """Number the labels of a column in sorted order. Return the numbers, those of the next step, and the labels."""
    column = frame[name]
    given = frame[f"next_{name}"] if f"next_{name}" in frame else pd.Series(np.nan, frame.index)
    known = given.notna().to_numpy() & (cut | ~last)
    used = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else pd.unique(column)
    labels = dict.fromkeys([*used.tolist(), *pd.unique(given[known & cut]).tolist()])
    try:
        ordered = sorted(int(label) if isinstance(label, float) and label.is_integer() else label for label in labels)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise SettingError(f"{name} mixes labels of {kinds}, which have no order") from None
    index = pd.Index(ordered, tupleize_cols=False)
    numbers, stated = index.get_indexer(column), np.full(len(frame), UNKNOWN)
    stated[known] = index.get_indexer(given[known])
    following = np.where(last, stated, np.roll(numbers, -1))
    _refuse(
        frame,
        known & (stated != following),
        lambda row: (
            f"next_{name} is '{given.iloc[row]}', but the episode's next row has {name} '{column.iloc[row + 1]}'"
        ),
    )
    return numbers, following, ordered
