"""Which visit an observation comes from, so that an update that lands later or elsewhere carries that visit's share."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchtd.errors import SettingError


class Sharing(Protocol):
    actions: int

    def share(self, obs: Tensor, action: Tensor | None = None) -> Tensor: ...


class Origins:
    """Knows the observations that a rule is handed: those of the present step, and those that a history gives back."""

    def __init__(self) -> None:
        self._shares: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.has_history = False

    def note_step(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> None:
        self._note(obs, lambda table: None)
        self._note(next_obs, lambda table: table.share(obs, action))  # where the step led is a part of its outcome

    def note_past(self, obs: Tensor, share: Tensor, of: Sharing) -> None:
        self._note(obs, lambda table: share if table.actions == of.actions else _refuse())

    def carried(self, obs: Tensor, table: Sharing) -> Tensor | None:
        """The share of the visit that `obs` comes from, or None if an update at it is a new visit."""
        if obs in self._shares:
            return self._shares[obs](table)
        return _refuse() if self.has_history else None

    def _note(self, obs: Tensor, share: Callable[[Sharing], Tensor | None]) -> None:
        self._shares[obs] = share


def _refuse() -> Tensor:
    raise SettingError(
        "with envs above 1 in a Table, this rule's update cannot be traced to the visit that it belongs to, and would "
        "be biased: add at the observations just as `t` or the history gives them, or pass share= to add"
    )
