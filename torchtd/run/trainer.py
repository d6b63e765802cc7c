"""Makes batches of one variant's learners, and takes from each what the run keeps."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from torchtd.engines import Engine
from torchtd.results.options import Options
from torchtd.results.variant import Arrays, Variant
from torchtd.run.metrics import ERRORS, error_recording
from torchtd.run.shard import Batch, Probe, engine_for, first_reading, weights_of
from torchtd.step.job import DECIDING, Job

SUMMARY_BYTES = 64  # of a learner's counters, greedy return and number


class Trainer:
    """It holds all that a cluster's worker needs to run any part of `job`."""

    def __init__(self, job: Job, options: Options, probes: Mapping[str, Probe], keeps_state: bool) -> None:
        self.job, self.probes, self._keeps_state = job, probes, keeps_state
        self._engine_name, self._keeps_weights = options.engine, options.keep_values
        self._errors_required = options.record is not None
        self._has_errors = any(name in ERRORS for name in job.metrics) or (options.record is None and not job.n_actions)
        self._engines: dict[tuple[int, bool], Engine] = {}
        self._first: tuple[range, dict[str, Probe], Tensor | None] | None = None
        few = job.part(range(1)).miniature(2, 1)
        weights = weights_of(few)
        self.shapes = {name: array.shape[1:] for name, array in weights.items()}
        self.weight_bytes = sum(array[0].nbytes for array in weights.values())
        curve_bytes = job.bins * job.dtype.itemsize
        self.kept_bytes = SUMMARY_BYTES + curve_bytes * (
            len(job.metrics) + len(probes) + self._has_errors + keeps_state
        )
        self.batch_bytes = few.state.bytes_per_learner + self.kept_bytes + self._has_errors * self.weight_bytes
        if keeps_state:
            tied = sum(slot[0].nbytes for slot in few.curves.of_this_budget)
            self.kept_bytes += few.state.bytes_per_learner - self.weight_bytes - tied

    def check(self, first: range, alone: bool, runs_here: bool) -> None:
        """Raise now what a later part would. `alone` says that the rows `first` are the whole run."""
        job = self.job
        if self._has_errors and (len(first) < job.grid.size or not runs_here):
            kinds = job.grid.groups(np.arange(job.grid.size), *DECIDING)
            probes, exact = self._recording(job.part(np.array([group[0] for group in kinds])))
            self._has_errors = bool(probes) or exact is not None
        for name, probe in () if alone else self.probes.items():
            first_reading(name, probe, weights_of(job.part(range(1)).miniature(2, 1))["weights"])
        if runs_here:
            self._first = first, *self._recording(job.part(first))
            self._engine(job.part(first), self._first[2])

    def batch(self, rows: range, origin: Arrays) -> Batch:
        job = dataclasses.replace(self.job.part(rows), level=bool(origin.get("level", True)))
        ready, self._first = self._first, None
        probes, exact = ready[1:] if ready and ready[0] == rows else self._recording(job)
        batch = Batch(job, self._engine(job, exact), {**self.probes, **probes}, exact)
        batch.load(origin)
        return batch

    def finish(self, batch: Batch, bins: int, report: Callable[[], None]) -> Arrays:
        """The outcome of a batch that has run for this many bins."""
        batch.learners.curves.close()
        outcome = batch.outcome(slice(bins))
        if self._keeps_state:
            counts = batch.learners.curves.counts(slice(bins))
            outcome |= batch.state() | ({} if counts is None else {"counts": counts})
        if self._keeps_weights:
            return outcome
        variant = Variant(batch.job.settings, batch.job.grid, batch.job.n_actions, batch.weights)
        if variant.has_greedy_return():
            returns = variant.greedy_returns(outcome["summary/diverged"].cpu().numpy(), report)
            outcome["greedy"] = torch.from_numpy(returns.T)
        return {name: array for name, array in outcome.items() if name not in batch.weights}

    def _recording(self, job: Job) -> tuple[dict[str, Probe], Tensor | None]:
        return error_recording(job, required=self._errors_required) if self._has_errors else ({}, None)

    def _engine(self, job: Job, exact: Tensor | None) -> Engine:
        key = job.grid.size, job.level
        if key not in self._engines:
            self._engines[key] = engine_for(job, self._engine_name, exact)
        return self._engines[key]
