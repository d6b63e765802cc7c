"""td.fit: learning from recorded episodes."""

import dataclasses
import functools
import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd import storage
from torchtd.devices import check_device, check_dtype, plain_tensors
from torchtd.engines import ENGINES
from torchtd.episodes import UNKNOWN, Episodes
from torchtd.errors import SettingError
from torchtd.experience import Log, Replay
from torchtd.features import Table
from torchtd.job import MAX_BINS, Job, Settings
from torchtd.metrics import parse_record
from torchtd.noise import Noise
from torchtd.result import Result, logged_actions
from torchtd.rules import Rule
from torchtd.runner import engine_for, run
from torchtd.settings import Setting, check_choice, check_count, check_kind
from torchtd.state import State
from torchtd.sweep import Axis, Grid, on_device


@plain_tensors
def fit(
    episodes: Episodes,
    rule: Rule,
    *,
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
    """
    check_kind("episodes", episodes, Episodes, "td.Episodes.from_frame(frame)")
    check_kind("rule", rule, Rule, "td.TD()")
    check_choice("update", update, ("step", "episode", "batch"))
    check_choice("engine", engine, ENGINES)
    if episodes.states is None:
        raise SettingError("episodes must have whole numbers or labels as their states")
    settings = Settings(None, rule, None, Table(), init).checked()
    grid = Grid.over(settings, Axis("dataset", episodes.datasets) if episodes.datasets else Axis("seed", range(1)))
    metrics, probes = parse_record(record, grid)
    if "rms" in metrics:
        raise SettingError(
            "record='rms' needs exact values, which recorded episodes lack: pass a function of the weights"
        )
    if probes and update == "batch":
        raise SettingError("record cannot follow the weights under update='batch', which has only a final answer")
    n_actions, dtype, device = _action_count(episodes, rule), check_dtype(dtype), check_device(device)
    working = (torch.float64, torch.device("cpu")) if update == "batch" else (dtype, device)
    source = Logged(episodes, n_actions, *working)
    job = Job(
        settings=settings,
        grid=grid,
        source=source,
        n_features=len(episodes.states),
        n_actions=n_actions,
        envs=1,
        unit="episode",
        budget=int(source.counts.max()),
        bins=min(check_count("bins", bins, MAX_BINS), int(source.counts.max())),
        update=update,
        metrics=metrics,
        dtype=working[0],
        device=working[1],
    )
    job.miniature(2, 1)  # refuses what would not fit, before anything large is made
    with storage.saving(out) as write:
        if update == "batch":
            from torchtd.settling import settle  # scipy is loaded only here

            result = settle(job, source.log, source.dataset_of_row, source.visits, engine, progress)
            result.stored_weights = result.weights.to(dtype).to(device)
        else:
            result = run(job, engine_for(job, engine), progress, probes)
        result.visits, result.states = source.visits, episodes.states
        result.actions = episodes.actions if n_actions else None
        write(result)
    return result


def _action_count(episodes: Episodes, rule: Rule) -> int:
    if not rule.learns_actions(episodes.actions is not None, fixed_policy=False):
        return 0
    if episodes.actions is None or episodes.next_action is None:
        raise SettingError(f"rule {type(rule).__name__} learns action values, but the episodes have no action column")
    if rule.on_policy and (episodes.next_action[episodes.truncated] == UNKNOWN).any():
        raise SettingError(f"rule {type(rule).__name__} needs next_action wherever an episode is cut short")
    return len(episodes.actions)


@dataclasses.dataclass
class Logged:
    """Recorded episodes as the source of a job. A learner's dataset is its place on the grid's last axis."""

    recorded: Episodes
    n_actions: int
    dtype: torch.dtype
    device: torch.device
    may_stick = False

    def __post_init__(self) -> None:
        steps, blank = self.recorded, np.zeros_like(self.recorded.state)
        self.counts = np.bincount(steps.dataset)
        self.dataset_of_row = np.repeat(steps.dataset, steps.lengths)
        self._first = steps.starts[np.cumsum(self.counts) - self.counts]
        numbers = steps.state, steps.action, steps.next_state, steps.next_action
        obs, action, next_obs, next_action = (
            torch.from_numpy((blank if column is None else column.clip(0)).astype(np.int32)) for column in numbers
        )
        reward, terminated, truncated = map(torch.from_numpy, (steps.reward, steps.terminated, steps.truncated))
        log = Log(obs, action, reward, next_obs, next_action, terminated, truncated)
        self.log: Log = on_device(log, self.dtype, self.device)

    @functools.cached_property
    def visits(self) -> Tensor:
        shape = (len(self.counts), len(self.recorded.states or ()), *([self.n_actions] if self.n_actions else []))
        places = (self.dataset_of_row, self.recorded.state, self.log.action.cpu().numpy())[: len(shape)]
        return torch.from_numpy(np.bincount(np.ravel_multi_index(places, shape), minlength=math.prod(shape))).view(
            shape
        )

    def experience(self, state: State, bound: Settings, learners: np.ndarray, noise: Noise) -> Replay:
        return Replay(state, self.log, self._first[learners % len(self.counts)])

    def episodes(self, learners: np.ndarray) -> np.ndarray:
        return self.counts[learners % len(self.counts)]

    def allowed(self, learners: np.ndarray) -> Tensor | None:
        return logged_actions(self.visits[learners % len(self.counts)]).to(self.device) if self.n_actions else None
