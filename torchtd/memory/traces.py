"""Eligibility traces. Each belongs to one array of weights, and is cleared when its episode ends."""

from collections.abc import Callable

from torch import Tensor

from torchtd.memory.weights import Weights

KINDS = ("accumulating", "replacing", "clearing")


class Trace:
    def learn(self, obs: Tensor, action: Tensor, weight: Tensor | float, by: Tensor, decay: Tensor) -> None:
        """`mark` by `weight`, and then `update`."""
        self.mark(obs, action, weight)
        self.update(by, decay)

    def mark(self, obs: Tensor, action: Tensor | None = None, by: Tensor | float = 1.0) -> None:
        """z += by * gradient. A replacing trace sets the active weights' z to `by`.

        A clearing trace also sets to 0 that of the same features' other actions.
        """
        raise NotImplementedError

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        """w += by * z, and then z *= decay."""
        raise NotImplementedError

    def scale(self, factor: Tensor) -> None:
        """z *= factor."""
        raise NotImplementedError

    def cut(self, where: Tensor) -> None:
        """z = 0 for the environments in `where`."""
        raise NotImplementedError

    def read(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        """z · gradient."""
        raise NotImplementedError

    def each(self, use: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        """Call `use(places in the weights, z, live)`, all [env, k]. It must change nothing where `live` is false."""
        raise NotImplementedError

    def end_episode(self, done: Tensor) -> None:
        self.cut(done)


class OneStepTrace(Trace):
    """The trace of λ = 0, which keeps nothing from one step to the next. It is scaled or cut only before its marks."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._marks: list[tuple[Tensor, Tensor | None, Tensor | float]] = []

    def mark(self, obs: Tensor, action: Tensor | None = None, by: Tensor | float = 1.0) -> None:
        self._marks.append((obs, action, by))

    def update(self, by: Tensor, decay: Tensor | float) -> None:
        while self._marks:
            obs, action, z = self._marks.pop(0)
            self._weights.add(obs, action, by=(self._weights.column(by) * self._weights.column(z))[:, 0])

    def scale(self, factor: Tensor) -> None:
        pass

    def cut(self, where: Tensor) -> None:
        pass
