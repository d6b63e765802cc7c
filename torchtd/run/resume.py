"""td.resume: finishing a run from its folder, or extending its budget."""

import dataclasses
import os
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from torchtd.config.sweep import changed
from torchtd.errors import SettingError, warn
from torchtd.ops.devices import plain_tensors
from torchtd.results import storage
from torchtd.results.folders import held
from torchtd.results.options import Callback, Options, Oversight, budget_of
from torchtd.results.result import Result
from torchtd.results.serialize import alike
from torchtd.run.checkpoints import pending_plan
from torchtd.run.execute import execute
from torchtd.run.extend import Earlier
from torchtd.run.plan import Plan

OWN = ("env", "rule", "policy", "features", "record")


@plain_tensors
def resume(
    folder: str | os.PathLike[str],
    steps: int | None = None,
    episodes: int | None = None,
    progress: bool | None = None,
    client: Any = None,
    *,
    callback: Callback | None = None,
    checkpoint_every: float | None = None,
    device: torch.device | str | None = None,
    **own: Any,
) -> Result:
    """Finish the run in `folder`, with the result that it would have had without the interruption.

    Args:
        steps, episodes: A larger total budget, for a run that is finished or not.
        device: Another device than the run's own.
        own: `env`, `rule`, `policy`, `features` or `record` as `td.train` got them, where they hold your own classes
            or functions. A folder only describes those, because loading runs no code.
    """
    for name in own.keys() - set(OWN):
        raise SettingError(f"resume cannot change {name}: it takes steps or episodes, and {', '.join(OWN)} again")
    oversight = Oversight(progress, callback, client, checkpoint_every).checked(folder)
    with held(folder) as folder:
        storage.publish(folder)
        pending, finished = pending_plan(folder), (folder / storage.RUN).exists()
        if not pending and not finished:
            raise SettingError(f"'{folder}' holds no torchtd run to resume")
        with storage.reading(folder):
            about, rebuilder = pending or storage.read_about(folder)
            settings, grid, options = storage.rebuild_about(about, rebuilder)
        if options is None:
            raise SettingError(f"the run in '{folder}' comes from td.fit, which has nothing to resume")
        budget = _budget(options, steps, episodes)
        given = {name: value for name, value in own.items() if name != "record"}
        changes = {"record": own.get("record", options.record), "device": device or options.device}

        def planned(budget: int) -> Plan:
            again = dataclasses.replace(options, budget=budget, **changes)
            plan = Plan(changed(settings, given), grid, again, oversight, saved=True)
            _require_unchanged(own, vars(plan.settings) | changes, vars(settings) | {"record": options.record})
            return plan

        def carry_out(budget: int, extends: bool) -> Result:
            earlier = Earlier(storage.load(folder), storage.read_state(folder)) if extends else None
            return execute(planned(budget), folder, earlier)  # planned last, for the memory that is left

        saved_by = about["versions"]["torchtd"]
        if pending and saved_by != version("torchtd"):
            raise SettingError(f"the run in '{folder}' can be finished only by torchtd {saved_by}, which began it")
        if pending:
            result = carry_out(options.budget, about["extends"])
            if budget == options.budget or result.bin_ends[-1] < options.budget:  # or the callback stopped it
                return result
        elif budget == options.budget:
            return _with_classes(storage.load(folder), planned(budget)) if own else storage.load(folder)
        if why := _why_not_extended(options, folder, saved_by):
            warn(f"the longer run starts again from its first step, because {why}")
        return carry_out(budget, extends=not why)


def _budget(options: Options, steps: Any, episodes: Any) -> int:
    if steps is None and episodes is None:
        return options.budget
    unit, budget = budget_of(steps, episodes)
    if unit != options.unit or budget < options.budget:
        raise SettingError(
            f"the run has {options.unit}s={options.budget:,}, so the new total must be at least that many "
            f"{options.unit}s; got {unit}s={budget:,}"
        )
    return budget


def _require_unchanged(names: Iterable[str], now: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in (name for name in names if not alike(now[name], saved[name])):
        raise SettingError(f"{name} must be as it was when the run began, {saved[name]!r}; got {now[name]!r}")


def _with_classes(result: Result, plan: Plan) -> Result:
    """A loaded result, with the user's own classes in place of their descriptions."""
    for variant in result.variants:
        variant.settings = next(job.settings for job in plan.jobs if variant.grid.numbers[0] in job.grid.numbers)
    return dataclasses.replace(result, settings=plan.settings, options=plan.options)


def _why_not_extended(options: Options, folder: Path, saved_by: str) -> str | None:
    if not options.keep_values:
        return "keep_values=False dropped the weights"
    if not options.can_extend:
        return "the environments that finished their episodes first have waited for the others"
    if saved_by != version("torchtd"):
        return f"torchtd {saved_by} saved it"
    return None if (folder / storage.STATE).exists() else f"'{folder}' has no {storage.STATE}"
