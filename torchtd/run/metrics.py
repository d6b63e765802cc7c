"""Turns `record=` into the curves of a run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtd.config.axes import RESERVED
from torchtd.config.grid import Grid
from torchtd.errors import NeverTerminates, SettingError, warn
from torchtd.features import Table
from torchtd.memory.entries import DENSE_LIMIT
from torchtd.results.variant import Variant
from torchtd.rules import Rule
from torchtd.rules.targets import deciding_settings, target_of
from torchtd.step.curves import EPISODE_METRICS, mean_square
from torchtd.step.job import Job

WEIGHTED = ("ve", "pbe")
ERRORS = ("rms", *WEIGHTED)
METRICS = (*EPISODE_METRICS, *ERRORS)

# From the weights of some learners, [learner, feature(, action)], to a number or an array for each
Probe = Callable[[Tensor], Tensor]


class Errors(NamedTuple):
    """How a batch records its errors."""

    probes: dict[str, Probe]
    exact: Tensor | None  # [learner, state], where the step itself takes the RMS error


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


def first_reading(name: str, probe: Probe, weights: Tensor) -> Tensor:
    first = probe(weights)
    if first is None:
        raise SettingError(f"record function {name!r} must return one row for each learner, got None")
    first = torch.as_tensor(first)
    if first.shape[:1] != weights.shape[:1]:
        raise SettingError(
            f"record function {name!r} must return one row for each learner, got shape {list(first.shape)}"
        )
    return first


def with_errors(job: Job, by_default: bool) -> Job:
    """Add the RMS error where it is recorded by default, and decide where it is taken."""
    settings, metrics = job.settings, job.metrics
    if settings.env is None:
        if asked := [name for name in metrics if name in ERRORS]:
            raise SettingError(
                f"record={asked[0]!r} needs exact values, which recorded episodes lack: pass a function of the weights"
            )
    elif by_default and not job.n_actions:
        metrics = (*metrics, "rms")
    small_table = isinstance(settings.features, Table) and job.n_features <= DENSE_LIMIT and not job.n_actions
    in_step = "rms" in metrics and small_table and job.envs == 1 and type(settings.rule).finish is Rule.finish
    return dataclasses.replace(job, metrics=metrics, rms_in_step=in_step)


def checked_errors(job: Job, required: bool, whole: bool) -> tuple[Job, Errors | None]:
    """The job, less a default curve that proves impossible. If it runs `whole`, its errors come with it."""
    asked = [name for name in ERRORS if name in job.metrics]
    if not asked:
        return job, None
    try:
        if whole:
            return job, errors_of(job)
        kinds = job.grid.groups(np.arange(job.grid.size), *deciding_settings(job.settings.rule))
        errors_of(job.part(np.array([group[0] for group in kinds])))
        return job, None
    except (SettingError, NeverTerminates) as error:
        if required:
            raise SettingError(
                f"record={(asked[0] if len(asked) == 1 else asked)!r} is not possible: {error}"
            ) from error
        if isinstance(error, NeverTerminates):
            warn(f"the run has no 'rms' curve: {error}")
    metrics = tuple(name for name in job.metrics if name != "rms")
    return dataclasses.replace(job, metrics=metrics, rms_in_step=False), None


def errors_of(job: Job) -> Errors:
    if job.n_actions and any(name in ERRORS for name in job.metrics):
        raise SettingError("it measures state values, and this rule learns action values")
    probes: dict[str, Probe] = {}
    exact = _exact_values(job) if "rms" in job.metrics else None
    if exact is not None and not job.rms_in_step:
        probes["rms"] = _mean_square(job, exact)
    if weighted := [name for name in WEIGHTED if name in job.metrics]:
        from torchtd.exact.projection import measures  # scipy is loaded only here

        probes |= measures(weighted, job.grid, job.settings, "it")
    return Errors(probes, exact if job.rms_in_step else None)


def _mean_square(job: Job, exact: Tensor) -> Probe:
    features = job.settings.features
    if features.linear and not isinstance(features, Table) and job.device.type == "cpu":
        with contextlib.suppress(SettingError):  # the features may be too many for one matrix
            return _linear_mean_square(job, exact)
    return lambda weights: mean_square(Variant(job.settings, job.grid, 0, {"weights": weights}).values(), exact)


def _linear_mean_square(job: Job, exact: Tensor) -> Probe:
    """Straight from the weights, which are often far fewer than the states."""
    from torchtd.exact.measures import Measure, by_group, weighted_error
    from torchtd.exact.spans import feature_matrix

    def of(first: int) -> Measure:
        states = exact.shape[1]
        matrix = feature_matrix(job.grid.pick(job.settings, first).features, np.arange(states), job.n_features)
        error = weighted_error(matrix, exact[first].double().numpy(), np.full(states, 1 / states))
        return lambda weights: error(weights).square()

    groups = list(job.grid.groups(np.arange(job.grid.size), *deciding_settings(job.settings.rule)))
    return by_group(groups, [of(int(group[0])) for group in groups])


def _exact_values(job: Job) -> Tensor:
    """[learner, state], each at the learner's own discount, environment and policy."""
    exact, learners = None, np.arange(job.grid.size)
    deciding = [path for path in deciding_settings(job.settings.rule) if path[0] in ("env", "policy", "rule")]
    for group in job.grid.groups(learners, *deciding):
        settings = job.grid.pick(job.settings, int(group[0]))
        mdp = settings.env.compact_model() if settings.env else None
        if settings.env is None or mdp is None:
            raise SettingError("env has no model() to give exact values")
        if mdp.observations is not None:
            raise SettingError("env shows the learner only a part of its state")
        from torchtd.exact import evaluate  # scipy is loaded only here

        gamma = settings.env.gamma if settings.rule.gamma is None else settings.rule.gamma
        values = evaluate(settings.env, target_of(settings.rule, settings.policy), gamma=gamma).v
        if not values.isfinite().all():
            raise NeverTerminates("some exact values are not finite")
        if exact is None:
            exact = torch.empty(len(learners), len(values), dtype=job.dtype)
        exact[group] = values.to(job.dtype)
    assert exact is not None
    return exact.to(job.device)
