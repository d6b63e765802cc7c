"""A user's module as a function of its tensors."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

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
    return module.eval()


def weights_of(module: nn.Module) -> list[Tensor]:
    """Its parameters, then its real buffers."""
    return [*module.parameters(), *(buffer for buffer in module.buffers() if buffer.is_floating_point())]


class Functional:
    """Does the work of `torch.func.functional_call`, but searches the module once and not at each call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        numbers = {id(tensor): number for number, tensor in enumerate(weights_of(module))}
        tables: list[dict] = [table for owner in module.modules() for table in (owner._parameters, owner._buffers)]
        # Tied weights have one number in several places. A buffer of whole numbers has none.
        self._places = [
            (table, name, own, numbers.get(id(own)))
            for table in tables
            for name, own in table.items()
            if own is not None
        ]

    def __call__(self, weights: Sequence[Tensor], inputs: Tensor) -> Tensor:
        with _TURN:
            try:
                for table, name, own, number in self._places:
                    table[name] = own.to(inputs.device) if number is None else weights[number]
                return self._module(inputs)
            finally:
                for table, name, own, _ in self._places:
                    table[name] = own
