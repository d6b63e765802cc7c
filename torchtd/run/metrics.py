"""Turns `record=` into the curves of a training run."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd.config.axes import RESERVED
from torchtd.config.grid import Grid
from torchtd.errors import NeverTerminates, SettingError, warn
from torchtd.features import Table
from torchtd.features.predict import predict
from torchtd.memory.entries import DENSE_LIMIT
from torchtd.rules import Rule
from torchtd.run.shard import Probe
from torchtd.step.curves import EPISODE_METRICS, mean_square
from torchtd.step.job import DECIDING, Job

WEIGHTED = ("ve", "pbe")
ERRORS = ("rms", *WEIGHTED)
METRICS = (*EPISODE_METRICS, *ERRORS)


def parse_record(record: Any, grid: Grid) -> tuple[tuple[str, ...], dict[str, Probe]]:
    """The built-in metrics that are asked for, and the user's functions by name."""
    if record is None:
        return ("return", "length"), {}
    names: list[str] = []
    probes: dict[str, Probe] = {}
    taken = {*METRICS, *RESERVED, *(each.name for axis in grid.axes for each in (axis, *axis.members))}
    single = isinstance(record, str | Mapping) or not isinstance(record, Iterable)
    for item in [record] if single else record:
        if isinstance(item, str) and item in METRICS:
            names.append(item)
            continue
        for name, probe in item.items() if isinstance(item, Mapping) else [(getattr(item, "__name__", "metric"), item)]:
            if not callable(probe):
                raise SettingError(
                    f"record takes {', '.join(map(repr, METRICS))} or functions of the weights, got {probe!r}"
                )
            name = "metric" if name == "<lambda>" else name
            if not isinstance(name, str) or "/" in name or name in {*taken, *probes, ""}:
                raise SettingError(f"record cannot use the name {name!r}: pass {{'another name': function}}")
            probes[name] = probe
    return tuple(names), probes


def error_recording(job: Job, required: bool) -> tuple[dict[str, Probe], Tensor | None]:
    """How to record the errors: by probes, or the RMS error inside the step against the values that are returned."""
    probes, exact = _rms(job, required) if "rms" in job.metrics or not required else ({}, None)
    return probes | _weighted(job), exact


def _weighted(job: Job) -> dict[str, Probe]:
    if not (names := [name for name in WEIGHTED if name in job.metrics]):
        return {}
    from torchtd.exact.projection import measures  # scipy is loaded only here

    try:
        _require_state_values(job)
        return measures(names, job.grid, job.settings, "it")
    except (SettingError, NeverTerminates) as error:
        raise SettingError(f"record={(names[0] if len(names) == 1 else names)!r} is not possible: {error}") from error


def _require_state_values(job: Job) -> None:
    if job.n_actions:
        raise SettingError("it measures state values, and this rule learns action values")


def _rms(job: Job, required: bool) -> tuple[dict[str, Probe], Tensor | None]:
    try:
        exact = _exact_values(job)
    except (SettingError, NeverTerminates) as error:
        if required:
            raise SettingError(f"record='rms' is not possible: {error}") from error
        if isinstance(error, NeverTerminates):
            warn(f"the run has no 'rms' curve: {error}")
        return {}, None
    features = job.settings.features
    in_step = type(job.settings.rule).finish is Rule.finish
    if in_step and isinstance(features, Table) and job.envs == 1 and job.n_features <= DENSE_LIMIT:
        return {}, exact
    if features.linear and not isinstance(features, Table) and job.device.type == "cpu":
        with contextlib.suppress(SettingError):  # the features may be too many for one matrix
            return {"rms": _linear_mean_square(job, exact)}, None
    every = torch.arange(exact.shape[1], device=job.device)

    def probe(weights: Tensor) -> Tensor:
        values = weights if isinstance(features, Table) else predict(job.grid, job.settings, weights, every)
        return mean_square(values, exact)

    return {"rms": probe}, None


def _linear_mean_square(job: Job, exact: Tensor) -> Probe:
    """Straight from the weights, which are often far fewer than the states."""
    from torchtd.exact.measures import Measure, by_group, weighted_error
    from torchtd.exact.spans import feature_matrix

    def of(first: int) -> Measure:
        states = exact.shape[1]
        matrix = feature_matrix(job.grid.pick(job.settings, first).features, np.arange(states), job.n_features)
        error = weighted_error(matrix, exact[first].double().numpy(), np.full(states, 1 / states))
        return lambda weights: error(weights).square()

    groups = list(job.grid.groups(np.arange(job.grid.size), *DECIDING))
    return by_group(groups, [of(int(group[0])) for group in groups])


def _exact_values(job: Job) -> Tensor:
    """[learner, state], each at the learner's own discount, environment and policy."""
    _require_state_values(job)
    exact, learners = None, np.arange(job.grid.size)
    for group in job.grid.groups(learners, ("env",), ("policy",), ("rule", "gamma"), ("rule", "target")):
        settings = job.grid.pick(job.settings, int(group[0]))
        mdp = settings.env.model() if settings.env else None
        if settings.env is None or mdp is None:
            raise SettingError("env has no model() to give exact values")
        if mdp.observations is not None:
            raise SettingError("env shows the learner only a part of its state")
        from torchtd.exact import evaluate  # scipy is loaded only here

        gamma = settings.env.gamma if settings.rule.gamma is None else settings.rule.gamma
        values = evaluate(mdp, getattr(settings.rule, "target", None) or settings.policy, gamma=gamma).v
        if not values.isfinite().all():
            raise NeverTerminates("some exact values are not finite")
        if exact is None:
            exact = torch.empty(len(learners), len(values), dtype=job.dtype)
        exact[group] = values.to(job.dtype)
    assert exact is not None
    return exact.to(job.device)
