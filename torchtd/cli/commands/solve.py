"""torchtd solve"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

import torchtd as td
from torchtd.cli.flags import read_with_parts
from torchtd.cli.output import ROWS, add_output, show
from torchtd.cli.parser import Parser
from torchtd.cli.values import Builder
from torchtd.config.component import require_single
from torchtd.results.folders import claimed


def main(argv: Sequence[str]) -> None:
    parser = Parser("solve", "Compute exact values. Name ENV before --help to see its own flags.")
    parser.add_argument("--gamma", type=float, metavar="X", help="discount (default: the environment's)")
    parser.add_argument("--policy", choices=("optimal", "uniform"), default="optimal", help="(default: optimal)")
    add_output(parser, "write nothing")
    arguments = read_with_parts(parser, argv, ["env"])
    env = Builder().parts({"env": arguments["env"]})["env"]
    require_single(env, "torchtd solve")
    with claimed(arguments["out"]) if "out" in arguments else contextlib.nullcontext() as folder:
        _solve(env, arguments["policy"], arguments.get("gamma", env.gamma), folder)
    if folder:
        print(f"\nwrote {folder}")


def _solve(env: td.Environment, policy: str, gamma: float, folder: Path | None) -> None:
    solution = td.solve(env, gamma=gamma) if policy == "optimal" else td.evaluate(env, td.Uniform(), gamma=gamma)
    show(pd.DataFrame([{"states": len(solution.v), "gamma": gamma, "start value": solution.start_value}]))
    table = pd.DataFrame({"state": range(len(solution.v))})
    if isinstance(env, td.envs.Racetrack):
        table[["row", "column", "up", "right"]] = env.states
    table["v"] = solution.v.numpy()
    if solution.q is not None:
        table[[f"q{action}" for action in range(env.n_actions)]] = solution.q.numpy()
    if len(table) <= ROWS:
        print()
        show(table)
    if folder:
        table.to_csv(folder / "values.csv", index=False)
    if folder and solution.policy and isinstance(env, td.envs.Racetrack):
        from torchtd.plot.files import picture

        with picture(folder / "policy.png", 5, 7) as figure:
            td.plot.policy(env, solution.policy, ax=figure.add_subplot())
