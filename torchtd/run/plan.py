"""Checks a training run before any work, and cuts it into parts that fit in memory."""

import math
import os
from collections.abc import Collection, Iterator
from typing import Any

import torch

from torchtd.config.checks import check_kind
from torchtd.config.component import FieldPath, is_deferred, narrowed, sweeps_in
from torchtd.config.grid import Grid
from torchtd.config.sweep import Sweep, changed, same, values_of
from torchtd.envs.base import time_limit, validate_env
from torchtd.errors import SettingError
from torchtd.ops.devices import check_device, free_bytes, readable
from torchtd.policies import as_policy
from torchtd.results.options import Options, Oversight
from torchtd.results.serialize import require_loaded
from torchtd.rules import Rule
from torchtd.run.gather import CPU, Part
from torchtd.run.metrics import parse_record
from torchtd.run.trainer import SUMMARY_BYTES, Trainer
from torchtd.step.acting import Acting, fit_together
from torchtd.step.job import Components, Job

SLICE_BYTES = 2**28  # on the CPU, where a larger batch is no faster
USABLE = 0.7  # of the free memory, which leaves room for traces to grow
BLOCK = 16  # learners that a thread takes at once


class Plan:
    def __init__(self, settings: Components, grid: Grid, options: Options, oversight: Oversight, saved: bool) -> None:
        self.grid, self.options, self.oversight = grid, options, oversight
        require_loaded(vars(settings) | {"record": options.record})
        local = oversight.client is None
        self._device = check_device(options.device) if local else CPU
        self._require(SUMMARY_BYTES * grid.size, CPU)
        metrics, probes = parse_record(options.record, grid)
        self.jobs = [self._job(*variant, metrics) for variant in grid.variants(settings)]
        self.trainers = [Trainer(job, options, probes, saved and options.can_extend) for job in self.jobs]
        self.settings = self._with_contents(self._with_defaults(settings))
        weights = options.keep_values * sum(trainer.weight_bytes * trainer.job.grid.size for trainer in self.trainers)
        self.home = self._device if weights <= USABLE * free_bytes(self._device) else CPU  # of the result's weights
        kept = sum(trainer.kept_bytes * trainer.job.grid.size for trainer in self.trainers)
        left = self._require(kept + weights * (self.home == CPU), CPU)
        room = left if self._device == CPU else free_bytes(self._device) - weights * (self.home != CPU)
        self.sizes = [self._slice_size(trainer, room) for trainer in self.trainers]  # learners in a part
        if oversight.callback and sum(map(self._working_bytes, self.trainers)) > room:
            raise SettingError("callback needs all the learners in memory at once: use fewer seeds or swept values")
        for trainer, size in zip(self.trainers, self.sizes, strict=True):
            if options.start:
                options.start.check(trainer.job.grid, trainer.shapes["weights"])
            trainer.check(range(size), alone=local and size == grid.size, runs_here=local)

    def parts(self, begun: Collection[Part]) -> Iterator[Part]:
        """Those that were begun, with the learners between them cut anew."""
        for variant, (job, size) in enumerate(zip(self.jobs, self.sizes, strict=True)):
            start, end = 0, Part(variant, job.grid.size, job.grid.size)
            for part in [*sorted(part for part in begun if part.variant == variant), end]:
                yield from (Part(variant, at, min(at + size, part.start)) for at in range(start, part.start, size))
                yield from [part] if part != end else []
                start = part.stop

    def _job(self, settings: Components, grid: Grid, metrics: tuple[str, ...]) -> Job:
        env, options, given = settings.env, self.options, settings.max_episode_steps
        validate_env(env)
        check_kind("rule", settings.rule, Rule, "td.QLearning()")
        assert env is not None
        parts = fit_together(env, settings.rule, as_policy(settings.policy), settings.features)
        limits = [time_limit(env, value) for value in values_of(given)]
        limit = changed(given, {"values": tuple(limits)}) if isinstance(given, Sweep) else limits[0]
        return Job(
            settings=Components(env, settings.rule, parts.policy, parts.features, settings.init, limit).checked(),
            grid=grid,
            source=Acting(options.budget, may_stick=limit is None),
            n_features=parts.n_features,
            n_actions=parts.n_actions,
            envs=options.envs,
            unit=options.unit,
            budget=options.budget,
            bins=min(options.bins, options.budget),
            update=options.update,
            metrics=metrics,
            dtype=options.dtype,
            device=self._device,
        )

    def _with_defaults(self, settings: Components) -> Components:
        """Fill in each argument that was left out, where all the variants got the same."""
        first = self.jobs[0].settings
        if not is_deferred(settings):
            return first
        left_out = {name: getattr(first, name) for name, value in vars(settings).items() if value is None}
        common = [
            name
            for name, value in left_out.items()
            if all(same(value, getattr(job.settings, name)) for job in self.jobs)
        ]
        return changed(settings, {name: left_out[name] for name in common})

    def _with_contents(self, settings: Components) -> Components:
        """A class may keep a file's contents in place of its path. Let a sweep of such paths do so too."""
        given, replaced = {path: sweep for path, sweep, _ in sweeps_in(settings)}, {}
        for number, axis in enumerate(self.grid.axes):
            for sweep in (sweep for sweep in axis.sweeps if sweep.splits and sweep.path in given):
                held = {sweep.values[job.grid.places(number, 0)]: _at(job.settings, sweep.path) for job in self.jobs}
                values = tuple(
                    held[label] if isinstance(value, str | os.PathLike) and isinstance(held[label], str) else value
                    for label, value in zip(sweep.values, given[sweep.path].values, strict=True)
                )
                if not same(values, given[sweep.path].values):
                    replaced[sweep.path] = changed(given[sweep.path], {"values": values, "labels": tuple(sweep.values)})
        return narrowed(settings, replaced)

    def _working_bytes(self, trainer: Trainer) -> int:
        """What a whole variant needs as one batch. The result then takes over its weights where they lie."""
        shared = trainer.weight_bytes * (self.options.keep_values and self.home == self._device)
        return (trainer.batch_bytes - shared) * trainer.job.grid.size

    def _slice_size(self, trainer: Trainer, room: int) -> int:
        learners, fitting = trainer.job.grid.size, USABLE * room
        together = bool(trainer.probes or self.oversight.callback)  # the user's functions see whole batches if they can
        wanted = fitting if together or self._device != CPU else min(fitting, SLICE_BYTES)
        if self.oversight.callback or self._working_bytes(trainer) <= wanted:
            return learners
        busy = busy_size(trainer, torch.get_num_threads())
        size = max(wanted // trainer.batch_bytes // busy, 1) * busy
        return int(max(min(size, fitting // trainer.batch_bytes, learners), 1))

    def _require(self, needed: int, device: torch.device) -> int:
        """The bytes that are left on `device`."""
        free = free_bytes(device)
        if needed > free:
            advice = "keep_values=False, or use" if self.options.keep_values else "record=[], or use"
            raise SettingError(
                f"{self.grid.size:,} learners need over {readable(needed)} of memory for their results, but {device} "
                f"has {readable(free)} free: pass {advice} fewer seeds, swept values or bins"
            )
        return free - needed


def _at(value: Any, path: FieldPath) -> Any:
    return _at(getattr(value, str(path[0]), None), path[1:]) if path else value


def busy_size(trainer: Trainer, threads: int) -> int:
    """The fewest learners that keep this many threads busy."""
    return threads * math.ceil(BLOCK / trainer.job.envs)
