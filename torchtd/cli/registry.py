"""The class that a name stands for. The built-in names come from the library's own exports."""

import dataclasses
import functools
import importlib
import re
import shlex
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import torchtd as td
from torchtd import envs, features, policies, rules, schedules
from torchtd.cli.parser import suggestion
from torchtd.config.component import given_fields
from torchtd.config.sweep import Varying
from torchtd.errors import SettingError

ROLES: dict[str, tuple[ModuleType, type]] = {
    "env": (envs, td.Environment),
    "rule": (rules, td.Rule),
    "policy": (policies, td.Policy),
    "features": (features, td.Features),
    "schedule": (schedules, Varying),
}
PARTS = ("env", "rule", "policy", "features")
BASES = ("Environment", "Rule", "Policy", "Features", "Schedule")  # how the names of base classes end
GYM = "gym:"


@dataclasses.dataclass
class Imports:
    """The user's modules. Importing runs code, so a name on the command line may ask for it, and one in a file not."""

    modules: dict[str, ModuleType] = dataclasses.field(default_factory=dict)
    on_demand: bool = True

    @classmethod
    def only(cls, sources: Iterable[str]) -> "Imports":
        return cls({source: _imported(source) for source in sources}, on_demand=False)

    def module(self, source: str) -> ModuleType:
        if self.on_demand:
            return self.modules.setdefault(source, _imported(source))
        for module in self.modules.values():
            if module.__name__ == (Path(source).stem if source.endswith(".py") else source):
                return module
        raise SettingError(f"it would run the code in {source}: if you trust that, pass --import {shlex.quote(source)}")


@dataclasses.dataclass(frozen=True)
class Optimal:
    """Stands for the policy of `td.solve(env)`."""


@dataclasses.dataclass(frozen=True)
class Gym:
    """Stands for `FiniteMDP.from_gymnasium`."""

    gamma: float | None = td.setting(None, help="discount (default: 0.99)")
    options: dict[str, Any] = dataclasses.field(
        default_factory=dict, metadata={"help": "arguments of gymnasium.make, such as is_slippery=false"}
    )


@functools.cache
def built_in(role: str) -> dict[str, type]:
    module, base = ROLES[role]
    exported = {name: getattr(module, name, None) for name in vars(module).get("__all__") or dir(td)}
    kinds = {
        kebab(name.removesuffix("Decay")): kind
        for name, kind in exported.items()
        if isinstance(kind, type) and issubclass(kind, base) and not name.endswith(BASES)
        if not any("Callable" in str(field.type) and is_required(field) for field in given_fields(kind))
    }
    return dict(sorted((kinds | ({"optimal": Optimal} if role == "policy" else {})).items()))


def kebab(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name).lower()


def respelt(message: str) -> str:
    """A message of the library, with `td.Tiles()` and the like as a flag or an experiment file names them."""
    names = {kind.__name__: name for role in ROLES for name, kind in built_in(role).items()}
    call = r"(?:\btd\.(?:envs\.)?|(?<=[a-z]=))([A-Z]\w+)(?:\([^()]*\))?"
    return re.sub(call, lambda found: repr(names[found[1]]) if found[1] in names else found[0], message)


def is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def kind_of(role: str, name: str, imports: Imports) -> type:
    """The class of a built-in name in any case or spelling, of `gym:ID`, or of `module:Class`."""
    if role == "env" and name.startswith(GYM):
        if not imports.on_demand and name.count(":") > 1:
            raise SettingError(f"{name!r} would have Gymnasium import a module: pass --import, and give the id alone")
        return Gym
    if ":" in name:
        return _users_own(role, name, imports)
    for known, kind in built_in(role).items():
        if re.sub("[-_ ]", "", name.lower()) in (known.replace("-", ""), kind.__name__.lower()):
            return kind
    raise SettingError(f"there is no {role} {name!r}; {suggestion(name, built_in(role))}")


def _imported(source: str) -> ModuleType:
    """A user's module, by its name or as a .py file. The current folder is searched first."""
    file = Path(source).expanduser() if source.endswith(".py") else None
    folder = str((file.parent if file else Path()).resolve())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(file.stem if file else source)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        line = "" if "importlib" in where.filename else f" ({where.filename}, line {where.lineno})"
        raise SettingError(f"cannot import {source}: {type(error).__name__}: {error}{line}") from None
    if file and Path(module.__file__ or "").resolve() != file.resolve():
        raise SettingError(f"cannot import {source}: another module is called {file.stem}")
    return module


def _users_own(role: str, name: str, imports: Imports) -> type:
    source, _, attribute = name.rpartition(":")
    module, base = imports.module(source), ROLES[role][1]
    fitting = {key: kind for key, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, base)}
    if attribute not in fitting:
        raise SettingError(f"{source} has no {role} class called {attribute!r}; {suggestion(attribute, fitting)}")
    return fitting[attribute]
