"""Any torch module as the value function."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchtd.config.component import choice, derived
from torchtd.config.sweep import changed
from torchtd.errors import SettingError
from torchtd.features.base import DenseFeatures, Space
from torchtd.features.box import Boxed
from torchtd.ops.primitives import in_range


@dataclasses.dataclass(frozen=True)
class Network(DenseFeatures):
    """`factory()` or `factory(inputs, outputs)` makes a module from a batch of inputs to one output per action, or one.

    It is called under each learner's seed, and the module runs in eval mode. A learner's weights are the module's
    parameters and real buffers, flattened in its own order. Those that need no gradient stay as they were made.
    """

    factory: Callable[..., nn.Module]
    inputs: str = choice("auto", "one-hot", "scaled", "raw", help="auto: one-hot if observations are numbered, or raw")
    _observations: int = derived()
    _box: Boxed = derived()
    _module: nn.Module = derived()
    _inputs: int = derived()
    _actions: int = derived()

    linear = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.factory, nn.Module) or not callable(self.factory):
            raise SettingError("Network takes a function that makes a module, such as lambda: torch.nn.Linear(4, 2)")

    def over(self, space: Space) -> Self:
        inputs = self.inputs if self.inputs != "auto" else "raw" if space.n_observations is None else "one-hot"
        if inputs == "one-hot" and space.n_observations is None:
            raise SettingError("inputs='one-hot' needs an env with n_observations")
        box = Boxed() if inputs != "scaled" else Boxed().over(space)
        ready = changed(self, {"inputs": inputs, "_observations": space.n_observations, "_box": box})
        example = ready.vector(space.example())
        ready = changed(ready, {"_inputs": example[0].numel(), "_actions": space.n_actions})
        ready = changed(ready, {"_module": ready._make(0)})
        ready._try(example)
        return ready

    def count(self, n_observations: int | None) -> int:
        if not hasattr(self, "_module"):
            raise SettingError("Network learns its sizes from a task: use result.settings.features")
        return sum(tensor.numel() for tensor in _tensors(self._module).values())

    def initial(self, seeds: np.ndarray) -> Tensor:
        distinct, place = np.unique(seeds, return_inverse=True)
        made = (_tensors(self._make(int(seed))).values() for seed in distinct)
        return torch.stack([torch.cat([tensor.detach().ravel().cpu() for tensor in each]) for each in made])[place]

    def module(self, weights: Tensor) -> nn.Module:
        """A module that holds one learner's weights."""
        if weights.shape != (self.count(None),):
            raise SettingError(
                f"weights must be one learner's, of shape [{self.count(None)}]; got {list(weights.shape)}"
            )
        made = self._make(0).to(weights.device, weights.dtype)
        for tensor, given in zip(_tensors(made).values(), self._split(weights[None]).values(), strict=True):
            tensor.detach().copy_(given[0])
        return made

    def vector(self, obs: Tensor) -> Tensor:
        if self.inputs == "scaled":
            return 2 * self._box.scaled(obs) - 1
        if self.inputs == "one-hot":
            number = in_range(obs.long(), self._observations, "an observation of the env")
            return (number[:, None] == torch.arange(self._observations, device=obs.device)).float()
        return obs[:, None] if obs.dim() == 1 and obs.is_floating_point() else obs

    def values(self, weights: Tensor, vectors: Tensor) -> Tensor:
        return self._call(self._split(weights), vectors)

    def has_actions(self, weights: Tensor) -> bool:
        return self._actions > 0

    def gradient(self, weights: Tensor, vectors: Tensor, mix: Tensor) -> Tensor:
        parts = self._split(weights.detach())
        learnt = [parts[name].requires_grad_() for name, made in _tensors(self._module).items() if made.requires_grad]
        with torch.enable_grad():
            # Learners are independent, so one backward pass gives each its own gradient.
            found = torch.autograd.grad(self._call(parts, vectors), learnt, mix, materialize_grads=True)
        slopes = iter(found)
        every = [next(slopes) if part.requires_grad else torch.zeros_like(part) for part in parts.values()]
        return torch.cat([slope.reshape(len(weights), -1) for slope in every], 1)

    def _make(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = self.factory(self._inputs, self._actions or 1) if _takes_sizes(self.factory) else self.factory()
        if not isinstance(module, nn.Module):
            raise SettingError(f"Network's factory must return a torch.nn.Module, got {type(module).__name__}")
        return module.eval()

    def _split(self, weights: Tensor) -> dict[str, Tensor]:
        made = _tensors(self._module)
        parts = weights.split([tensor.numel() for tensor in made.values()], 1)
        return {name: part.view(len(weights), *made[name].shape) for name, part in zip(made, parts, strict=True)}

    def _call(self, parts: dict[str, Tensor], vectors: Tensor) -> Tensor:
        others = {name: kept.to(vectors.device) for name, kept in self._module.named_buffers() if name not in parts}

        def one(own: dict[str, Tensor], inputs: Tensor) -> Tensor:
            return torch.func.functional_call(self._module, (own, others), inputs)

        return torch.func.vmap(one)(parts, vectors).reshape(*vectors.shape[:2], -1)

    def _try(self, example: Tensor) -> None:
        if not any(parameter.requires_grad for parameter in self._module.parameters()):
            raise SettingError("Network's module has no parameters to learn")
        weights = self.initial(np.zeros(1)).float()
        try:
            outputs = self.values(weights, (example.float() if example.is_floating_point() else example)[None])
        except (RuntimeError, IndexError, TypeError, AttributeError) as error:
            raise SettingError(
                f"Network's module fails on {self.inputs} inputs, {example.dtype} of shape {['n', *example.shape[1:]]}"
                f" (inputs= may be 'one-hot', 'scaled' or 'raw'): {error}"
            ) from error
        if outputs.shape[2] != (wanted := self._actions or 1):
            raise SettingError(f"Network's module must have {wanted} output(s) here, but has {outputs.shape[2]}")


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    buffers = {name: buffer for name, buffer in module.named_buffers() if buffer.is_floating_point()}
    return dict(module.named_parameters()) | buffers


def _takes_sizes(factory: Any) -> bool:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return True
    return False
