"""A flag for each field of the classes that a command line names."""

import argparse
import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchtd.cli.components import DEFAULT_NAMES, names_in
from torchtd.cli.fields import form_of, listed, shown
from torchtd.cli.parser import Parser
from torchtd.cli.registry import ROLES, Imports, built_in, is_required, kind_of
from torchtd.config.component import given_fields
from torchtd.errors import SettingError

Key = tuple[str, ...]  # the path of a field, such as ("rule", "target", "epsilon")
METAVARS = {"int": "N", "real": "X", "tuple": "X,Y", "dict": "KEY=VALUE,...", "text": "TEXT", "any": "VALUE"}
FAVOURED = {"gamma": "rule"}  # whose field a shared name means: a rule's discount overrides the environment's


def flag_of(key: Iterable[str]) -> str:
    return "--" + "-".join(key).replace("_", "-")


def add_fields(group: Any, kind: type) -> None:
    for field in given_fields(kind):
        _add_field(group, field, [flag_of([field.name])], field.name)


def add_role(parser: Parser, name: str, more: str = "") -> None:
    """Add the argument, such as "env" or "--policy", that names a class."""
    role = name.removeprefix("--")
    text = f"{', '.join(built_in(role))}, or module:Class{more}"
    parser.add_argument(name, metavar="NAME" if name != role else role.upper(), help=text)


def read_with_parts(parser: Parser, argv: Sequence[str], roles: Sequence[str]) -> dict[str, Any]:
    """Read the arguments, with each part that is given as a table for `Builder`.

    A field has the flag --ROLE-FIELD, and also --FIELD where nothing else has a better claim to that.
    """
    words = parser.peek(argv)
    fields: dict[Key, tuple[str, dataclasses.Field[Any]]] = {}
    for role in roles:
        name = words.get(role, DEFAULT_NAMES.get(role))
        for title, key, field in _fields_under((role,), role, name, words):
            fields.setdefault(key, (title, field))
    claims = defaultdict(list)
    for key in fields:
        claims[flag_of(key[1:])].append(key)
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(title for title, _ in fields.values())}
    parser.hints |= _flags_of_others(roles)
    for key, (title, field) in fields.items():
        short, rivals = flag_of(key[1:]), claims[flag_of(key[1:])]
        parser.hints[short] = f"could mean {' or '.join(map(flag_of, rivals))}"
        mine = not parser.has(short) and (len(rivals) == 1 or FAVOURED.get(key[-1]) == key[0])
        _add_field(groups[title], field, [short, flag_of(key)][not mine :], ".".join(key))
    arguments: dict[str, Any] = {}
    for dotted, value in parser.read(argv).items():
        key = tuple(dotted.split("."))
        form = form_of(fields[key][1]) if key in fields else dotted if dotted in roles else None
        if form == "text" and "," in value and "\n" not in value and not os.path.exists(value):
            value = listed(value)  # only here, since a file has lists of its own
        *path, last = (*key, "name") if form in ROLES else key
        table = arguments
        for step in path:
            table = table.setdefault(step, {})
        table[last] = value
    return arguments


def _fields_under(
    path: Key, role: str, name: str | None, words: dict[str, str]
) -> Iterator[tuple[str, Key, dataclasses.Field[Any]]]:
    """The fields of the named classes, and of the parts that those hold in turn, each with a title for the help."""
    for one in names_in(name, role) if name else ():
        for field in given_fields(kind_of(role, one, Imports())):
            key, form = (*path, field.name), form_of(field)
            yield f"{path[-1]} {name}", key, field
            if form in ROLES and len(key) < 4:
                given = words.get(flag_of(key)[2:], words.get(flag_of(key[1:])[2:]))
                yield from _fields_under(key, form, given or DEFAULT_NAMES.get(form), words)


def _flags_of_others(roles: Sequence[str]) -> dict[str, str]:
    owners = defaultdict(list)
    for role in roles:
        for name, kind in built_in(role).items():
            for field in given_fields(kind):
                owners[flag_of([field.name])].append(name if role in ("env", "rule") else f"--{role} {name}")
    return {flag: f"applies only to {', '.join(names)}" for flag, names in owners.items()}


def _add_field(group: Any, field: dataclasses.Field[Any], flags: list[str], dest: str) -> None:
    form, text = form_of(field), field.metadata.get("help", "")
    if form in ROLES:
        text += f"; one of {', '.join(built_in(form))}"
    if is_required(field):
        text += " (required)"
    elif field.default not in (None, (), dataclasses.MISSING):
        text += f" (default: {shown(field.default)})"
    metavar = "|".join(map(str, field.metadata.get("choices", ()))) or METAVARS.get(form, "NAME")
    how = {"nargs": "?", "const": "true", "metavar": "true|false"} if form == "bool" else {"metavar": metavar}
    try:
        group.add_argument(*flags, dest=dest, help=text.lstrip("; ").replace("%", "%%"), **how)
        if form == "bool":
            opposites = [f"--no-{flag[2:]}" for flag in flags]
            group.add_argument(*opposites, dest=dest, action="store_const", const="false", help=argparse.SUPPRESS)
    except argparse.ArgumentError:
        raise SettingError(f"two fields would have the flag {flags[0]}: rename {field.name}") from None
