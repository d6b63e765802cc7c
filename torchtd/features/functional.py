"""A user's module as a function of its tensors."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtd.errors import SettingError

# Making a module seeds torch's global generator, and calling one lends it other tensors, so threads take turns.
_TURN = threading.RLock()


def seeded(factory: Callable[[], nn.Module], seed: int) -> nn.Module:
    """What `factory` makes under this seed, in eval mode. torch's generator is left as it was."""
    with _TURN, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = factory()
    if not isinstance(module, nn.Module):
        raise SettingError(f"Network's factory must return a torch.nn.Module, got {type(module).__name__}")
    if any(map(nn.parameter.is_lazy, weights_of(module))):
        raise SettingError("Network's module has a lazy layer, whose size is not known: use one such as nn.Linear")
    return module.eval()


def unshared(factory: Callable[[], nn.Module]) -> nn.Module:
    """A module that may be written to, even if the factory puts a layer of the user's into every one."""
    made, other = seeded(factory, 0), seeded(factory, 0)
    theirs = {tensor.untyped_storage().data_ptr() for tensor in weights_of(other)}
    shares = any(tensor.untyped_storage().data_ptr() in theirs for tensor in weights_of(made))
    return copy.deepcopy(made) if shares else made  # not always, since a copy's lambdas still see the original


def weights_of(module: nn.Module) -> list[Tensor]:
    """Its parameters, then its real buffers."""
    return [*module.parameters(), *(buffer for buffer in module.buffers() if buffer.is_floating_point())]


def _constants_of(module: nn.Module) -> dict[str, Tensor]:
    """Its tensors that are not weights. A layer with a hook, as in weight_norm, computes its own before each call."""
    found = {name: buffer for name, buffer in module.named_buffers() if not buffer.is_floating_point()}
    weights = set(map(id, weights_of(module)))
    for path, owner in module.named_modules():
        for name, held in () if owner._forward_pre_hooks else vars(owner).items():
            for item in held if isinstance(held, list | tuple) else [held]:
                if isinstance(item, Tensor) and id(item) not in weights:
                    found.setdefault(f"{path}.{name}".lstrip("."), item)
    return found


class _PlainEmbeddings(TorchFunctionMode):
    """Looks embeddings up with `index_select`.

    vmap would join all the learners' tables into one. An index past the end would then read the next learner's rows,
    and padding_idx would hold for the first learner only.
    """

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_embedding if func is nn.functional.embedding else func)(*args, **(kwargs or {}))


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    index = input.reshape(-1).long()
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        rows = nn.functional.embedding(index, weight, **options | {"sparse": False})
    else:
        rows = weight.index_select(0, index)
    if padding_idx is not None:
        rows = torch.where(index[:, None] == padding_idx % len(weight), rows.detach(), rows)
    return rows.view(*input.shape, -1)


class Functional:
    """Does the work of `torch.func.functional_call`, but searches the module once and not at each call."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._constants = module, _constants_of(module)
        numbers = {id(tensor): number for number, tensor in enumerate(weights_of(module))}
        tables: list[dict] = [table for owner in module.modules() for table in (owner._parameters, owner._buffers)]
        # Tied weights have one number in several places. A buffer of whole numbers has none.
        self._places = [
            (table, name, own, numbers.get(id(own)))
            for table in tables
            for name, own in table.items()
            if own is not None
        ]

    def require_stands_for(self, module: nn.Module) -> None:
        """Refuse a module that differs from this one in more than its weights."""
        for name, tensor in _constants_of(module).items():
            if name in self._constants and not torch.equal(tensor.nan_to_num(), self._constants[name].nan_to_num()):
                raise SettingError(
                    f"{name!r} of Network's module differs from seed to seed, but is not among a learner's weights: "
                    "make it a float tensor, and give it to register_buffer"
                )

    def __call__(self, weights: Sequence[Tensor], inputs: Tensor) -> Tensor:
        with _TURN, _PlainEmbeddings():
            try:
                for table, name, own, number in self._places:
                    table[name] = own.to(inputs.device) if number is None else weights[number]
                return self._module(inputs)
            finally:
                for table, name, own, _ in self._places:
                    table[name] = own
