"""Carrying a finished run on to a larger budget."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from torchtd.results.result import Result
from torchtd.results.variant import Arrays, under
from torchtd.run.gather import Gathered
from torchtd.run.outcome import Part, Snapshot
from torchtd.step.curves import MEANS
from torchtd.step.job import Job


@dataclasses.dataclass
class Earlier:
    result: Result
    state: Arrays  # as `Gathered.state` gives it

    def has_dtypes_of(self, jobs: Sequence[Job]) -> bool:
        """A longer budget may call for another dtype, where the user named none."""
        before = [(variant.weights.dtype, variant.grid.numbers.tobytes()) for variant in self.result.variants]
        return before == [(job.dtype, job.grid.numbers.tobytes()) for job in jobs]

    def snapshot(self, part: Part) -> Snapshot:
        arrays = self.result.variants[part.variant].arrays | under(f"{part.variant}/", self.state)
        return Snapshot.from_arrays({name: array[part.rows] for name, array in arrays.items()})

    def join(self, later: Gathered, ends: np.ndarray) -> np.ndarray:
        """Merge the earlier bins into the later run's, which start empty, and return where those now end.

        An earlier bin is never split, so a bin that it would straddle ends where the last earlier one in it does.
        """
        before = self.result.bin_ends
        places, first, count = np.unique(np.searchsorted(ends, before), return_index=True, return_counts=True)
        over = ends[places] <= before[-1]
        closed, last = places[over], (first + count - 1)[over]

        def summed(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.add.reduceat(old, first, axis=1) + new[:, places]

        has_counts = "counts" in later.optional
        if has_counts:
            counts = self.state["counts"].numpy(), later.optional["counts"].numpy()
            episodes = summed(*counts)
        for name, old in self.result.curve_arrays.items():
            new = later.curves[name].numpy()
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
        if has_counts:
            counts[1][:, places] = episodes
        kept, ends = ends > before[-1], ends.copy()
        kept[closed], ends[closed] = True, before[last]
        if not kept.all():
            later.curves = {name: curve[:, torch.from_numpy(kept)] for name, curve in later.curves.items()}
            if has_counts:
                later.optional["counts"] = later.optional["counts"][:, torch.from_numpy(kept)]
        return ends[kept]
