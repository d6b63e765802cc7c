"""Looks on while a step runs. A kernel or a graph would freeze whatever the step does in Python."""

import contextlib
import random
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchtd.config.component import Component
from torchtd.errors import CannotFuse

BUILDERS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
SHARED_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
WATCHED = 1_000  # elements of a container or an array


class OperatorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it, which takes a second


def python_state(batch: object) -> list[Any]:
    """Comparable values for all that the batch keeps in Python."""
    return list(_contents(batch, True, set()))


@contextlib.contextmanager
def python_unchanged(batch: object) -> Iterator[None]:
    """Refuse a step that draws from Python's or NumPy's generator, or changes an attribute of a component."""

    # Other threads, such as dask's, draw from Python's generator too. Beside them, this thread's calls are watched.
    watching, calls = threading.active_count() > 1 and sys.getprofile() is None, [0]

    def watch(frame: object, event: str, called: object) -> None:
        calls[0] += event == "c_call" and getattr(called, "__self__", None) is SHARED_GENERATOR

    def generators() -> Any:
        return calls[0] if watching else random.getstate(), list(_contents(np.random.get_state(), True, set()))

    drawn, held = generators(), list(_contents(batch, False, set()))
    if watching:
        sys.setprofile(watch)
    try:
        yield
    finally:
        if watching:
            sys.setprofile(None)
    if generators() != drawn:
        raise CannotFuse("the step draws from Python's or NumPy's generator: use the noise that it is given")
    if list(_contents(batch, False, set())) != held:
        raise CannotFuse("the step changes Python state in its env, rule or policy")


def _contents(item: Any, watched: bool, seen: set[int]) -> Iterator[Any]:
    """Comparable values for all that lies inside the components that `item` holds."""
    if isinstance(item, Tensor):
        yield from [id(item)] * watched
    elif isinstance(item, int | float | str | np.generic | None):
        yield from [repr(item)] * watched
    elif isinstance(item, np.ndarray):
        yield from [item.flat[:WATCHED].tobytes()] * watched
    elif isinstance(item, np.random.Generator):
        yield repr(item.bit_generator.state)
    elif isinstance(item, np.random.RandomState | random.Random):
        yield from _contents(item.getstate() if isinstance(item, random.Random) else item.get_state(), watched, seen)
    elif isinstance(item, tuple) or id(item) not in seen:
        seen.add(id(item))
        watched = watched or isinstance(item, Component)
        parts = item if isinstance(item, list | tuple | set | deque | dict) else getattr(item, "__dict__", ())
        yield from [len(parts)] * watched
        for part, _ in zip(parts.values() if isinstance(parts, dict) else parts, range(WATCHED), strict=False):
            yield from _contents(part, watched, seen)
