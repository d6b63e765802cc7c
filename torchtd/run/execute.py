"""Carries out a plan part by part, with its callback and its checkpoints."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchtd.errors import SettingError, warn
from torchtd.results.result import Result
from torchtd.results.variant import Arrays
from torchtd.run.checkpoints import Checkpoints
from torchtd.run.extend import Earlier
from torchtd.run.gather import Gathered, Part
from torchtd.run.plan import Plan
from torchtd.run.progress import progress_bar
from torchtd.run.shard import Batch


def execute(plan: Plan, folder: Path | None = None, earlier: Earlier | None = None) -> Result:
    """Run `plan`, from the checkpoints in `folder` if it has any. It may extend the `earlier` run."""
    if folder is None:
        return _Execution(plan, None, None).run()
    with Checkpoints(folder, plan, extends=earlier is not None) as checkpoints:
        execution = _Execution(plan, checkpoints, earlier)
        result = execution.run()
        checkpoints.finish(result, execution.gathered.state())
    return result


class _Execution:
    def __init__(self, plan: Plan, checkpoints: Checkpoints | None, earlier: Earlier | None) -> None:
        self._plan, self._checkpoints, self._earlier = plan, checkpoints, earlier
        self.gathered, self._ends = Gathered(plan.jobs, plan.home), plan.jobs[0].bin_ends()
        self._begun = checkpoints.parts() if checkpoints else {}
        self._live: dict[Part, Batch] = {}
        self._unsaved: list[Part] = []  # finished since the last checkpoint
        self._learners_done = 0
        self._move_bar: Callable[[], None] = lambda: None

    def run(self) -> Result:
        plan, options, oversight = self._plan, self._plan.options, self._plan.oversight
        for part in (part for part, finished in self._begun.items() if finished):
            self._add(part, self._origin(part))
        self._unsaved.clear()
        each = options.envs * options.budget

        def used() -> int:
            return self._learners_done * each + sum(batch.used() for batch in self._live.values())

        with progress_bar(plan.grid.size * each, options.unit, oversight.progress, used) as self._move_bar:
            if oversight.client is not None:
                self._run_on(oversight.client)
            elif oversight.callback and not self._learners_done:
                self._run_together(self._parts(), oversight.callback)
            else:
                if oversight.callback:
                    warn("the callback is not called, because some of the run's learners have finished already")
                for part in self._parts():
                    self._run_together([part], None)
        ends = self._earlier.join(self.gathered.whole, self._ends) if self._earlier else self._ends
        return self._result(self.gathered, ends)

    def _parts(self) -> list[Part]:
        return [part for part in self._plan.parts(self._begun) if not self._begun.get(part)]

    def _origin(self, part: Part) -> Arrays:
        """What the learners of `part` start from, if not from scratch."""
        if self._checkpoints and part in self._begun:
            return self._checkpoints.read(part)
        if self._earlier:
            return self._earlier.rows(part)
        trainer, start = self._plan.trainers[part.variant], self._plan.options.start
        return start.rows(trainer.job.grid.part(part.learners), trainer.shapes) if start else {}

    def _run_on(self, client: Any) -> None:
        from torchtd.run import cluster  # dask is loaded only here

        cluster.size_shards(client, self._plan, self._tick)
        arriving = cluster.run_shards(client, self._plan, self._parts(), self._origin, self._tick)
        with contextlib.closing(arriving):
            for part, outcome in arriving:
                self._add(part, outcome)
                self._save()

    def _run_together(self, parts: Sequence[Part], callback: Callable[[Result], object] | None) -> None:
        trainers = self._plan.trainers
        self._live = {part: trainers[part.variant].batch(part.learners, self._origin(part)) for part in parts}
        for bins in range(self._first_pause() if callback else len(self._ends), len(self._ends) + 1):
            for part in parts:
                self._live[part].advance(bins, self._tick)
            if callback and self._stops(callback, bins):
                self._ends = self._ends[:bins]
                break
        # All finish before any is added, or a checkpoint could hold some that a callback stopped and some it did not.
        outcomes = [trainers[part.variant].finish(self._live[part], len(self._ends), self._tick) for part in parts]
        self._live = {}
        for part, outcome in zip(parts, outcomes, strict=True):
            self._add(part, outcome)

    def _first_pause(self) -> int:
        """How many bins end the first that no learner is past already, nor the result that this run will replace."""
        reached = max(int(batch.learners.budget.used.get().max()) for batch in self._live.values())
        beyond = self._checkpoints.finished_budget() + 1 if self._checkpoints else 0
        return 1 + int(np.searchsorted(self._ends, max(reached, beyond)))

    def _stops(self, callback: Callable[[Result], object], bins: int) -> bool:
        latest = Gathered(self._plan.jobs, self._plan.jobs[0].device)
        for part, batch in self._live.items():
            latest.add(part, batch.outcome(slice(bins - 1, bins)))
        try:
            return _is_true(callback(self._result(latest, self._ends[bins - 1 : bins])))
        except Exception:
            self._save()
            raise

    def _result(self, gathered: Gathered, ends: np.ndarray) -> Result:
        result = gathered.result(self._plan.settings, self._plan.grid, ends)
        result.options = dataclasses.replace(self._plan.options, budget=int(ends[-1]))
        return result

    def _add(self, part: Part, outcome: Arrays) -> None:
        self.gathered.add(part, outcome)
        self._unsaved.append(part)
        self._learners_done += len(part.learners)

    def _tick(self) -> None:
        self._move_bar()
        if self._checkpoints:
            self._checkpoints.tick(self._save)

    def _save(self) -> None:
        if self._checkpoints:
            while self._unsaved:
                self._checkpoints.write(self._unsaved[-1], self.gathered.take(self._unsaved[-1]), finished=True)
                self._unsaved.pop()
            for part, batch in self._live.items():
                self._checkpoints.write(part, batch.snapshot(), finished=False)


def _is_true(answer: Any) -> bool:
    """A callback's comparison may give an array: a mean over the seeds still has an axis for its one bin."""
    if "bool" not in str(getattr(answer, "dtype", "")):
        return answer is True
    if (count := math.prod(answer.shape)) != 1:
        raise SettingError(f"callback returned {count:,} truth values: make them one with .all() or .any()")
    return bool(answer.item())
