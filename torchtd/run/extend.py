"""Carrying a finished run on to a larger budget."""

import dataclasses

import numpy as np
import torch

from torchtd.results.result import Result
from torchtd.results.variant import Arrays, under
from torchtd.run.gather import Part
from torchtd.step.curves import MEANS


@dataclasses.dataclass
class Earlier:
    result: Result
    state: Arrays  # as `Gathered.state` gives it

    def rows(self, part: Part) -> Arrays:
        arrays = self.result.variants[part.variant].arrays | under(f"{part.variant}/", self.state)
        return {name: array[part.rows] for name, array in arrays.items()}

    def join(self, later: Arrays, ends: np.ndarray) -> np.ndarray:
        """Merge the earlier bins into the later run's, which start empty, and return where those now end.

        An earlier bin is never split, so a bin that it would straddle ends where the last earlier one in it does.
        """
        before = self.result.bin_ends
        places, first, count = np.unique(np.searchsorted(ends, before), return_index=True, return_counts=True)
        over = ends[places] <= before[-1]
        closed, last = places[over], (first + count - 1)[over]

        def summed(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.add.reduceat(old, first, axis=1) + new[:, places]

        if "counts" in later:
            counts = self.state["counts"].numpy(), later["counts"].numpy()
            episodes = summed(*counts)
        for name, old in self.result.curve_arrays.items():
            new = later[f"curves/{name}"].numpy()
            if name in MEANS:
                totals = (
                    np.where(n > 0, mean.astype(np.float64) * n, 0) for mean, n in zip((old, new), counts, strict=True)
                )
                with np.errstate(invalid="ignore"):
                    new[:, places] = summed(*totals) / episodes
            elif name == "episodes":
                new[:, places] = summed(old, new)
            else:
                new[:, closed] = old[:, last]
        if "counts" in later:
            counts[1][:, places] = episodes
        kept, ends = ends > before[-1], ends.copy()
        kept[closed], ends[closed] = True, before[last]
        for name in [name for name in later if name.startswith(("curves/", "counts")) and not kept.all()]:
            later[name] = later[name][:, torch.from_numpy(kept)]
        return ends[kept]
