"""Sutton & Barto (2018), chapter 6. A model read the published values off the figures."""

import functools
from pathlib import Path

import numpy as np
import torch
import xarray

import torchtd as td
from torchtd.experiments import Tables
from torchtd.experiments.book import chart, compared, points
from torchtd.plot.lines import named
from torchtd.plot.style import PALETTE, add_notes, finish

INTERIM_RUNS, ASYMPTOTIC_EPISODES = 50_000, 100_000  # of figure 6.3


def example_6_2(folder: Path, progress: bool | None) -> Tables:
    walk, ends = td.envs.RandomWalk(5), {}
    one = td.train(walk, td.TD(0.1), episodes=100, init=0.5, record={"values": torch.clone}, progress=False)
    with chart(folder / "values.png", "Example 6.2: one run of TD(0)") as ax:
        ax.plot(list("ABCDE"), td.evaluate(walk).v, "k--", **named("true values"))
        ax.plot(list("ABCDE"), [0.5] * 5, "o-", color="0.6", **named("at first"))
        for episode, colour in zip((1, 10, 100), PALETTE, strict=False):
            values = one.curves["values"].sel(seed=0, episode=episode)
            ax.plot(list("ABCDE"), values, "o-", color=colour, **named(f"after episode {episode}"))
        finish(ax, "state", "value")
    published = {
        td.TD: {0.05: 0.034, 0.1: 0.055, 0.15: 0.070},
        td.MonteCarlo: {0.01: 0.095, 0.02: 0.077, 0.03: 0.085, 0.04: 0.094},
    }
    with chart(folder / "error.png", "Example 6.2: TD(0) and Monte Carlo", xlim=(0, 100)) as ax:
        for name, (rule, errors) in zip(("TD", "MC"), published.items(), strict=True):
            result = td.train(walk, rule(td.Sweep(list(errors))), seeds=100, episodes=100, init=0.5, progress=progress)
            td.plot.curves(result, ylim=(0, 0.25), label=name, ax=ax)
            for alpha, error in errors.items():
                ends[f"{name}, α = {alpha}, error at episode 100"] = td.analysis.score(result).sel(alpha=alpha), error
    return {"errors": compared(ends)}


def figure_6_2(folder: Path, progress: bool | None) -> Tables:
    # Least squares and the sample average are where repeated presentation of the episodes so far settles.
    rules = td.Sweep({"batch TD(0)": td.LSTD(), "batch Monte Carlo": td.MonteCarlo()})
    errors = td.train(td.envs.RandomWalk(5), rules, seeds=100, episodes=100, init=0.5, progress=progress).curves["rms"]
    with chart(folder / "error.png", "Figure 6.2: batch training on the five-state walk", xlim=(0, 100)) as ax:
        td.plot.curves(errors, ylim=(0, 0.25), ax=ax)
    published = {
        "batch TD(0)": {25: 0.075, 50: 0.047, 100: 0.035},
        "batch Monte Carlo": {25: 0.112, 50: 0.079, 100: 0.053},
    }
    return {"errors": points(errors, "episode", published)}


def example_6_5(folder: Path, progress: bool | None) -> Tables:
    env = td.envs.WindyGridworld()
    result = td.train(env, td.Sarsa(0.5), seeds=100, steps=8000, bins=400, record="episodes", progress=progress)
    episodes = result.curves["episodes"].cumsum("step")
    with chart(folder / "episodes.png", "Example 6.5: Sarsa on the windy gridworld", xlim=(0, 8000)) as ax:
        td.plot.curves(episodes, statistic="median", band="tolerance", label="Sarsa", ax=ax)
    total, best = episodes.sel(step=8000), td.solve(env)
    assert best.q is not None
    exploring = td.evaluate(env, td.EpsilonGreedy(0.1).fixed(best.q))
    quantities: dict[str, tuple[xarray.DataArray | float, float]] = {
        "episodes in 8,000 steps": (total, 170),
        "steps per episode, in the last 1,000 steps": (1000 / (total - episodes.sel(step=7000)), 17),
        "steps per episode, ε-greedy on the optimal values": (-exploring.start_value, 17),
        "shortest path": (-best.start_value, 15),
    }
    return {"episodes": compared(quantities)}


def example_6_6(folder: Path, progress: bool | None) -> Tables:
    rules = td.Sweep({"Sarsa": td.Sarsa(0.5), "Q-learning": td.QLearning(0.5)})
    result = td.train(td.envs.CliffWalking(), rules, seeds=1000, episodes=500, progress=progress)
    title = "Example 6.6: Sarsa and Q-learning on the cliff"
    with chart(folder / "return.png", title, xlim=(0, 500), ylabel="sum of rewards in an episode") as ax:
        td.plot.curves(result, "return", ylim=(-100, -15), ax=ax)
    late = result.curves["return"].sel(episode=slice(401, None)).mean("episode")
    quantities = {
        f"{rule}, return in the last 100 episodes": (late.sel(rule=rule), plateau)
        for rule, plateau in {"Sarsa": -25, "Q-learning": -48}.items()
    }
    quantities["Q-learning, greedy return"] = result.greedy_return().sel(rule="Q-learning"), -13
    return {"returns": compared(quantities)}


def figure_6_3(folder: Path, progress: bool | None) -> Tables:
    rules = {"Expected Sarsa": td.ExpectedSarsa, "Sarsa": td.Sarsa, "Q-learning": td.QLearning}
    interim = {
        "Expected Sarsa": {0.1: -134, 0.2: -92, 0.3: -73, 0.4: -62, 0.5: -56, 0.9: -45, 1.0: -44},
        "Sarsa": {0.1: -140, 0.2: -100, 0.3: -83, 0.4: -75, 0.5: -71, 0.9: -69, 1.0: -72},
        "Q-learning": {0.1: -150, 0.2: -109, 0.3: -93, 0.4: -85, 0.5: -81, 0.9: -73, 1.0: -75},
    }
    asymptotic = {
        "Expected Sarsa": dict.fromkeys((0.1, 0.5, 1.0), -21.0),
        "Sarsa": {0.1: -21.5, 0.5: -27, 0.7: -38, 0.8: -53, 0.9: -85, 0.95: -136},
        "Q-learning": dict.fromkeys((0.1, 0.5, 1.0), -51.0),
    }

    def returns(seeds: int, episodes: int) -> xarray.DataArray:
        cliff, alphas = td.envs.CliffWalking(), td.Sweep(np.arange(2, 21) / 20)
        train = functools.partial(td.train, cliff, seeds=seeds, episodes=episodes, bins=1, progress=progress)
        scores = [td.analysis.score(train(rule(alphas)), "return") for rule in rules.values()]
        return xarray.concat(scores, "rule").assign_coords(rule=list(rules))

    early, late = returns(INTERIM_RUNS, 100), returns(10, ASYMPTOTIC_EPISODES)
    means = xarray.concat([runs.mean("seed", skipna=False) for runs in (early, late)], "episodes")
    title = "Figure 6.3: interim and asymptotic performance on the cliff"
    with chart(folder / "return.png", title, width=8.5, ylabel="sum of rewards per episode") as ax:
        add_notes(ax, [f"mean of {INTERIM_RUNS:,} seeds for 100 episodes, and of 10 for {ASYMPTOTIC_EPISODES:,}"])
        td.plot.error(means.assign_coords(episodes=["100", f"{ASYMPTOTIC_EPISODES:,}"]), ylim=(-160, 0), ax=ax)
    return {"interim": points(early, "alpha", interim), "asymptotic": points(late, "alpha", asymptotic)}


def figure_6_5(folder: Path, progress: bool | None) -> Tables:
    rules = td.Sweep({"Q-learning": td.QLearning(0.1), "Double Q-learning": td.DoubleQ(0.1)})
    result = td.train(td.envs.MaximizationBias(), rules, seeds=10_000, episodes=300, bins=300, progress=progress)
    left = 100 * (result.curves["length"] == 2)
    with chart(folder / "left.png", "Figure 6.5: maximisation bias", xlim=(1, 300), ylabel="% left from A") as ax:
        td.plot.curves(left, ylim=(0, 100), ax=ax)
        ax.axhline(5, color="black", linestyle="--", linewidth=1)
        ax.annotate("optimal", (5, 5), (0, -2), textcoords="offset points", va="top", fontsize="small")
    published = {"Q-learning": {21: 94, 100: 47, 200: 15.5, 300: 12}, "Double Q-learning": {50: 14, 100: 9.5, 300: 6.5}}
    return {"percent-left": points(left, "episode", published)}
