"""Which visit an observation comes from, so that an update that lands later or elsewhere carries that visit's share."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from torchtd.errors import SettingError


class Sharing(Protocol):
    actions: int

    def share(self, obs: Tensor, action: Tensor | None = None) -> Tensor: ...


class Origins:
    """Tags the observations that a rule is handed: those of the present step, and those that a history gives back."""

    def __init__(self) -> None:
        self.keeps_past = False  # whether the rule has memory in which it could keep an observation

    def note_step(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> None:
        self.note_new(obs)
        _tag(next_obs, lambda table: table.share(obs, action))  # where the step led is a part of its outcome

    def note_new(self, obs: Tensor) -> None:
        _tag(obs, lambda table: None)

    def note_past(self, obs: Tensor, share: Tensor, of: Sharing) -> None:
        _tag(obs, lambda table: share if table.actions == of.actions else _refuse())

    def carried(self, obs: Tensor, table: Sharing) -> Tensor | None:
        """The share of the visit that `obs` comes from, or None if an update at it is a new visit."""
        if hasattr(obs, "share_in"):
            return obs.share_in(table)
        return _refuse() if self.keeps_past else None


def _tag(obs: Tensor, share_in: Callable[[Sharing], Tensor | None]) -> None:
    obs.share_in = share_in  # type: ignore[attr-defined]


def _refuse() -> Tensor:
    raise SettingError(
        "with envs above 1 in a Table, this rule's update cannot be traced to the visit that it belongs to, and would "
        "be biased: add at the observations just as `t` or the history gives them, or pass share= to add. "
        "For a new visit, as in planning, that is values.share(obs, action)"
    )
