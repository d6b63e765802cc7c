"""Seeded random search."""

import dataclasses
import math
from typing import Any

import numpy as np

from torchtd.config.checks import check_count, check_seed
from torchtd.config.sweep import is_number
from torchtd.errors import SettingError

DRAWS = ("uniform", "log_uniform", "choice")
MAX_TRIALS = 1_000_000


@dataclasses.dataclass
class Search:
    trials: int
    seed: int = 0
    used: bool = False

    def __post_init__(self) -> None:
        self.trials = check_count("search.trials", self.trials, MAX_TRIALS)
        self.seed = check_seed("search.seed", self.seed)

    def draw(self, key: str, how: str, among: list[Any], whole: bool) -> list[Any]:
        """A value for each trial. It depends on the seed, the key and the trial alone, so a search can grow."""
        self.used = True
        # Raw bits, because NumPy promises the same stream in every version only for those.
        shares = (np.random.PCG64([self.seed, *key.encode()]).random_raw(self.trials) >> 11) / 2**53
        if how == "choice":
            if not among:
                raise SettingError("choice needs one or more values")
            return [among[int(share * len(among))] for share in shares]
        floor = 0 if how == "log_uniform" else -math.inf
        if len(among) != 2 or not all(map(is_number, among)) or not floor < among[0] < among[1] < math.inf:
            raise SettingError(f"{how} takes [low, high] with {'0 < ' * (floor == 0)}low < high, got {among}")
        if whole and not all(float(end).is_integer() for end in among):
            raise SettingError(f"{how} takes whole numbers here, got {among}")
        low, high = among[0], among[1] + whole
        values = low + (high - low) * shares if how == "uniform" else low * (high / low) ** shares
        # Six digits make a label that can be typed, and hide how `pow` rounds on this machine.
        rounded = [math.floor(value) if whole else float(f"{value:.6g}") for value in values]
        return [min(max(value, among[0]), among[1]) for value in rounded]
