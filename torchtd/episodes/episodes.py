"""Recorded episodes."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchtd.episodes.labels import UNKNOWN

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Episodes:
    """Steps as arrays with one row each, in order of dataset, episode and time. See `from_frame` and `td.rollout`.

    States, actions and datasets are numbers, which index the lists of labels.
    """

    state: np.ndarray  # [row], or [row, coordinate] where states are continuous
    action: np.ndarray | None
    reward: np.ndarray
    next_state: np.ndarray  # repeats `state` on termination
    next_action: np.ndarray | None
    terminated: np.ndarray
    prob: np.ndarray | None = None
    lengths: np.ndarray  # of each episode
    dataset: np.ndarray  # of each episode
    states: list[Any] | None  # None where observations are not whole numbers
    actions: list[Any] | None
    datasets: list[Any] | None = None

    @classmethod
    def from_frame(cls, frame: "pandas.DataFrame", *, state: Sequence[str] | None = None) -> "Episodes":
        """One row per step, with columns `episode`, `state` and `reward` (the one that followed).

        Optional: `action`; `dataset`, for independent sets; `t`, for the order within an episode; `prob`; and
        `terminated`, `next_state` and `next_action`, which on an episode's last row can say that it was cut short.

        Args:
            state: The columns of a continuous state, such as ["x", "y"]. The next state is then `next_x` and `next_y`.
        """
        from torchtd.episodes.frames import coordinates_of, read_frame  # pandas is loaded only here

        return cls(**read_frame(frame, coordinates_of(state)))

    @classmethod
    def read_csv(
        cls, path: str | os.PathLike[str], *, state: Sequence[str] | None = None, decimal: str | None = None
    ) -> "Episodes":
        """Read a UTF-8 file with the columns of `from_frame`, separated by commas, semicolons, tabs or bars.

        Args:
            decimal: "." or ",". It is needed only where the numbers leave it in doubt, as 1,000 does.
        """
        from torchtd.episodes.csv_files import read_log
        from torchtd.episodes.frames import coordinates_of

        return cls(**read_log(path, coordinates_of(state), decimal))

    def to_frame(self) -> "pandas.DataFrame":
        """The steps in the columns that `from_frame` reads."""
        import pandas

        def labelled(
            name: str, numbers: np.ndarray | None, labels: list[Any] | None, known: Any = True
        ) -> dict[str, Any]:
            if numbers is None:
                return {}
            if labels is not None:
                categories = pandas.Index(labels, tupleize_cols=False)
                return {name: pandas.Categorical.from_codes(np.where(known, numbers, UNKNOWN), categories)}
            parts = numbers.reshape(len(numbers), -1).T
            return {name if numbers.ndim == 1 else f"{name}_{place}": part for place, part in enumerate(parts)}

        episode = np.repeat(np.arange(len(self)), self.lengths)
        return pandas.DataFrame(
            labelled("dataset", None if self.datasets is None else self.dataset[episode], self.datasets)
            | {"episode": episode, "t": np.arange(len(episode)) - self.starts[episode]}
            | labelled("state", self.state, self.states)
            | labelled("action", self.action, self.actions)
            | {"reward": self.reward}
            | labelled("next_state", self.next_state, self.states, ~self.terminated)
            | labelled("next_action", self.next_action, self.actions, ~self.terminated)
            | {"terminated": self.terminated}
            | ({} if self.prob is None else {"prob": self.prob})
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        sets = f" in {len(self.datasets):,} datasets" if self.datasets else ""
        return f"<{len(self):,} episodes of {len(self.reward):,} steps in all{sets}>"

    @property
    def starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def returns(self) -> np.ndarray:
        """The undiscounted return of each episode."""
        return np.add.reduceat(self.reward, self.starts)

    @property
    def truncated(self) -> np.ndarray:
        """The rows at which an episode was cut short."""
        last = np.zeros_like(self.terminated)
        last[np.cumsum(self.lengths) - 1] = True
        return last & ~self.terminated
