"""The racetrack of the notebook "Temporal Difference Learning" (2018), and what its position-only table costs."""

import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import torchtd as td
from torchtd.plot.files import picture

ALPHA, POLICY = 0.1, td.EpsilonGreedy(0.1)
EPISODES, EXAMPLES = 1_000_000, 16
COMPARED = {"Q-learning": td.QLearning(ALPHA), "Sarsa": td.Sarsa(ALPHA), "Monte Carlo": td.MonteCarlo(ALPHA)}
SEEDS = 8
VIEWS = {"position": "position only", "state": "position and velocity"}


def run(folder: Path, progress: bool | None) -> dict[str, pd.DataFrame]:
    optimum = td.solve(td.envs.Racetrack(), gamma=1.0).start_value
    return {"notebook": notebook(folder, optimum, progress), "comparison": comparison(folder, optimum, progress)}


def notebook(folder: Path, optimum: float, progress: bool | None) -> pd.DataFrame:
    env, began = td.envs.Racetrack(observe="position"), time.perf_counter()
    record = ["return", "length", {"values": torch.clone}]
    result = td.train(
        env, td.QLearning(ALPHA), policy=POLICY, episodes=EPISODES, bins=5 * EXAMPLES, record=record, progress=progress
    )
    seconds = time.perf_counter() - began
    td.save(result, folder / "notebook")
    numbers = range(0, EPISODES, EPISODES // EXAMPLES)
    snapshots = result.curves["values"].sel(seed=0, episode=list(numbers[1:])).values
    tables = [torch.zeros_like(result.values[0]), *torch.from_numpy(snapshots)]
    examples = [
        td.rollout(env, POLICY.fixed(table), seed=number) for number, table in zip(numbers, tables, strict=True)
    ]
    with picture(folder / "track.png", 4.5, 7) as figure:
        td.plot.track(env, ax=figure.add_subplot(title="Racetrack"))
    with picture(folder / "episodes.png", 12.8, 8.6) as figure:
        td.plot.episodes(env, examples, [f"after {number:,}" for number in numbers], figure=figure)
        figure.suptitle("Example episodes over training (ε-greedy; × is a crash)")
    with picture(folder / "policy.png", 5, 7) as figure:
        td.plot.policy(env, result.policy(), ax=figure.add_subplot(title="Learnt policy"))
    td.plot.animation(result, folder / "learning.gif", moves=100)
    row = {"episodes": EPISODES, "steps": result.summary["steps"].item(), "engine": result.engine, "seconds": seconds}
    return pd.DataFrame([row | {"greedy return": result.greedy_return().item(), "optimum": optimum}])


def comparison(folder: Path, optimum: float, progress: bool | None) -> pd.DataFrame:
    rows: list[dict[str, Any]] = []
    with picture(folder / "comparison.png", 11, 4.5) as figure:
        for ax, (observe, view) in zip(figure.subplots(1, 2, sharey=True), VIEWS.items(), strict=True):
            ax.axhline(optimum, color="black", linestyle="--", linewidth=1)
            ax.annotate(
                "optimum, without exploration", (0.02, optimum), xycoords=("axes fraction", "data"), va="bottom"
            )
            for name, rule in COMPARED.items():
                result = td.train(
                    td.envs.Racetrack(observe=observe),
                    rule,
                    policy=POLICY,
                    seeds=SEEDS,
                    episodes=EPISODES,
                    keep_values=False,
                    out=folder / f"{name.lower().replace(' ', '-')}-{observe}",
                    progress=progress,
                )
                td.plot.curves(result, "return", ax=ax, label=name)
                greedy = result.greedy_return().values
                final = td.analysis.score(result, "return").values.mean()
                scores = {"final return": final, "greedy return": greedy.mean(), "std": greedy.std(ddof=1)}
                rows.append({"rule": name, "sees": view} | scores | {"optimum": optimum})
            ax.set(title=view, ylim=(-45, -11))
    return pd.DataFrame(rows)
