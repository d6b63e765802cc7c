"""Turns a file or an array into the text of its map, which is what a racetrack keeps and a run folder stores."""

import os
import re
from pathlib import Path
from typing import Any

from torchtd.config.sweep import Sweep
from torchtd.envs.racetrack.track_files import MAX_BYTES, MAX_SIDE, check_size
from torchtd.envs.racetrack.tracks import DRAWINGS
from torchtd.errors import SettingError

TRACKS = ("notebook", *DRAWINGS, "random")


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


def captured(track: Any) -> Any:
    """A built-in name, or else the text of the map; or a sweep of those."""
    if isinstance(track, Sweep):
        tracks = [captured(one) for one in track.values]
        names = [getattr(one, "__name__", one) for one in tracks]
        distinct = len(set(names)) == len(names) and not any("\n" in name for name in names)
        labels = track.labels or (names if distinct else range(len(tracks)))
        return Sweep(dict(zip(labels, tracks, strict=True)), track.along)
    if isinstance(track, str) and (track in TRACKS or "\n" in track or "\r" in track):
        return track
    if not isinstance(track, str | os.PathLike):
        return Text.of(_array_text(track), "the track array")
    if isinstance(track, str) and not os.path.exists(os.path.expanduser(track)):
        if re.fullmatch(r"(?=.*s)(?=.*f)[#.sf]+", track[: 2 * MAX_SIDE], re.IGNORECASE):  # a map of one row
            return f"{track}\n"
        raise SettingError(f"track must be a file, or one of {', '.join(TRACKS)}; there is no file {track[:200]!r}")
    return Text.of(f"{_file_text(track)}\n", os.fspath(track))


def _file_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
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
