"""Which learners need float64, where the user names no dtype.

Rounding drops an increment below 2⁻²⁴ of a float32 weight. A value that is a share `e` short of its answer moves by
about α·e / horizon of itself per update, so it stalls at e = 2⁻²⁴·horizon / α. Each update also rounds away 2⁻²⁴ at
most, so a short run is safe at any α. The choice rests on a learner's own settings and budget, and never on its sweep.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtd.config.component import FieldPath, replace_settings
from torchtd.config.sweep import Setting, Sweep
from torchtd.features import Table
from torchtd.schedules import Schedule, VisitDecay
from torchtd.step.job import Job

MOST_ROUNDINGS = 2**16  # of 2⁻²⁴ each, which leave a value at most 0.4% short
EPISODE = 256  # steps. It is taken for the length of an episode, which is also the horizon at γ = 1


def needs_float64(job: Job) -> np.ndarray:
    """A flag for each learner of the job."""
    learners = np.arange(job.grid.size)
    steps, episodes = job.source.budget(job.grid.places(-1, learners))
    steps = EPISODE * episodes if steps is None else steps
    episodes = steps / EPISODE if episodes is None else episodes
    if np.max(steps) <= MOST_ROUNDINGS:
        return np.zeros(len(learners), bool)

    def column(path: FieldPath, value: Setting, real: bool) -> Tensor:
        return _column(job.grid.column(path, value, learners) if isinstance(value, Sweep) else value)

    def halfway(value: Any) -> Tensor:
        """What a schedule does in its last steps alone, such as reaching 0, leaves no time to stall."""
        if isinstance(value, VisitDecay):
            return value.at(_column(steps / 2)[:, None], 1.0)[:, 0]
        return value.at(_column(steps / 2), _column(episodes / 2)) if isinstance(value, Schedule) else _column(value)

    bound = replace_settings(job.settings, column)
    rule, features = bound.rule, job.settings.features
    task_gamma = 1.0 if bound.env is None else bound.env.gamma
    gamma = halfway(task_gamma if rule.gamma is None else rule.gamma)
    # Outside a table, a sparse feature that one environment visits gets that environment's share of the step.
    share = 1 / job.envs if features.sparse and not isinstance(features, Table) else 1
    horizons = {"alpha": torch.where(gamma < 1, 1 / (1 - gamma), EPISODE)} | dict.fromkeys(rule.second_step_sizes, 1)
    stalls = torch.zeros(len(learners), dtype=torch.bool)
    for name, horizon in horizons.items():
        if isinstance(value := getattr(rule, name, None), Tensor | Schedule | VisitDecay):
            step_size = halfway(value) * share
            stalls |= (step_size > 0) & (horizon > MOST_ROUNDINGS * step_size)
    return stalls.numpy() & (steps > MOST_ROUNDINGS)


def _column(numbers: Any) -> Tensor:
    return torch.as_tensor(numbers, dtype=torch.float64).reshape(-1)
