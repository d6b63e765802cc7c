"""Decides when a run saves its checkpoints: every so often, and on a signal."""

import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from torchtd.results import storage
from torchtd.results.description import Description
from torchtd.results.result import Result
from torchtd.results.unfinished import Unfinished
from torchtd.results.variant import Arrays
from torchtd.run.interrupts import Interrupts
from torchtd.run.outcome import Part
from torchtd.run.plan import Plan

EVERY = 30.0  # seconds
TIMES_LONGER = 25  # by default the run goes on this much longer than its last checkpoint took


class Checkpoints:
    def __init__(self, folder: Path, plan: Plan, extends: bool) -> None:
        self._folder, self._plan, self._extends = folder, plan, extends
        self._files = Unfinished(folder)
        self._is_new = not self._files.exists()
        self._interrupts = Interrupts()

    def __enter__(self) -> "Checkpoints":
        if self._is_new:
            self._files.begin(Description(self._plan.settings, self._plan.grid, self._plan.options, self._extends))
        self._schedule(last_took=0)
        self._interrupts.__enter__()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        if error and self._is_new and not self._files.has_progress():  # nothing is lost, and the folder is free again
            self._files.discard()
        elif error:
            error.add_note(f"td.resume({str(self._folder)!r}) carries on from the last checkpoint")
        self._interrupts.__exit__(kind)

    def parts(self) -> dict[Part, bool]:
        """Those that have a file, and whether each is finished."""
        found = self._files.parts([job.grid.size for job in self._plan.jobs])
        return {Part(*span): finished for span, finished in found.items()}

    def finished_budget(self) -> int:
        """That of the result which is in the folder already, or 0."""
        return storage.finished_budget(self._folder)

    def read(self, part: Part) -> Arrays:
        return self._files.read(part)

    def write(self, part: Part, arrays: Arrays, finished: bool) -> None:
        hurried = self._interrupts.pending == signal.SIGINT  # someone is waiting, and the machine stays up
        self._files.write(part, arrays, finished, durable=not hurried)

    def tick(self, save: Callable[[], None]) -> None:
        """Call `save` if it is time, or if a signal has come."""
        began, signalled = time.monotonic(), self._interrupts.pending is not None
        if signalled:
            print(f"saving a checkpoint in '{self._folder}'", file=sys.stderr)
        if signalled or began >= self._due:
            save()
            self._schedule(last_took=time.monotonic() - began)
            self._interrupts.deliver()

    def finish(self, result: Result, state: Arrays) -> None:
        storage.write(result, self._folder, state)

    def _schedule(self, last_took: float) -> None:
        every = self._plan.oversight.checkpoint_every
        if every is None:
            every = max(EVERY, TIMES_LONGER * last_took)
        self._due = time.monotonic() + every
