"""What a run keeps in its folder while it is unfinished: its plan, and one file for each part that it has begun.

Each file is replaced whole, and holds all that its part needs. A part without a file starts again.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from torchtd.errors import NoCheckpoint, SettingError
from torchtd.results import storage
from torchtd.results.folders import PLAN, UNFINISHED, flush
from torchtd.results.result import Result
from torchtd.results.serialize import Describer, Rebuilder
from torchtd.results.variant import Arrays
from torchtd.run.gather import Part
from torchtd.run.interrupts import Interrupts
from torchtd.run.plan import Plan

EVERY = 30.0  # seconds
TIMES_LONGER = 25  # by default the run goes on this much longer than its last checkpoint took


class Checkpoints:
    def __init__(self, folder: Path, plan: Plan, extends: bool) -> None:
        self._folder, self._own, self._plan, self._extends = folder, folder / UNFINISHED, plan, extends
        self._every = plan.oversight.checkpoint_every
        self._is_new = not (self._own / PLAN).exists()
        self._interrupts = Interrupts()

    def __enter__(self) -> "Checkpoints":
        if self._is_new:
            plan, describer = self._plan, Describer()
            about = storage.about(describer, plan.settings, plan.grid, plan.options) | {"extends": self._extends}
            shutil.rmtree(self._own, ignore_errors=True)
            self._write(PLAN, describer.tensors, about)
        self._due = time.monotonic() + (EVERY if self._every is None else self._every)
        self._interrupts.__enter__()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        saved = any(self._own.glob("part-*")) or (self._own / storage.WHOLE).exists()
        if error and self._is_new and not saved:  # nothing is lost, and the folder is free again
            shutil.rmtree(self._own, ignore_errors=True)
        elif error:
            error.add_note(f"td.resume({str(self._folder)!r}) carries on from the last checkpoint")
        self._interrupts.__exit__(kind)

    def parts(self) -> dict[Part, bool]:
        """Those that have a file, and whether each is finished."""
        abouts = [_read(path, tensors=False)[1] for path in sorted(self._own.glob("part-*"))]
        return {Part(*about["part"]): about["finished"] for about in abouts}

    def finished_budget(self) -> int:
        """That of the result which is in the folder already, or 0."""
        return storage.read_about(self._folder)[0]["options"]["budget"] if (self._folder / storage.RUN).exists() else 0

    def read(self, part: Part) -> Arrays:
        return _read(self._own / _name(part))[0]

    def write(self, part: Part, arrays: Arrays, finished: bool) -> None:
        self._write(_name(part), arrays, {"part": part, "finished": finished})

    def tick(self, save: Callable[[], None]) -> None:
        """Call `save` if it is time, or if a signal has come."""
        began, signalled = time.monotonic(), self._interrupts.pending is not None
        if signalled:
            print(f"saving a checkpoint in '{self._folder}'", file=sys.stderr)
        if signalled or began >= self._due:
            save()
            now = time.monotonic()
            self._due = now + (max(EVERY, TIMES_LONGER * (now - began)) if self._every is None else self._every)
            self._interrupts.deliver()

    def finish(self, result: Result, state: Arrays) -> None:
        storage.write(result, self._folder, state)

    def _write(self, name: str, arrays: Arrays, about: dict[str, Any]) -> None:
        partial = self._own / "partial"
        try:
            self._own.mkdir(exist_ok=True)
            storage.write_tensors(arrays, partial, {"about": json.dumps(about | {"order": list(arrays)})})
            if self._interrupts.pending != signal.SIGINT:  # someone is waiting, and the machine stays up
                flush(partial)
            os.replace(partial, self._own / name)
        except (OSError, SafetensorError) as error:
            with contextlib.suppress(OSError):
                partial.unlink(missing_ok=True)
                self._own.rmdir()
            raise NoCheckpoint(
                f"a checkpoint could not be written to '{self._folder}', where any earlier one is unharmed: {error}"
            ) from error


def pending_plan(folder: Path) -> tuple[dict[str, Any], Rebuilder] | None:
    """The description of the folder's unfinished run, if it has one."""
    if not (folder / UNFINISHED / PLAN).exists():
        return None
    tensors, about = _read(folder / UNFINISHED / PLAN)
    return about, Rebuilder(tensors)


def _name(part: Part) -> str:
    return "part-{}-{}-{}.safetensors".format(*part)


def _read(path: Path, tensors: bool = True) -> tuple[Arrays, dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["about"])
            return {name: file.get_tensor(name).clone() for name in about["order"] if tensors}, about
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        advice = "" if path.name == PLAN else "; delete that file to run its learners again"
        raise SettingError(f"the checkpoint '{path}' cannot be read: {error}{advice}") from error
