"""Catches what a step does outside torch's operators. A kernel would freeze it as it was during the trace."""

import contextlib
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchtd.engines.fused.shadow import Shadows
from torchtd.errors import CannotFuse
from torchtd.primitives import in_range
from torchtd.settings import Component

CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__", "__array__", "__dlpack__", "__repr__", "__format__")
READERS = frozenset(getattr(Tensor, name) for name in ("tolist", "numpy", "item", "__contains__", *CONVERSIONS))
BUILDERS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
WATCHED = 1_000  # elements of a container or an array


class Escapes(TorchFunctionMode):
    def __init__(self, shadows: Shadows) -> None:
        super().__init__()
        self._shadows = shadows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in READERS and self._shadows.is_traced(args[0]):
            cause = "a Python condition" if func is Tensor.__bool__ else func.__name__.strip("_")
            raise CannotFuse(f"the step reads a tensor's values in Python, by {cause}")
        if func in BUILDERS and self._holds_traced([x for x in (*args, *kwargs.values()) if not isinstance(x, Tensor)]):
            raise CannotFuse(f"the step passes a list of tensors to {func.__name__}: use torch.stack")
        if func is torch.nn.functional.one_hot and (count := [*args[1:], *kwargs.values(), -1][0]) > 0:
            # torch's own checks its input in Python
            return (in_range(args[0], count, "the input of one_hot")[..., None] == torch.arange(count)).long()
        return func(*args, **kwargs)

    def _holds_traced(self, item: Any) -> bool:
        if isinstance(item, list | tuple):
            return any(map(self._holds_traced, item))
        return isinstance(item, Tensor) and self._shadows.is_traced(item)


@contextlib.contextmanager
def python_unchanged(batch: object) -> Iterator[None]:
    """Refuse a step that draws from Python's or NumPy's generator, or changes an attribute of a component."""

    def generators() -> Any:
        return random.getstate(), list(_contents(np.random.get_state(), True, set()))

    drawn, held = generators(), list(_contents(batch, False, set()))
    yield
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
