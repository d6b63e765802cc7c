"""An experiment file, in TOML, as the arguments of td.train for each of its runs."""

import contextlib
import itertools
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from torchtd.cli.building import Builder, names_in
from torchtd.cli.names import Imports
from torchtd.cli.options import Training, keywords
from torchtd.cli.output import folder_name
from torchtd.cli.parsing import check_keys
from torchtd.cli.search import Search
from torchtd.errors import SettingError
from torchtd.settings import given_fields

MAX_BYTES = 10**7
MAX_RUNS = 1_000
BUDGETS = {"steps", "episodes"}
TRAIN_KEYS = ("policy", "features", *(field.name for field in given_fields(Training)))


class Run(NamedTuple):
    env: str  # its label
    rule: str
    settings: dict[str, Any]

    @property
    def folder(self) -> Path:
        return Path(folder_name(self.env), folder_name(self.rule))


class Experiment(NamedTuple):
    text: str
    out: Path | None
    runs: list[Run]


class Entry(NamedTuple):
    """One [[env]] or [[rule]]."""

    label: str
    part: dict[str, Any]
    train: dict[str, Any]  # what its runs do otherwise than the rest of the file


def read_experiment(file: Path, imports: Imports, flags: dict[str, Any]) -> Experiment:
    """Every environment with every rule. `flags` override the file, and paths in it start from its own folder."""
    if not file.is_file():
        raise SettingError(f"there is no file '{file}'")
    if file.stat().st_size > MAX_BYTES:
        raise SettingError(f"{file} is larger than {MAX_BYTES / 1e6:g} MB, the most that is read")
    try:
        text = file.read_text(encoding="utf-8-sig")
        data = _with_underscores(tomllib.loads(text))
        check_keys(data, ["env", "rule", "search", "out", *TRAIN_KEYS], "")
        if not isinstance(data.get("out", ""), str):
            raise SettingError(f"out must be the path of a folder, got {data['out']!r}")
        with contextlib.chdir(file.parent):
            runs = _runs(data, imports, flags)
    except (SettingError, tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SettingError(f"{file}: {error}") from None
    return Experiment(text, file.parent / Path(data["out"]).expanduser() if "out" in data else None, runs)


def _runs(data: dict[str, Any], imports: Imports, flags: dict[str, Any]) -> list[Run]:
    envs, rules = _entries(data, "env"), _entries(data, "rule")
    if len(envs) * len(rules) > MAX_RUNS:
        raise SettingError(f"it has more than {MAX_RUNS:,} pairs of an env and a rule: use lists to sweep settings")
    search, runs = _search(data["search"]) if "search" in data else None, []
    for env, rule in itertools.product(envs, rules):
        given = {"env": env.part, "rule": rule.part}
        for layer in data, env.train, rule.train, flags:
            if BUDGETS & layer.keys():  # a budget replaces one in the other unit too
                given = {key: value for key, value in given.items() if key not in BUDGETS}
            given |= {key: value for key, value in layer.items() if key in TRAIN_KEYS}
        builder = Builder(imports, search)
        runs.append(Run(env.label, rule.label, builder.parts(given) | keywords(Training, given, builder)))
    if search and not search.used:
        raise SettingError("[search] has nothing to draw: give a setting a range, as in alpha = {uniform = [0, 1]}")
    return runs


def _entries(data: dict[str, Any], role: str) -> list[Entry]:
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
        if label is None:
            label = ",".join(names_in(part.get("name"), role))
            counts[label] += 1
            label += f"-{counts[label]}" * (counts[label] > 1)
        elif not isinstance(label, str) or not folder_name(label):
            raise SettingError(f"{role}.label must be text with a letter or a digit, got {label!r}")
        entries.append(Entry(label, part, train))
    for name, count in Counter(folder_name(entry.label).lower() for entry in entries).items():
        if count > 1:
            raise SettingError(f"two of the {role} tables would share the folder {name!r}: give each its own label")
    return entries


def _search(table: Any) -> Search:
    if isinstance(table, dict):
        check_keys(table, ["trials", "seed"], "search")
    if not isinstance(table, dict) or "trials" not in table:
        raise SettingError("[search] must be a table with a number of trials")
    return Search(**table)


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
