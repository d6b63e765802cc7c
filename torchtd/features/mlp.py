"""A multilayer perceptron that its fields describe in full."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchtd.config.checks import check_count, check_flag
from torchtd.config.component import choice, derived, option
from torchtd.config.sweep import changed, is_number
from torchtd.errors import SettingError
from torchtd.features.base import DenseFeatures
from torchtd.features.box import MAX_FEATURES
from torchtd.features.initialisers import INITIALISERS
from torchtd.features.network import INPUTS, INPUTS_HELP, Network, Part

ACTIVATIONS: dict[str, nn.Module] = {
    "relu": nn.ReLU(),
    "leaky-relu": nn.LeakyReLU(),
    "tanh": nn.Tanh(),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "elu": nn.ELU(),
}


@dataclasses.dataclass(frozen=True)
class MLP(Network):
    """A multilayer perceptron. Each hidden layer is linear, then a layer norm if `norm`, then the activation.

    It holds no module, so that a step with it runs none but torchtd's own code.
    """

    factory: Callable[..., nn.Module] = derived()
    inputs: str = option("auto", INPUTS_HELP, choices=INPUTS, kw_only=True)
    hidden: Sequence[int] = option((64, 64), "the width of each hidden layer")
    activation: str = choice(*ACTIVATIONS, help="of the hidden layers")
    norm: bool = option(False, "a layer norm before each activation")
    affine: bool = option(True, "whether a layer norm learns a scale and a shift")
    init: str = choice(*INITIALISERS, help="how the first weights are drawn")

    def __post_init__(self) -> None:
        DenseFeatures.__post_init__(self)  # there is no factory to check
        widths: Any = [self.hidden] if is_number(self.hidden) else self.hidden
        if not isinstance(widths, tuple | list):
            raise SettingError(f"hidden must be the widths of the hidden layers, such as (64, 64); got {widths!r}")
        hidden = tuple(check_count("each width in hidden", width, MAX_FEATURES) for width in widths)
        vars(self).update(hidden=hidden, norm=check_flag("norm", self.norm), affine=check_flag("affine", self.affine))

    def _sized(self, example: Tensor) -> Self:
        parts = []
        for number, (inputs, outputs) in enumerate(self._layers()):
            parts += [Part((outputs, inputs)), Part((outputs,))]
            if self._learns_norm(number):
                parts += [Part((outputs,)), Part((outputs,))]
        ready = changed(self, {"_parts": tuple(parts)})
        if (count := ready.count(None)) > MAX_FEATURES:
            raise SettingError(f"hidden={self.hidden} makes {count:,} weights here; the limit is {MAX_FEATURES:,}")
        return ready

    def _first(self, seed: int) -> Tensor:
        random, parts = np.random.default_rng(seed), []
        for number, (inputs, outputs) in enumerate(self._layers()):
            matrix, biases = INITIALISERS[self.init](random, inputs, outputs)
            parts += [matrix.ravel(), biases]
            if self._learns_norm(number):
                parts += [np.ones(outputs), np.zeros(outputs)]
        return torch.from_numpy(np.concatenate(parts, dtype=np.float32))

    def _call(self, parts: Sequence[Tensor], vectors: Tensor) -> Tensor:
        remaining = iter(parts)
        x = vectors.reshape(*vectors.shape[:2], -1).to(parts[0].dtype)
        for number, width in enumerate(self.hidden):
            x = _linear(x, remaining)
            if self.norm:
                x = functional.layer_norm(x, (width,))
            if self._learns_norm(number):
                x = x * next(remaining)[:, None] + next(remaining)[:, None]
            x = ACTIVATIONS[self.activation].forward(x)
        return _linear(x, remaining)

    def _factory(self) -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        for number, (inputs, outputs) in enumerate(self._layers()):
            layers.append(nn.Linear(inputs, outputs))
            if number < len(self.hidden):
                layers += [nn.LayerNorm(outputs, elementwise_affine=self.affine)] if self.norm else []
                layers.append(type(ACTIVATIONS[self.activation])())
        return nn.Sequential(*layers)

    def _layers(self) -> Iterator[tuple[int, int]]:
        """The inputs and outputs of each linear layer."""
        return itertools.pairwise((self._inputs, *self.hidden, self._actions or 1))

    def _learns_norm(self, layer: int) -> bool:
        return self.norm and self.affine and layer < len(self.hidden)


def _linear(x: Tensor, parts: Iterator[Tensor]) -> Tensor:
    matrix, biases = next(parts), next(parts)
    return torch.bmm(x, matrix.mT) + biases[:, None]
