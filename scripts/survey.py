"""Times every rule, task, feature map and tool at several sizes, and checks that each run learnt.

Run it as `python scripts/benchmark.py --survey [WORD ...]`.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import matplotlib
import numpy as np
import torch

import torchtd as td
from torchtd.envs import CartPole, CliffWalking, MountainCar, RandomMDP, RandomWalk

STEPS = {1: 2_000_000, 100: 100_000, 100_000: 1_000}  # of each learner, by the number of learners
COLUMNS = list(itertools.product((torch.float32, torch.float64), ("steps", "episodes"), STEPS))
WALK, LONG_WALK = RandomWalk(19, (-1, 1)), RandomWalk(1000, (-1, 1), jump=100)
OFF_POLICY = {"env": RandomMDP(20, 2, gamma=0.5), "policy": td.Uniform(), "max_episode_steps": 50}
TARGET = td.Fixed([[0.7, 0.3]] * 20)
PREDICTION = [
    *(td.TD(), td.TD(0.05, lam=0.8), td.TD(0.05, lam=0.8, trace="true-online"), td.TD(td.VisitDecay(power=0.5))),
    *(td.MonteCarlo(), td.NStepTD(0.05, n=8), td.LambdaReturn(0.05, lam=0.8), td.LSTD(lam=0.5)),
]
IMPORTANCE = [kind(0.05, target=TARGET) for kind in (td.OffPolicyTD, td.EmphaticTD, td.TDC, td.GTD2)]
CONTROL = [
    *(kind(0.3) for kind in (td.QLearning, td.Sarsa, td.ExpectedSarsa, td.DoubleQ, td.DynaQ, td.NStepSarsa)),
    *(kind(0.3, lam=0.8) for kind in (td.QLearning, td.Sarsa, td.TreeBackup, td.Retrace)),
    td.Sarsa(0.3, lam=0.8, trace="true-online"),
]
CONTINUING = {"env": RandomMDP(20, 3), "max_episode_steps": 50}
TASKS = [
    td.envs.WindyGridworld(),
    td.envs.MaximizationBias(),
    td.envs.Racetrack(observe="position"),
]
BASES = [
    td.Aggregate(),
    td.Tiles(),
    td.Fourier(),
    td.Polynomial(),
    td.RadialBasis(10),
    td.Function(lambda obs: (obs[:, None] - 500) / 500),
]
CASES = [
    *({"env": WALK, "rule": rule} for rule in PREDICTION),
    *(OFF_POLICY | {"rule": rule} for rule in IMPORTANCE),
    *({"env": CliffWalking(), "rule": rule} for rule in CONTROL),
    {"env": CliffWalking(), "rule": td.QLearning(0.3), "policy": td.Softmax()},
    *(CONTINUING | {"rule": rule} for rule in (td.DifferentialSarsa(), td.DifferentialQ())),
    *({"env": env, "rule": td.QLearning(0.3)} for env in TASKS),
    {"env": td.envs.BoyanChain(), "rule": td.TD(), "features": td.Matrix(td.envs.BoyanChain().features)},
    *({"env": LONG_WALK, "rule": td.TD(0.01, lam=0.8), "features": features} for features in BASES),
    {"env": LONG_WALK, "rule": td.MonteCarlo(0.002), "features": td.Fourier()},
    {"env": MountainCar(), "rule": td.Sarsa(0.06), "features": td.Tiles()},
    {"env": MountainCar(), "rule": td.Sarsa(0.06, lam=0.9, trace="replacing"), "features": td.Tiles()},
    {"env": MountainCar(), "rule": td.Sarsa(0.003, lam=0.9), "features": td.Fourier(3)},
    {"env": td.envs.PuddleWorld(), "rule": td.Sarsa(0.06), "features": td.Tiles()},
    {"env": CartPole(), "rule": td.Sarsa(0.1), "features": td.Tiles(4, 3), "init": 10.0},
]


def name_of(case):
    def short(part):
        default = type(part)() if not isinstance(part, td.Matrix | td.Function) else None
        shown = [
            f"{key}={value}" for key in ("lam", "trace") if (value := getattr(part, key, 0)) != getattr(default, key, 0)
        ]
        return " ".join(
            [type(part).__name__, *shown, *["visits"] * isinstance(getattr(part, "alpha", 0), td.VisitDecay)]
        )

    return ", ".join(short(case[key]) for key in ("rule", "env", "features", "policy") if key in case)


def learnt(case, result):
    """Whether the learners did better than they do with a step size of 0."""
    metric = "rms" if "rms" in result.curve_arrays else "return"
    idle = td.QLearning(0) if result.n_actions else td.OffPolicyTD(0, target=getattr(case["rule"], "target", None))
    limit = {"max_episode_steps": case.get("max_episode_steps", 5000)}
    before = td.train(**case | limit | {"rule": idle}, seeds=16, episodes=4, bins=1).curve_arrays[metric].mean()
    after = np.nanmean(result.curve_arrays[metric][:1000, len(result.bin_ends) // 2 :])
    return not result.summary_arrays["diverged"].any() and (after < before if metric == "rms" else after > before)


def timed(function, *args, **options):
    began = time.perf_counter()
    return function(*args, **options), time.perf_counter() - began


def survey_training(case):
    cells, episodes = [], {}
    for dtype, unit, learners in COLUMNS:
        options = case | {"seeds": learners, "dtype": dtype, "progress": False}
        # An episode budget of about the steps that the step budget gave
        budget = STEPS[learners] if unit == "steps" else max(episodes[learners], 1)
        td.train(**options, **{unit: 1})  # compiles
        result, seconds = timed(td.train, **options, **{unit: budget})
        episodes[learners] = int(result.summary_arrays["episodes"].mean())
        speed = result.summary_arrays["steps"].sum() / seconds / 1e6
        cells.append(f"{speed:6.1f}{' ' if learnt(case, result) else '!'}")
    return "".join(cells)


def command(folder, *words):
    subprocess.run([sys.executable, "-m", "torchtd", *map(str, words)], cwd=folder, check=True, capture_output=True)


def survey_tools(learners, folder):
    """Seconds for each tool, on this many learners, episodes or states."""
    run, sweep = folder / "run", td.Sweep([0.1, 0.2][:learners])
    result = td.train(CliffWalking(), td.QLearning(sweep), seeds=-(-learners // 2), steps=1000)
    episodes, mdp = td.rollout(WALK, episodes=learners), RandomMDP(max(learners, 3))
    episodes.to_frame().to_csv(folder / "log.csv", index=False)
    tools = {
        "td.rollout, episodes": lambda: td.rollout(WALK, episodes=learners),
        "td.fit, episodes": lambda: td.fit(episodes, td.TD(lam=0.8)),
        "td.fit batch, episodes": lambda: td.fit(episodes, td.TD(lam=0.8), update="batch"),
        "td.solve, states": lambda: td.solve(mdp),
        "greedy_return, learners": result.greedy_return,
        "td.save, learners": lambda: td.save(result, run),
        "td.load, learners": lambda: td.load(run),
        "td.plot.curves, learners": lambda: td.plot.curves(result).figure.savefig(folder / "curves.png"),
        "torchtd train, learners": lambda: command(
            folder, "train", "cliff-walking", "q-learning", "--seeds", learners, "--steps", 1000
        ),
        "torchtd fit, episodes": lambda: command(folder, "fit", "log.csv", "td", "--lam", 0.8),
        "torchtd solve, states": lambda: command(folder, "solve", "random-mdp", "--states", max(learners, 3)),
        "torchtd plot, learners": lambda: command(folder, "plot", run),
    }
    return {name: timed(tool)[1] for name, tool in tools.items()}


def survey(words):
    matplotlib.use("Agg")
    print("Millions of steps a second, by learners. ! marks a run that did not learn.")
    print(f"{'':52}" + "".join(f"{f'{dtype} {unit}'[6:]:>20} " for dtype, unit, _ in COLUMNS[:: len(STEPS)]))
    print(f"{'':52}" + "".join(f"{learners:6} " for *_, learners in COLUMNS))
    rows = []
    for case in (case for case in CASES if all(word in name_of(case) for word in words)):
        rows.append(survey_training(case))
        print(f"{name_of(case):52}{rows[-1]}", flush=True)
    if words in ([], ["tools"]):
        with tempfile.TemporaryDirectory() as root:
            columns = [survey_tools(size, Path(tempfile.mkdtemp(dir=root))) for size in STEPS]
        print(f"\n{'Seconds, by size':28}" + "".join(f"{size:9,}" for size in STEPS))
        for name in columns[0]:
            print(f"{name:28}" + "".join(f"{column[name]:9.2f}" for column in columns))
    return not any("!" in row for row in rows)
