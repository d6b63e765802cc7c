"""Whether a step is a pure function of its tensors. A kernel or a graph freezes whatever it computes in Python.

Such a step reads no tensor in Python, so only Python's state and the world outside the process can alter its course.
If one step leaves that state as it found it, and asks the outside nothing, then every later step does just the same.
"""

import contextlib
import functools
import gc
import sys
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torchtd.config.component import Component
from torchtd.engines.snapshot import LIBRARIES, NOT_ENTERED, TRUSTED, Code, Snapshot, leads_to_components, version
from torchtd.errors import CannotFuse
from torchtd.ops.devices import is_built_in
from torchtd.ops.state import State

BUILDERS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
WATCHED_STEPS = 3  # at most. One may fill caches, the next shows which code runs from then on, and the last is judged
ADVICE = "take all randomness from `noise`, and keep all that changes in the state"

# The standard library's ways out of the process
OUTSIDE_MODULES = frozenset(
    {"time", "posix", "nt", "io", "_io", "mmap", "resource", "gc", "select", "_socket", "_ssl", "_sqlite3", "_ctypes"}
    | {"_random", "_uuid", "_queue", "_multiprocessing", "_posixsubprocess"}
)
OUTSIDE_FUNCTIONS = frozenset({"now", "utcnow", "today", "input", "fromfile", "start_new_thread"})
CALLERS = (functools.partial, defaultdict, Iterator)  # compiled objects that call a function which they hold
COMPILED_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType)


class OperatorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it, which takes a second


class Impure(CannotFuse):
    def __init__(self, fault: str) -> None:
        super().__init__(f"the step {fault}: {ADVICE}")
        self.fault = fault


class Watch:
    """Looks on while `subject` takes steps, until they are `settled`: known to be pure. Built-in parts are already.

    Once settled it holds only the subject's components, and so keeps no large batch in memory.
    """

    def __init__(self, subject: object) -> None:
        tensors = _tensors_if_built_in(subject)
        self.built_in = self.settled = tensors is not None
        self._versions = [(tensor, version(tensor)) for tensor in tensors or ()]
        self._snapshot: Snapshot | None = None
        self._ran: dict[int, Code] = {}
        self._steps = 0

    @contextlib.contextmanager
    def step(self, subject: object) -> Iterator[None]:
        """Watch one step. Raises Impure after the last that could have settled the matter."""
        if self.settled:
            yield
            return
        calls = _Calls()
        with without_collection(), _profiling(calls.note), calls:
            yield
        self._steps += 1
        fault, earlier, self._snapshot = self._fault(calls), self._snapshot, None
        if earlier and not fault:
            self.settled, self._snapshot = True, Snapshot(earlier.components, calls.ran.values())
        elif self._steps >= WATCHED_STEPS:
            raise Impure(fault)
        elif not calls.outside:  # or it may have run an import, whose code reaches everything
            self._snapshot, self._ran = Snapshot(subject, calls.ran.values()), calls.ran

    def outdated(self) -> bool:
        """Whether anything that the step depends on has changed since it settled, as a callback may change it."""
        if self._snapshot:
            return self._snapshot.first_change() is not None
        return any(version(tensor) != before for tensor, before in self._versions)

    def _fault(self, calls: "_Calls") -> str:
        """Why the step that made these calls may not be pure. It is empty if it is."""
        if calls.outside:
            return f"calls {calls.outside}, whose answer may change"
        if self._snapshot and (name := self._snapshot.first_change()):
            return f"changes Python state, in `{name}`"
        if not self._snapshot or calls.ran.keys() != self._ran.keys():
            return "runs different Python code each time"
        for item, name, holder in self._snapshot.code_like:
            # The profiler shows only built-in functions, and only where Python code calls them.
            shown = isinstance(item, types.BuiltinFunctionType) and not issubclass(type(holder), CALLERS)
            if not shown and (outside := _outside(item)):
                return f"can call {outside} through `{name}`, and its answer may change"
        return ""


class _Calls(TorchFunctionMode):
    """The user's code that runs in this thread, with the libraries' code that it calls."""

    def __init__(self) -> None:
        super().__init__()
        self.ran: dict[int, Code] = {}
        self.outside: str | None = None

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, types.FunctionType):
            return func(*args, **(kwargs or {}))
        profiler = sys.getprofile()
        sys.setprofile(None)  # most of a recording's calls are made within operators, and none of those is the user's
        try:
            return func(*args, **(kwargs or {}))
        finally:
            sys.setprofile(profiler)

    def note(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "call":
            package = _package(frame.f_globals.get("__name__"))
            if package not in TRUSTED and (package not in LIBRARIES or self._has(frame.f_back)):
                self.ran[id(frame.f_code)] = Code(frame.f_code, frame.f_globals)
        elif event == "c_call" and id(frame.f_code) in self.ran:
            self.outside = self.outside or _outside(called)

    def _has(self, frame: types.FrameType | None) -> bool:
        return frame is not None and id(frame.f_code) in self.ran


@functools.cache
def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _outside(function: Any) -> str | None:
    """The name of a compiled function or iterator whose answer may depend on something that no snapshot holds."""
    if isinstance(function, types.BuiltinFunctionType):
        name, owner = function.__name__, function.__self__
        module = function.__module__ or _compiled_in(owner if isinstance(owner, type) else type(owner), name)
    elif "cython_function" in type(function).__name__:
        name, module = function.__name__, function.__globals__["__name__"]
    elif isinstance(function, type):
        return None
    elif callable(function):
        name, module = type(function).__name__, _compiled_in(type(function), "__call__")
    else:  # an iterator. The standard library's hold their place within themselves
        name, module = type(function).__name__, _compiled_in(type(function), "__next__")
        return None if _package(module or "builtins") in sys.stdlib_module_names else f"{module}.{name}"
    package = _package(module or "builtins")
    if package in TRUSTED or name == "fspath":
        return None
    if package in OUTSIDE_MODULES or name in OUTSIDE_FUNCTIONS or package not in LIBRARIES:
        return f"{'os' if package in ('posix', 'nt') else package.lstrip('_')}.{name}"
    return None


def _compiled_in(kind: type, method: str) -> str | None:
    return next(
        (base.__module__ for base in kind.__mro__ if isinstance(vars(base).get(method), COMPILED_METHODS)), None
    )


@contextlib.contextmanager
def _profiling(profiler: Any) -> Iterator[None]:
    earlier: Any = sys.getprofile()
    sys.setprofile(profiler)
    try:
        yield
    finally:
        if hasattr(earlier, "enable"):  # cProfile's object cannot be called
            earlier.enable()
        else:
            sys.setprofile(earlier)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Keep the finalizers of unrelated garbage from running in the midst of a step."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def _tensors_if_built_in(subject: object) -> list[Tensor] | None:
    """The tensors of the components that `subject` holds, or None if it holds any code but torchtd's."""
    tensors, waiting, seen = [], [subject], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, (Tensor, np.ndarray, State, *NOT_ENTERED)) or id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) in (list, tuple, dict):
            waiting += gc.get_referents(item)
        elif isinstance(item, types.FunctionType):
            if not is_built_in(item.__globals__.get("__name__", "")):  # a wrapper may copy `__module__`
                return None
        elif not is_built_in(type(item).__module__):
            return None
        elif isinstance(item, Component):
            tensors += [part for part in vars(item).values() if isinstance(part, Tensor)]
            waiting += [*vars(item).values(), *_members(type(item))]
        else:
            waiting += filter(leads_to_components, item if isinstance(item, tuple) else vars(item).values())
    return tensors


def _members(kind: type) -> list[Any]:
    """The methods of a built-in class, which may have been patched."""
    members = (member for base in kind.__mro__[:-1] for name, member in vars(base).items() if not name.startswith("__"))
    return [member for member in members if callable(member) and not isinstance(member, type | staticmethod)]
