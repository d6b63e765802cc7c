"""torchtd train"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import torchtd as td
from torchtd.cli.flags import ENVS, RULES, add_choice, add_fields, build, sweepable
from torchtd.cli.output import add_output, add_quiet, folder_for, show
from torchtd.cli.parsing import Parser, number, numbers
from torchtd.engines import ENGINES
from torchtd.metrics import METRICS

DESCRIPTION = """Train one learner for each combination of settings and seeds.

A comma list sweeps a setting: --alpha 0.1,0.5
A schedule decays one: --epsilon linear:1:0.05:episodes=1000 (or inverse, exponential; steps=N)
Name ENV and RULE before --help to see their own flags."""


def main(argv: Sequence[str]) -> None:
    arguments = _parser(argv).read(argv)
    names = arguments.pop("env"), arguments.pop("rule")
    env, rule = build(ENVS[names[0]], arguments), build(RULES[names[1]], arguments)
    policy, folder = _policy(env, arguments), folder_for(arguments, Path("runs", "-".join(names)))
    dtype, began = getattr(torch, arguments.pop("dtype")), time.perf_counter()
    result = td.train(env, rule, policy=policy, dtype=dtype, out=folder, **arguments)
    steps, seconds = result.summary["steps"].sum().item(), time.perf_counter() - began
    table = td.analysis.table(result)
    table.to_csv(folder / "table.csv", index=False)
    from torchtd.plot.files import write_pictures

    write_pictures(result, folder)
    print(f"{result.grid.size:,} learner(s), {steps:,} steps, {seconds:.1f} s, {result.engine} engine\n")
    show(table)
    print(f"\nwrote {folder}")


def _parser(argv: Sequence[str]) -> Parser:
    parser = Parser("train", DESCRIPTION, usage="torchtd train ENV RULE (--steps N | --episodes N) [options]")
    add_choice(parser, "env", ENVS, argv)
    add_choice(parser, "rule", RULES, argv)
    policy = parser.add_argument_group("policy")
    choices = ("epsilon-greedy", "uniform", "optimal")
    policy.add_argument("--policy", choices=choices, help="(default for control: epsilon-greedy)")
    add_fields(policy, td.EpsilonGreedy)
    add = parser.add_argument
    add("--steps", type=number, metavar="N", help="budget of each environment, in steps")
    add("--episodes", type=number, metavar="N", help="budget of each environment, in episodes")
    add(
        "--seeds",
        type=lambda text: numbers(text) if "," in text else number(text),
        metavar="N",
        help="a count or a list",
    )
    add("--envs", type=number, metavar="N", help="environments that feed each learner (default: 1)")
    add("--init", type=sweepable, metavar="X", help="first value of every weight (default: 0)")
    add("--update", choices=("step", "episode"), help="when increments are applied (default: step)")
    add("--max-episode-steps", type=sweepable, metavar="N", help="time limit (default: none)")
    add("--record", type=lambda text: text.split(","), metavar="NAMES", help=f"curves, of {','.join(METRICS)}")
    add("--bins", type=number, metavar="N", help="most points in a curve (default: 100)")
    add("--no-keep-values", dest="keep_values", action="store_false", help="save curves and greedy returns only")
    add("--engine", choices=ENGINES, help="(default: auto)")
    add("--device", help="(default: cpu)")
    add("--dtype", choices=("float32", "float64"), default="float32", help="(default: float32)")
    add_output(parser, "runs/ENV-RULE")
    add_quiet(parser)
    return parser


def _policy(env: td.Environment, arguments: dict[str, Any]) -> td.Policy | None:
    name = arguments.pop("policy", "epsilon-greedy" if "epsilon" in arguments else None)
    if name == "epsilon-greedy":
        return build(td.EpsilonGreedy, arguments)
    if "epsilon" in arguments:
        raise td.SettingError(f"--epsilon does not apply to --policy {name}")
    if name == "optimal" and getattr(env, "observe", "state") != "state":
        raise td.SettingError("--policy optimal needs --observe state, because it acts on the velocity too")
    return td.solve(env).policy if name == "optimal" else td.Uniform() if name else None
