"""An experiment file, in TOML, as the arguments of td.train for each of its runs."""

import contextlib
import itertools
import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchtd.cli.options import TRAINING, keywords
from torchtd.cli.output import folder_name
from torchtd.cli.parser import check_keys, path
from torchtd.cli.registry import PARTS, Imports, fields_of, kind_of
from torchtd.cli.values import Builder, Search, names_in, naming
from torchtd.config.checks import check_count, check_seed
from torchtd.config.grid import Grid, seed_axis
from torchtd.envs.base import validate_env
from torchtd.errors import SettingError
from torchtd.results.options import budget_of
from torchtd.run.metrics import parse_record
from torchtd.step.acting import fit_together
from torchtd.step.job import Components

MAX_BYTES = 10**7
MAX_RUNS = 1_000
MAX_TRIALS = 1_000_000
BUDGETS = {"steps", "episodes"}
TRAIN_KEYS = ("policy", "features", "optimizer", *TRAINING)


class Run(NamedTuple):
    env: str  # its label
    rule: str
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.env}_{self.rule}"


class Experiment(NamedTuple):
    text: str
    defaults: dict[str, Any]  # for the flags that apply to the whole experiment
    runs: list[Run]


class Entry(NamedTuple):
    """One [[env]] or [[rule]]."""

    label: str
    part: dict[str, Any]
    train: dict[str, Any]  # what its runs do otherwise than the rest of the file


def read_experiment(file: Path, base: Path, imports: Imports, *flags: Mapping[str, Any]) -> Experiment:
    """Every environment with every rule. `flags` override the file, and paths in it start from `base`."""
    if not file.is_file():
        raise SettingError(f"there is no file '{file}'")
    if file.stat().st_size > MAX_BYTES:
        raise SettingError(f"{file} is larger than {MAX_BYTES / 1e6:g} MB, the most that is read")
    try:
        text = file.read_text(encoding="utf-8-sig")
        data = _with_underscores(tomllib.loads(text))
        check_keys(data, ["env", "rule", "search", "out", "checkpoint_every", *TRAIN_KEYS], "the file")
        if not isinstance(data.get("out", ""), str):
            raise SettingError(f"out must be the path of a folder, got {data['out']!r}")
        with contextlib.chdir(base):
            runs = _runs(data, imports, flags)
    except (ValueError, RecursionError) as error:  # of the text, the TOML or a setting
        raise SettingError(f"{file}: {error}") from None
    defaults = {"out": base / path(data["out"])} if "out" in data else {}
    return Experiment(text, defaults | {key: data[key] for key in data.keys() & {"checkpoint_every"}}, runs)


def _runs(data: dict[str, Any], imports: Imports, flags: Sequence[Mapping[str, Any]]) -> list[Run]:
    envs, rules = _entries(data, "env", imports), _entries(data, "rule", imports)
    if len(envs) * len(rules) > MAX_RUNS:
        raise SettingError(f"it has more than {MAX_RUNS:,} pairs of an env and a rule: use lists to sweep settings")
    search, runs = _search(data["search"]) if "search" in data else None, []
    for env, rule in itertools.product(envs, rules):
        given = {"env": env.part, "rule": rule.part}
        for layer in data, env.train, rule.train, *flags:
            if BUDGETS & layer.keys():  # a budget replaces one in the other unit too
                given = {key: value for key, value in given.items() if key not in BUDGETS}
            given |= {key: value for key, value in layer.items() if key in TRAIN_KEYS}
        builder, run = Builder(imports, search), Run(env.label, rule.label, {})
        with naming(run.name) if len(envs) * len(rules) > 1 else contextlib.nullcontext():
            run.settings.update(builder.parts(given) | keywords(TRAINING, given, builder))
            _check(run.settings)
        runs.append(run)
    for name, count in Counter(run.name.lower() for run in runs).items():
        if count > 1:
            raise SettingError(f"two runs would share the folder {name!r}: give each table its own label")
    if search and not search.used:
        raise SettingError("[search] has nothing to draw: give a setting a range, as in alpha = {uniform = [0, 1]}")
    return runs


def _check(given: dict[str, Any]) -> None:
    """Find now what td.train would refuse only after the runs before this one."""
    budget_of(given.get("steps"), given.get("episodes"))
    seed_axis(given.get("seeds", 1))
    settings = Components(**{role: given.get(role) for role in PARTS})  # type: ignore[arg-type]
    grid = Grid.over(settings, seed_axis(1))
    parse_record(given.get("record"), grid)
    for one, _ in grid.variants(settings):
        assert one.env is not None
        validate_env(one.env)
        fit_together(one.env, one.rule, one.policy, one.features)


def _entries(data: dict[str, Any], role: str, imports: Imports) -> list[Entry]:
    given = data.get(role)
    if not given:
        raise SettingError(f'it names no {role}: add {role} = "NAME", or a [[{role}]] table with a name')
    entries, counts = [], Counter[str]()
    for one in given if isinstance(given, list) else [given]:
        part = dict(one) if isinstance(one, dict) else {"name": one}
        label, train = part.pop("label", None), part.pop("train", {})
        if not isinstance(train, dict):
            raise SettingError(f"{role}.train must be a table, got {train!r}")
        check_keys(train, TRAIN_KEYS, f"{role}.train")
        for key in part.keys() & TRAIN_KEYS:  # in TOML, a key below a table's heading belongs to that table
            names = names_in(part.get("name"), role)
            if not any(key in fields_of(kind_of(role, name, imports)) for name in names):
                raise SettingError(f"{key} goes above the first table, or in [{role}.train]")
        if label is None:
            label = folder_name(*names_in(part.get("name"), role))
            counts[label] += 1
            if counts[label] > 1:
                label += f"-{counts[label]}"
        elif not isinstance(label, str) or not re.fullmatch(r"[\w-]{1,50}", label):
            raise SettingError(f"{role}.label must be up to 50 letters, digits, - and _; got {label!r}")
        entries.append(Entry(label, part, train))
    return entries


def _search(table: Any) -> Search:
    if isinstance(table, dict):
        check_keys(table, ["trials", "seed"], "search")
    if not isinstance(table, dict) or "trials" not in table:
        raise SettingError("[search] must be a table with a number of trials")
    trials = check_count("search.trials", table["trials"], MAX_TRIALS)
    return Search(trials, check_seed("search.seed", table.get("seed", 0)))


def _with_underscores(data: Any) -> Any:
    """Let a key be spelt as its flag is. A lone "-" is a symbol, as in a track's legend."""
    if isinstance(data, list):
        return [_with_underscores(part) for part in data]
    if not isinstance(data, dict):
        return data
    table = {key.replace("-", "_") if len(key) > 1 else key: _with_underscores(part) for key, part in data.items()}
    if len(table) < len(data):
        raise SettingError(f"a key is given twice, with - and with _, among {', '.join(data)}")
    return table
