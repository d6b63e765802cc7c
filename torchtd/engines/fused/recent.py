from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

KEPT = 256

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the things that were last asked for."""

    def __init__(self) -> None:
        self._things: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        thing = self._things[key] = self._things.pop(key, None) or make()
        for old in list(self._things)[:-KEPT]:
            self._things.pop(old, None)
        return thing
