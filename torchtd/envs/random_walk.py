import dataclasses

import torch
from torch import Tensor

from torchtd.envs.base import Environment
from torchtd.envs.finite import MAX_STATES, FiniteMDP
from torchtd.errors import SettingError
from torchtd.noise import Noise
from torchtd.settings import Setting, check_count, setting


@dataclasses.dataclass(frozen=True)
class RandomWalk(Environment):
    """A fair walk over states 0 .. n - 1 from the middle one, which ends on stepping off either end. Sutton (1988)."""

    n: int = dataclasses.field(default=5, metadata={"help": "number of non-terminal states"})
    rewards: tuple[Setting, Setting] = setting((0.0, 1.0), help="rewards of the left and the right exit")

    def __post_init__(self) -> None:
        if not isinstance(self.rewards, tuple | list) or len(self.rewards) != 2:
            raise SettingError(f"rewards must be a pair (left exit, right exit), got {self.rewards!r}")
        n = check_count("n", self.n, MAX_STATES)
        vars(self).update(n=n, n_observations=n, rewards=tuple(self.rewards))
        super().__post_init__()

    def reset(self, noise: Noise) -> Tensor:
        return noise.full(self.n // 2).int()

    def step(self, state: Tensor, action: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
        return self._walk(state, noise.bits(1, "direction").int(), noise.dtype)

    def model(self) -> FiniteMDP:
        state, right = torch.arange(self.n).repeat_interleave(2), torch.arange(2).repeat(self.n)
        after, reward, ended = self._walk(state, right, torch.float64)
        return FiniteMDP(
            state=state, next_state=after, reward=reward, terminated=ended, probability=0.5, start=self.n // 2
        )

    def _walk(self, state: Tensor, right: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        after = state + 2 * right - 1
        off_left, off_right = after < 0, after >= self.n
        reward = torch.where(off_left, self.rewards[0], torch.zeros_like(state, dtype=dtype))
        return after, torch.where(off_right, self.rewards[1], reward), off_left | off_right
