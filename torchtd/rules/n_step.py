"""n-step rules. Sutton & Barto (2018), sections 7.1 and 7.2."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchtd.config.component import setting
from torchtd.config.sweep import Setting
from torchtd.memory.history import History
from torchtd.memory.memory import Memory, Repeat
from torchtd.memory.sparse import SparseWeights, zeroed
from torchtd.memory.weights import Weights
from torchtd.ops.state import Variable
from torchtd.rules.base import Rule, Transition, largest_count

MAX_N = 1_000_000


class _Pool:
    """One step's updates to a shared table, which takes their mean.

    Averaged apart from the rest, the few at an episode's end would count for as much, and bias the values.
    """

    def __init__(self, new: Memory) -> None:
        assert isinstance(new.values, SparseWeights)
        self._values, self._entries = new.values, new.entries(2)

    def add(self, obs: Tensor, action: Tensor | None, by: Tensor) -> None:
        entry = self._values.visit(obs, action)[:, 0]
        self._entries.visit(entry, lambda total, count: [total + by[:, None], count + 1])

    def land(self) -> None:
        self._values.add_each(self._entries, lambda _, total, count: (total, count), zeroed)


@dataclasses.dataclass(frozen=True)
class NStepTD(Rule):
    """Moves each value towards the next n rewards and the value that follows them, as soon as those are known."""

    n: Setting = setting(4, low=1, help="rewards before the bootstrap")

    def __post_init__(self) -> None:
        super().__post_init__()
        largest_count("n", self.n, MAX_N, low=1)

    def memory(self, new: Memory) -> dict[str, Any]:
        most = largest_count("n", self.n, MAX_N, low=1)
        pool = _Pool(new) if new.tabular and new.values.state.shared and new.values.update == "step" else None
        loops = {"repeat": new.loop(), "flush": new.loop(most, rare=pool is None)}
        return {"past": new.history(most), "total": new.variable(), "pool": pool} | loops

    def update(
        self,
        t: Transition,
        values: Weights,
        past: History,
        total: Variable,
        pool: _Pool | None,
        repeat: Repeat,
        flush: Repeat,
    ) -> None:
        def change(age: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
            total.set(t.reward + t.discount * values.read(t.next_obs, t.next_action))
            repeat(age, lambda number: total.set(past[number + 1].reward + self.gamma * total.get()))
            obs, action, _ = past[age]
            return obs, action, self.alpha * (total.get() - values.read(obs, action))

        def learn(age: Tensor, where: Tensor | None = None) -> None:
            obs, action, amount = change(age)
            values.add(obs, action, by=amount, where=where)

        past.append(t.obs, t.action, t.reward)
        due = past.length >= self.n
        held = torch.minimum(past.length, self.n.int())
        if pool:
            flush(torch.where(t.done, held, due.int()), lambda number: pool.add(*change(held - 1 - number)))
            pool.land()
            return
        learn(torch.where(due, held - 1, 0), where=due)
        left = held - due.int()
        flush(torch.where(t.done, left, 0), lambda number: learn(left - 1 - number))


@dataclasses.dataclass(frozen=True)
class NStepSarsa(NStepTD):
    """The same for action values."""

    control: ClassVar[bool] = True
    on_policy: ClassVar[bool] = True
