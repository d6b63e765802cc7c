"""Environments, rules, policies and features from plain data. Flags and experiment files both come here."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torchtd as td
from torchtd.cli.fields import SCALARS, form_of, from_text, listed
from torchtd.cli.parser import check_keys
from torchtd.cli.registry import GYM, PARTS, ROLES, Gym, Imports, Optimal, is_required, kind_of
from torchtd.cli.search import DRAWS, Search
from torchtd.config.component import given_fields
from torchtd.config.sweep import is_number
from torchtd.errors import SettingError

DEFAULT_NAMES = {"policy": "epsilon-greedy"}


@dataclasses.dataclass
class Builder:
    """A part is a name, or a table of a `name` and fields. `where` is the dotted path of a key, for errors."""

    imports: Imports = dataclasses.field(default_factory=Imports)
    search: Search | None = None
    env: Any = None  # whose optimal policy "optimal" is

    def parts(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of env, rule, policy and features that are given."""
        self.env = self.part("env", given["env"], "env") if "env" in given else None
        others = {role: self.part(role, given[role], role) for role in PARTS[1:] if role in given}
        return others if self.env is None else {"env": self.env} | others

    def part(self, role: str, data: Any, where: str) -> Any:
        """Several names, or a list of parts, make a sweep."""
        if isinstance(data, list) and not all(isinstance(entry, str) for entry in data):
            return td.Sweep([self.part(role, entry, where) for entry in data])
        table = dict(data) if isinstance(data, dict) else {"name": data}
        names = names_in(table.pop("name", DEFAULT_NAMES.get(role)), where)
        kinds = {name: kind_of(role, name, self.imports) for name in names}
        check_keys(table, ["name", *(field.name for kind in kinds.values() for field in given_fields(kind))], where)
        made = {name: self._make(name, kind, self.fields(kind, table, where)) for name, kind in kinds.items()}
        return td.Sweep(made) if len(made) > 1 else made[names[0]]

    def fields(self, kind: type, table: Mapping[str, Any], where: str) -> dict[str, Any]:
        """The values of those keys of `table` that are fields of `kind`."""
        fields = [field for field in given_fields(kind) if field.name in table]
        return {f.name: self._value(form_of(f), table[f.name], f"{where}.{f.name}".strip(".")) for f in fields}

    def _make(self, name: str, kind: type, fields: dict[str, Any]) -> Any:
        for field in given_fields(kind):
            if is_required(field) and field.name not in fields:
                raise SettingError(f"{name} needs a value for {field.name}")
        if kind is Gym:
            return td.envs.FiniteMDP.from_gymnasium(name.removeprefix(GYM), **fields.pop("options", {}) | fields)
        if kind is not Optimal:
            return kind(**fields)
        if self.env is None:
            raise SettingError("the optimal policy needs an environment to solve")
        if getattr(self.env, "observe", "state") != "state":
            raise SettingError("the optimal policy needs observe to be 'state', because it acts on the velocity too")
        return td.solve(self.env).policy

    def _value(self, form: str, data: Any, where: str) -> Any:
        if form in ROLES:
            return None if data == "none" else self.part(form, data, where)
        if isinstance(data, str):
            with naming(where):
                data = from_text(form, data)
        if form in SCALARS and isinstance(data, list):
            data = {"sweep": data}
        if not isinstance(data, dict) or (form in ("dict", "any") and not data.keys() & {"sweep", *DRAWS}):
            return self._single(form, data, where)
        if form == "real" and "name" in data:
            return self.part("schedule", data, where)
        check_keys(data, ["sweep", *DRAWS, *["name"] * (form == "real")], where)
        if len(data) != 1 or not isinstance(values := next(iter(data.values())), list):
            raise SettingError(f"{where} must be a value, a list, or a table such as {{uniform = [0, 1]}}")
        (how,) = data
        if how in ("sweep", "choice"):
            values = [self._single(form, value, where) for value in values]
        if how == "sweep":
            return td.Sweep(values)
        if self.search is None:
            raise SettingError(f"{where} is drawn at random, so it needs a [search] table with a number of trials")
        with naming(where):
            return td.Sweep(self.search.draw(where, how, values, whole=form == "int"), along="trial")

    def _single(self, form: str, data: Any, where: str) -> Any:
        if isinstance(data, list | tuple) and form != "any":
            return tuple(self._value("tuple" if isinstance(part, list) else "any", part, where) for part in data)
        if form == "real" and isinstance(data, str | dict):
            return self.part("schedule", _schedule(data, where) if isinstance(data, str) else data, where)
        if form == "int" and is_number(data) and float(data).is_integer():
            return int(data)  # as 1e6 is
        wanted = {"bool": (bool, "true or false"), "int": (int, "a whole number"), "dict": (dict, "a table")}.get(form)
        if wanted and data is not None and not isinstance(data, wanted[0]):
            raise SettingError(f"{where} must be {wanted[1]}, got {data!r}")
        return data


def names_in(name: Any, where: str) -> list[str]:
    names = listed(name) if isinstance(name, str) else name
    if not isinstance(names, list) or not names or not all(isinstance(one, str) for one in names):
        raise SettingError(f"{where} needs a name, or a list of names" + ("" if name is None else f"; got {name!r}"))
    if len(set(names)) < len(names):
        raise SettingError(f"{where} repeats a name: {name!r}")
    return names


def _schedule(text: str, where: str) -> dict[str, str]:
    """The table for text such as linear:1:0.05:episodes=1000. Values without a key fill the fields in order."""
    name, *parts = text.split(":")
    fields = [field.name for field in given_fields(kind_of("schedule", name, Imports()))]
    bare = [part for part in parts if "=" not in part]
    keyed = dict(part.split("=", 1) for part in parts if "=" in part)
    if len(bare) > 2 or keyed.keys() & {"name", *fields[: len(bare)]}:
        raise SettingError(f"{where}: a schedule is written as linear:1:0.05:episodes=1000, got {text!r}")
    return {"name": name} | dict(zip(fields, bare, strict=False)) | keyed


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{where}: {error}") from None
