"""td.train: learning by acting in an environment."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from torchtd import storage
from torchtd.acting import Acting, fit_together
from torchtd.devices import check_device, check_dtype, plain_tensors
from torchtd.engines import ENGINES
from torchtd.envs.base import MAX_STEPS, Environment, check_env, time_limit
from torchtd.errors import SettingError
from torchtd.features import Features
from torchtd.job import MAX_BINS, Job, Settings
from torchtd.metrics import parse_record, rms_recording
from torchtd.policies import Policy, as_policy
from torchtd.result import Result
from torchtd.rules import Rule
from torchtd.runner import engine_for, run
from torchtd.settings import Setting, Sweep, check_choice, check_count, check_kind, values_of
from torchtd.sweep import Grid, seed_axis

MAX_ENVS = 2**24  # float32 counts the hits on one entry exactly up to here


@plain_tensors
def train(
    env: Environment,
    rule: Rule,
    *,
    policy: Policy | None = None,
    features: Features | None = None,
    seeds: int | Iterable[int] = 1,
    envs: int = 1,
    steps: int | None = None,
    episodes: int | None = None,
    init: Setting = 0.0,
    update: str = "step",
    max_episode_steps: Setting = None,
    record: Any = None,
    bins: int = 100,
    keep_values: bool = True,
    engine: str = "auto",
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    out: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Result:
    """Train one learner for each combination of swept settings and seeds, all in one batch.

    Args:
        policy: How actions are chosen. Control rules default to `EpsilonGreedy(0.1)`.
        features: Which weights an observation switches on. The default is `Table()`.
        seeds: A count, for seeds 0 .. n - 1, or a list.
        envs: Environments that feed each learner's weights.
        steps, episodes: The budget of each environment. Give one of the two.
        init: The first value of every weight.
        update: "step" applies each increment at once; "episode" applies their sum at the episode's end.
        max_episode_steps: A time limit, in place of the environment's own.
        record: Curves to keep: "return", "length", "episodes", "rms", or functions of the weights.
        bins: The most points in a curve.
        keep_values: False keeps the curves and the greedy returns, and drops the weights.
        engine: "fused", "tensor", or "auto" for the fused engine wherever it can run the step.
        out: A new or empty folder to save the result in.
        progress: Whether to show a bar. The default shows one on a terminal.
    """
    check_env(env)
    check_kind("rule", rule, Rule, "td.QLearning()")
    check_choice("update", update, ("step", "episode"))
    check_choice("engine", engine, ENGINES)
    if (steps is None) == (episodes is None):
        raise SettingError("give a budget: either steps or episodes" + (", not both" if steps is not None else ""))
    unit = "step" if episodes is None else "episode"
    budget = check_count(f"{unit}s", episodes if steps is None else steps, MAX_STEPS)
    policy, features, n_features, n_actions = fit_together(env, rule, as_policy(policy), features)
    limits = [time_limit(env, value) for value in values_of(max_episode_steps)]
    limit = max_episode_steps if isinstance(max_episode_steps, Sweep) else limits[0]
    settings = Settings(env, rule, policy, features, init, limit).checked()
    grid = Grid.over(settings, seed_axis(seeds))
    metrics, probes = parse_record(record, grid)
    job = Job(
        settings=settings,
        grid=grid,
        source=Acting(budget, may_stick=limit is None),
        n_features=n_features,
        n_actions=n_actions,
        envs=check_count("envs", envs, MAX_ENVS),
        unit=unit,
        budget=budget,
        bins=min(check_count("bins", bins, MAX_BINS), budget),
        update=update,
        metrics=metrics,
        dtype=check_dtype(dtype),
        device=check_device(device),
    )
    job.miniature(2, 1)  # refuses what would not fit, before anything large is made
    exact = None
    if "rms" in metrics or (record is None and not n_actions):
        rms_probe, exact = rms_recording(job, required=record is not None)
        probes |= rms_probe
    with storage.saving(out) as write:
        result = run(job, engine_for(job, engine, exact), progress, probes, exact)
        if not keep_values:
            result.drop_weights()
        write(result)
    return result
