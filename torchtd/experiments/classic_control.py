"""DQN and PQN at the settings of CleanRL (Huang et al., 2022), beside the training returns that it publishes."""

from pathlib import Path
from typing import Any

import pandas as pd

import torchtd as td
from torchtd.experiments.book import beside
from torchtd.plot.files import picture

SEEDS, BINS = 6, 50
TRANSITIONS, ALPHA, GAMMA = 500_000, 2.5e-4, 0.99
HIDDEN = (120, 84)
TASKS = {
    "CartPole": td.envs.CartPole(),
    "Acrobot": td.envs.Acrobot(),
    "MountainCar": td.envs.MountainCar(max_episode_steps=200),
}
LIMITS = {"CartPole": (0, 520), "Acrobot": (-520, 0), "MountainCar": (-205, -100)}
# The mean and the standard deviation over its seeds
PUBLISHED = {
    "DQN": {"CartPole": (488.69, 16.11), "Acrobot": (-91.54, 7.20), "MountainCar": (-194.95, 8.48)},
    "PQN": {"CartPole": (495.13, 6.89), "Acrobot": (-95.63, 5.73), "MountainCar": (-200.0, 0.0)},
}


def dqn() -> dict[str, Any]:
    rule = td.DQN(ALPHA, GAMMA, buffer=10_000, batch=128, every=10, warmup=10_000, refresh=500)
    return {"rule": rule, "features": td.MLP(hidden=HIDDEN), "optimizer": td.Adam()} | exploring(envs=1)


def pqn() -> dict[str, Any]:
    run = exploring(envs=4)
    rule = td.PQN(td.LinearDecay(ALPHA, 0, steps=run["steps"]), GAMMA, lam=0.65, rollout=128, batch=128, epochs=4)
    # CleanRL clips the gradient of δ² at 10, and ours is that of ½δ².
    return {
        "rule": rule,
        "features": td.MLP(hidden=HIDDEN, norm=True, init="orthogonal"),
        "optimizer": td.Adam(clip=5),
    } | run


def exploring(envs: int) -> dict[str, Any]:
    steps = TRANSITIONS // envs
    return {"envs": envs, "steps": steps, "policy": td.EpsilonGreedy(td.LinearDecay(1, 0.05, steps=steps / 2))}


def run(folder: Path, progress: bool | None) -> dict[str, pd.DataFrame]:
    rows = []
    with picture(folder / "returns.png", 13, 4.2) as figure:
        for ax, (task, env) in zip(figure.subplots(1, len(TASKS), squeeze=False)[0], TASKS.items(), strict=True):
            for name, agent in {"DQN": dqn(), "PQN": pqn()}.items():
                result = td.train(env, **agent, seeds=SEEDS, bins=BINS, progress=progress)
                returns, (score, spread) = result.curves["return"], PUBLISHED[name][task]
                td.plot.curves(returns.assign_coords(step=returns.step * agent["envs"]), ax=ax, label=name)
                color = ax.lines[-1].get_color()
                ax.axhline(score, color=color, linestyle="--", linewidth=1, label=f"CleanRL's {name}, at the end")
                final = returns.isel(step=slice(-BINS // 10, None)).mean("step")
                rows.append({"task": task, "agent": name} | beside(final, score) | {"published std": spread})
            ax.set(title=task, xlabel="transitions", ylabel="return while exploring", ylim=LIMITS[task])
            ax.legend().remove()
        ax.legend(loc="upper left")
    return {"returns": pd.DataFrame(rows)}
