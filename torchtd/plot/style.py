"""What the pictures have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

NAMES = {"alpha": "α", "lam": "λ", "gamma": "γ", "epsilon": "ε", "rms": "RMS error", "length": "episode length"}
LEGEND_LIMIT = 12


def new_figure(size: tuple[float, float]) -> Figure:
    from matplotlib import pyplot  # so that a notebook shows it, and pyplot.show() does

    return pyplot.figure(figsize=size, layout="constrained")


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (7, 4.5)) -> Axes:
    return new_figure(size).add_subplot() if ax is None else ax


def name_of(name: Any) -> str:
    return NAMES.get(name, str(name))


def label_of(coordinates: Mapping[Any, Any]) -> str:
    return ", ".join(
        f"{name_of(name)} = {value:.4g}" if isinstance(value, float) else f"{name_of(name)} = {value}"
        for name, value in coordinates.items()
    )


def colours(count: int) -> Sequence[Any]:
    """None leaves the choice to the axes, so that several results can share them."""
    return [None] * count if count <= 10 else [colormaps["viridis"](0.9 * place / count) for place in range(count)]


def legend(ax: Axes, handles: Sequence[Artist], **where: Any) -> None:
    """Labels are shown as they are written, never as mathematics."""
    for text in ax.legend(handles, [str(handle.get_label()) for handle in handles], frameon=False, **where).get_texts():
        text.set_parse_math(False)


def finish(ax: Axes, x: Any, y: Any, note: str = "") -> None:
    ax.set_xlabel(name_of(x), parse_math=False)
    ax.set_ylabel(name_of(y), parse_math=False)
    if note:
        ax.set_title(note, loc="right", fontsize="small", color="dimgray")
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    named = [line for line in ax.lines if line.get_gid() == "named"]
    if named:
        count = min(len(named), LEGEND_LIMIT)
        legend(
            ax, [named[round(place * (len(named) - 1) / max(count - 1, 1))] for place in range(count)], fontsize="small"
        )
