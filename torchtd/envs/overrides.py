"""Whether the `model()` that a class inherits still describes its task, judged from the names that its methods use."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

DYNAMICS = ("reset", "step", "observation")
SPACES = ("n_observations", "n_actions", "available")

Classes = Sequence[type]


def inherits_stale_model(cls: type) -> bool:
    """Whether anything that defines the task differs between `cls` and the class for which its model was written."""
    now = cls.__mro__
    author = next(base for base in now if "model" in vars(base))
    if author is cls:
        return False
    # A mixin that has only a model was written for whatever follows it.
    then = author.__mro__ if len(_definitions(author.__mro__, "step", every=True)) > 1 else now[now.index(author) :]
    added = {name for base in now if base not in then for name in vars(base)}
    changed = {name for name in added if _overrides(now, then, name)}
    if changed.intersection(DYNAMICS):
        return True
    if "__post_init__" in changed:
        changed |= _assigned(now, then) - {"n_observations", "n_actions"}
    changed = {name for name in changed if not name.startswith("__")}
    if not changed:
        return False
    inherited = {name for base in then for name in vars(base)}
    defining = _used(now, DYNAMICS, _own_attributes) | (_used(now, DYNAMICS, _all_names) & inherited) | set(SPACES)
    return bool((changed & defining) - _used(now, ["model"], _own_attributes))


def _overrides(now: Classes, then: Classes, name: str) -> bool:
    new, old = _definitions(now, name), _definitions(then, name)
    is_field = any(name in vars(base).get("__dataclass_fields__", ()) for base in then)
    if is_field and not hasattr(new[0], "__get__"):  # another default is a value that the model had to allow for
        return False
    return list(map(id, new)) != list(map(id, old))


def _definitions(classes: Classes, name: str, every: bool = False) -> list[Any]:
    """What the name stands for, and after it each definition that `super()` leads on to."""
    found = []
    for base in classes:
        if name in vars(base):
            found.append(vars(base)[name])
            if not every and not any("super" in code.co_names for code in _codes(found[-1])):
                break
    return found


def _used(classes: Classes, roots: Sequence[str], names_in: Callable[[Any], Iterator[str]]) -> set[str]:
    """The names that these members use, directly or through other members."""
    used, waiting = set(), list(roots)
    while waiting:
        if (name := waiting.pop()) not in used:
            used.add(name)
            waiting += [inner for member in _definitions(classes, name) for inner in names_in(member)]
    return used


def _own_attributes(member: Any) -> Iterator[str]:
    """Each `name` in a `self.name`."""
    for code in _codes(member):
        for load, get in itertools.pairwise(dis.get_instructions(code)):
            if load.argval == "self" and get.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                yield get.argval


def _all_names(member: Any) -> Iterator[str]:
    """Any name that may be an attribute, also in the module's own functions, to which `self` may be passed."""
    variables = getattr(_function(member), "__globals__", {})
    waiting, seen = list(_codes(member)), set[str]()
    while waiting:
        code = waiting.pop()
        yield from (*code.co_names, *_strings(code))
        for name in set(code.co_names) - seen:
            seen.add(name)
            waiting += _codes(variables.get(name))


def _assigned(now: Classes, then: Classes) -> set[str]:
    """The attributes that a new `__post_init__` may set. A frozen class passes their names as strings or keywords."""
    added = _definitions([base for base in now if base not in then], "__post_init__")
    codes = [code for method in added for code in _codes(method)]
    stored = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    fields = {name for base in then for name in vars(base).get("__dataclass_fields__", ()) if not name.startswith("_")}
    return stored.union(*map(_strings, codes)) - (fields - {"available"})


def _strings(code: types.CodeType) -> list[str]:
    groups = (constant if isinstance(constant, tuple) else [constant] for constant in code.co_consts)
    return [word for group in groups for word in group if isinstance(word, str)]


def _function(member: Any) -> Any:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property | functools.partialmethod):
        member = member.func
    return inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None


def _codes(member: Any) -> Iterator[types.CodeType]:
    """The code of a method or a property, and of the functions and comprehensions inside it."""
    function = _function(member)
    waiting = [function.__code__] if isinstance(function, types.FunctionType) else []
    while waiting:
        yield (code := waiting.pop())
        waiting += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
