"""Puts the parts of a job's learners together, at their start."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torchtd.budget import Clock, EpisodeBudget, StepBudget
from torchtd.memory import Memory
from torchtd.noise import Noise, stream_keys
from torchtd.recording import Recorder
from torchtd.settings import Sweep, changed
from torchtd.state import State
from torchtd.step import Learners
from torchtd.weights import Weights

if TYPE_CHECKING:
    from torchtd.job import Job


def assemble(job: "Job", state: State, numbers: np.ndarray, exact: Tensor | None) -> Learners:
    """The learners with these numbers in the job's grid, in the tensors of `state`."""
    settings, gamma = job.settings, 1.0 if job.settings.env is None else job.settings.env.gamma
    if settings.rule.gamma is None and not isinstance(gamma, Sweep):
        settings = changed(settings, {"rule": changed(settings.rule, {"gamma": float(gamma)})})
    bound = job.grid.bind(settings, numbers, state)
    rule = bound.rule
    if rule.gamma is None and bound.env is not None:
        rule = changed(rule, {"gamma": bound.env.gamma})
    seeds = torch.from_numpy(job.grid.seeds(numbers))
    keys = stream_keys(seeds[:, None], torch.arange(state.envs)).ravel()
    noise = Noise(state.constant(keys, torch.int64), state.dtype)
    values = Weights(state, bound.features, job.n_features, job.n_actions, bound.init, job.update)
    if (allowed := job.source.allowed(numbers)) is not None:
        values.allowed = state.adopt(allowed)
    memory, clock = Memory(values), Clock(state)
    budget = StepBudget(state, clock) if job.unit == "step" else _episode_budget(job, state, clock, numbers)
    experience = job.source.experience(state, bound, numbers, noise)
    recorder = Recorder(state, job.metrics, job.budget, job.bins, values, exact)
    kept = job.settings.rule.memory(memory)
    budget.aim(job.budget)
    return Learners(state, rule, memory, kept, experience, noise, clock, budget, recorder)


def _episode_budget(job: "Job", state: State, clock: Clock, numbers: np.ndarray) -> EpisodeBudget:
    episodes = state.constant(job.source.episodes(numbers), torch.int64)
    return EpisodeBudget(state, clock, episodes, job.source.may_stick)
