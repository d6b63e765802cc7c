"""td.fit: learning from recorded episodes."""

import dataclasses
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd.config.axes import Axis
from torchtd.config.checks import check_choice, check_count, check_kind
from torchtd.config.grid import Grid
from torchtd.config.sweep import Setting
from torchtd.engines import ENGINES
from torchtd.episodes.episodes import Episodes
from torchtd.errors import SettingError
from torchtd.features import Features, Table
from torchtd.ops.devices import check_device, check_dtype, plain_tensors
from torchtd.policies import EpsilonGreedy
from torchtd.results import storage
from torchtd.results.result import Result
from torchtd.results.warm_start import Start
from torchtd.rules import LSTD, ExpectedSarsa, Rule
from torchtd.run.gather import over_variants
from torchtd.run.logged import Logged
from torchtd.run.metrics import ERRORS, parse_record
from torchtd.run.shard import engine_for, run
from torchtd.step.job import MAX_BINS, Components, Job
from torchtd.step.learners import Learners


@plain_tensors
def fit(
    episodes: Episodes,
    rule: Rule,
    *,
    features: Features | None = None,
    update: str = "step",
    init: Setting = 0.0,
    record: Any = None,
    bins: int = 100,
    engine: str = "auto",
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    out: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Result:
    """Learn from each dataset with each combination of swept settings. The other arguments are those of `td.train`.

    Args:
        update: "step" applies each increment at once, and "episode" applies their sum at the episode's end, both in
            one pass. "batch" gives the values at which repeated presentation of the whole set settles.
        init: The first value of every weight: a number or a sweep of them. Or one learner's weights.
    """
    check_kind("episodes", episodes, Episodes, "td.Episodes.from_frame(frame)")
    check_choice("update", update, ("step", "episode", "batch"))
    check_choice("engine", engine, ENGINES)
    dtype, device = check_dtype(dtype), check_device(device)
    start = None
    if isinstance(init, Tensor | np.ndarray) and init.ndim:
        start, init = Start.everywhere(init), 0.0
    settings = Components(None, rule, None, Table() if features is None else features, init)
    grid = Grid.over(settings, Axis("dataset", episodes.datasets) if episodes.datasets else Axis("seed", range(1)))
    metrics, probes = parse_record(record, grid)
    for name in (name for name in metrics if name in ERRORS):
        raise SettingError(
            f"record={name!r} needs exact values, which recorded episodes lack: pass a function of the weights"
        )
    if probes and update == "batch":
        raise SettingError("record cannot follow the weights under update='batch', which has only a final answer")

    def one(settings: Components, grid: Grid) -> Result:
        # Least squares is a batch method already.
        mode = "step" if update == "batch" and isinstance(settings.rule, LSTD) else update
        working = (torch.float64, torch.device("cpu")) if mode == "batch" else (dtype, device)
        check_kind("rule", settings.rule, Rule, "td.TD()")
        source = Logged(episodes, settings.rule, *working)
        job = _job(settings, grid, source, mode, metrics, check_count("bins", bins, MAX_BINS), start)
        job.miniature(2, 1)  # refuses what would not fit, before anything large is made
        if mode == "batch":
            from torchtd.run.batch_update import settle  # scipy is loaded only here

            result = settle(job, source, engine, progress)
            settled = result.variants[0]
            settled.arrays["weights"] = settled.weights.to(dtype).to(device)
        else:
            result = run(job, engine_for(job, engine), progress, probes)
        result.visits, result.states = source.visits, episodes.states
        result.actions = episodes.actions if source.n_actions else None
        return result

    with storage.saving(out) as write:
        result = over_variants(settings, grid, one)
        write(result)
    return result


@dataclasses.dataclass(frozen=True)
class _Job(Job):
    start: Start | None = None

    def learners(self, exact: Tensor | None = None) -> Learners:
        learners = super().learners(exact)
        values = learners.memory.values
        if self.start:
            self.start.check(self.grid, torch.Size(values.shape))
            for part in values, *learners.memory.estimates:
                part.flat.copy_(self.start.arrays[0]["weights"].flatten(1))
        return learners


def _job(
    settings: Components,
    grid: Grid,
    source: Logged,
    update: str,
    metrics: tuple[str, ...],
    bins: int,
    start: Start | None,
) -> Job:
    check_kind("features", settings.features, Features, "td.Table()")
    space = source.space()
    if space.n_observations is None and isinstance(settings.features, Table):
        raise SettingError("these episodes have continuous states: pass features, such as td.Tiles()")
    # The log does not say what policy acted, so an expectation is under the default one.
    policy = EpsilonGreedy() if isinstance(settings.rule, ExpectedSarsa) and settings.rule.target is None else None
    settings = dataclasses.replace(settings, policy=policy, features=settings.features.over(space)).checked()
    return _Job(
        settings=settings,
        grid=grid,
        source=source,
        n_features=settings.features.count(space.n_observations),
        n_actions=source.n_actions,
        envs=1,
        unit="episode",
        budget=int(source.counts.max()),
        bins=min(bins, int(source.counts.max())),
        update=update,
        metrics=metrics,
        dtype=source.dtype,
        device=source.device,
        start=start,
    )
