"""Output folders. Nothing is ever written over an earlier run."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from torchtd.errors import SettingError

MARKER = ".unfinished"


@contextlib.contextmanager
def claimed(out: str | os.PathLike[str]) -> Iterator[Path]:
    """Hold a new or empty folder for the time of a run. If the run writes nothing, a new folder is removed again."""
    if not isinstance(out, str | os.PathLike):
        raise SettingError(f"out must be the path of a folder, got {out!r}")
    folder = Path(out).expanduser()
    existed = os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        (folder / MARKER).touch(exist_ok=False)  # of two runs that start at once, only one gets past this
    except FileExistsError:
        raise SettingError(
            f"out: '{folder}' is already in use, and is never written over: choose a new folder"
        ) from None
    except OSError as error:
        raise SettingError(f"out: cannot write to '{folder}': {error.strerror}") from None
    try:
        yield folder
    finally:
        (folder / MARKER).unlink(missing_ok=True)
        if not existed and not any(folder.iterdir()):
            folder.rmdir()


def unused(path: Path) -> Path:
    """`path`, or the first of path-2, path-3, ... that does not exist."""
    candidates = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(folder for folder in itertools.chain([path], candidates) if not os.path.lexists(folder))
