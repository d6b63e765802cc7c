"""Puts the parts of a job's learners together, at their start."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torchtd.config.sweep import Sweep, changed
from torchtd.errors import SettingError
from torchtd.features import Network, Table
from torchtd.memory.memory import Memory, new_weights
from torchtd.memory.weights import Layout
from torchtd.ops.noise import Noise, stream_keys
from torchtd.ops.state import State
from torchtd.schedules import VisitDecay
from torchtd.step.budget import Clock, EpisodeBudget, StepBudget
from torchtd.step.curves import Curves
from torchtd.step.learners import Learners

if TYPE_CHECKING:
    from torchtd.step.job import Job


def assemble(job: "Job", state: State, numbers: np.ndarray, exact: Tensor | None) -> Learners:
    """The learners with these numbers in the job's grid, in the tensors of `state`."""
    settings, gamma = job.settings, 1.0 if job.settings.env is None else job.settings.env.gamma
    if settings.rule.gamma is None and not isinstance(gamma, Sweep):
        settings = changed(settings, {"rule": changed(settings.rule, {"gamma": float(gamma)})})
    bound = job.grid.bind(settings, numbers, state)
    rule = bound.rule
    if rule.gamma is None and bound.env is not None:
        rule = changed(rule, {"gamma": bound.env.gamma})
    step_sizes = rule.alpha if isinstance(rule.alpha, VisitDecay) else None
    if step_sizes:
        if not isinstance(bound.features, Table):
            raise SettingError(
                "alpha=VisitDecay() counts the visits to a table's entries, so it needs features=Table()"
            )
        rule = changed(rule, {"alpha": state.setting("alpha", 1.0, state.dtype)})
    seeds = job.grid.seeds(numbers)
    keys = stream_keys(torch.from_numpy(seeds)[:, None], torch.arange(state.envs)).ravel()
    noise = Noise(state.constant(keys, torch.int64), state.dtype)
    init = bound.features.initial(seeds) if isinstance(bound.features, Network) else bound.init
    if isinstance(bound.features, Network) and settings.init != 0:
        raise SettingError("init cannot be a number for a Network, whose factory makes its first weights")
    allowed = job.source.allowed(state, bound, numbers)
    values = new_weights(
        Layout(state, bound.features, job.n_features, job.n_actions, init, job.update, allowed, step_sizes)
    )
    clock = Clock(state)
    budget = StepBudget(state, clock) if job.unit == "step" else _episode_budget(job, state, clock, numbers)
    experience = job.source.experience(state, bound, numbers, noise, settings.rule.needs_prob)
    curves = Curves(state, job.metrics, job.budget, job.bins, values, exact)
    memory = Memory(values, experience.observation)
    kept = job.settings.rule.memory(memory)
    budget.aim(job.budget)
    return Learners(state, rule, memory, kept, experience, noise, clock, budget, curves)


def _episode_budget(job: "Job", state: State, clock: Clock, numbers: np.ndarray) -> EpisodeBudget:
    episodes = state.constant(job.source.episodes(numbers), torch.int64)
    return EpisodeBudget(state, clock, episodes, job.source.may_stick)
