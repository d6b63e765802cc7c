"""A result as a folder of JSON, netCDF and safetensors files."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchtd.describing import describe, is_built_in, rebuild
from torchtd.errors import NotSaved, SettingError
from torchtd.folders import claimed
from torchtd.result import Result
from torchtd.sweep import Axis, Grid

FORMAT = 1
RUN, CURVES, SUMMARY, TENSORS = "run.json", "curves.nc", "summary.nc", "weights.safetensors"
PLAIN = ("unit", "envs", "update", "engine", "n_actions")
GREEDY = ("greedy_return", "finished")


def save(result: Result, out: str | os.PathLike[str]) -> None:
    """Write a result into a new or empty folder."""
    with saving(out) as write:
        write(result)


@contextlib.contextmanager
def saving(out: str | os.PathLike[str] | None) -> Iterator[Callable[[Result], None]]:
    """Claim a folder before a run, and yield the function that writes the run's result into it."""
    if out is None:
        yield lambda result: None
        return
    from safetensors import SafetensorError

    with claimed(out) as folder:

        def write(result: Result) -> None:
            try:
                _write(result, folder)
            except (OSError, SafetensorError) as error:
                raise NotSaved(f"the result could not be written to '{folder}': {error}", result) from error

        yield write


def _write(result: Result, folder: Path) -> None:
    from importlib.metadata import version

    from safetensors.torch import save_file

    tensors = {"weights": result.stored_weights, "visits": result.visits}
    tensors |= {f"extra/{name}": array for name, array in result.extra.items()}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    run = {
        "format": FORMAT,
        "versions": {name: version(name) for name in ("torchtd", "torch")},
        **{name: getattr(result, name) for name in PLAIN},
        "settings": describe(result.settings, kept),
        "axes": describe([(name, list(values), path) for name, values, path in result.grid.axes], kept),
        "states": describe(result.states, kept),
        "actions": describe(result.actions, kept),
    }
    summary = result.summary
    rebuildable = is_built_in(result.settings.env) and is_built_in(result.settings.features)
    if result.greedy_arrays is not None or (not rebuildable and result.has_greedy_return()):
        greedy = result.greedy_return()
        summary = summary.merge(greedy.reset_coords())
    save_file({name: tensor.contiguous().cpu() for name, tensor in kept.items()}, folder / TENSORS)
    result.curves.to_netcdf(folder / CURVES, engine="h5netcdf")
    summary.to_netcdf(folder / SUMMARY, engine="h5netcdf")
    (folder / RUN).write_text(json.dumps(run, indent=1), encoding="utf-8")  # last: it marks the folder as whole


def load(folder: str | os.PathLike[str]) -> Result:
    """Read a saved result. A user's own classes come back as descriptions, because loading runs no code."""
    from safetensors import SafetensorError

    folder = Path(folder).expanduser()
    if not (folder / RUN).is_file():
        raise SettingError(f"'{folder}' is not a finished torchtd run: it has no {RUN}")
    try:
        run = json.loads((folder / RUN).read_text(encoding="utf-8"))
        if run["format"] != FORMAT:
            raise ValueError(f"it has format {run['format']!r}, and this torchtd reads format {FORMAT}")
        return _read(run, folder)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise SettingError(f"the run in '{folder}' cannot be read: {type(error).__name__}: {error}") from error


def _read(run: dict[str, Any], folder: Path) -> Result:
    import xarray
    from safetensors.torch import load_file

    tensors = {name: mapped.clone() for name, mapped in load_file(folder / TENSORS).items()}
    grid = Grid([Axis(*axis) for axis in rebuild(run["axes"], tensors)])
    curves, summary = (xarray.load_dataset(folder / name, engine="h5netcdf") for name in (CURVES, SUMMARY))

    def by_learner(data: xarray.Dataset) -> dict[str, np.ndarray]:
        return {str(name): part.values.reshape(grid.size, *part.shape[len(grid.dims) :]) for name, part in data.items()}

    columns = by_learner(summary)
    greedy = np.stack([columns.pop(name) for name in GREEDY]) if GREEDY[0] in columns else None
    return Result(
        **{name: run[name] for name in PLAIN},
        states=run["states"] and list(rebuild(run["states"], tensors)),
        actions=run["actions"] and list(rebuild(run["actions"], tensors)),
        settings=rebuild(run["settings"], tensors),
        grid=grid,
        bin_ends=curves[run["unit"]].values,
        curve_arrays=by_learner(curves),
        summary_arrays=columns,
        greedy_arrays=greedy,
        stored_weights=tensors.get("weights"),
        visits=tensors.get("visits"),
        extra={name.removeprefix("extra/"): array for name, array in tensors.items() if name.startswith("extra/")},
    )
