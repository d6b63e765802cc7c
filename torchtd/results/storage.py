"""A result as a folder of JSON, netCDF and safetensors files."""

import contextlib
import io
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from torchtd.config.axes import Axis
from torchtd.config.grid import Grid
from torchtd.errors import NotSaved, SettingError
from torchtd.results.folders import PLAN, UNFINISHED, claimed, flush, folder_path
from torchtd.results.options import Options
from torchtd.results.result import Result, check_result
from torchtd.results.serialize import Describer, Rebuilder, is_built_in, labels_json
from torchtd.results.variant import Arrays, Variant, under
from torchtd.step.job import Components

FORMAT = 1
RUN, CURVES, SUMMARY, TENSORS, STATE = "run.json", "curves.nc", "summary.nc", "weights.safetensors", "state.safetensors"
STAGED, WHOLE = "staged", "whole"  # the result's files, while they are written and until they are moved into place
PLAIN = ("unit", "envs", "update", "engine")
GREEDY = ("greedy_return", "finished")
LIBRARIES = ("torchtd", "torch", "numpy", "llvmlite", "scipy", "xarray")


def save(result: Result, out: str | os.PathLike[str]) -> None:
    """Write a result into a new or empty folder."""
    check_result(result)
    with claimed(out) as folder:
        write(result, folder, {})


@contextlib.contextmanager
def saving(out: str | os.PathLike[str] | None) -> Iterator[Callable[[Result], None]]:
    """Claim a folder before a run, and yield the function that writes the run's result into it."""
    if out is None:
        yield lambda result: None
        return
    with claimed(out) as folder:
        yield lambda result: write(result, folder, {})


def write(result: Result, folder: Path, state: Arrays) -> None:
    """Put the result in place of the folder's checkpoints or earlier result, which stay until it is whole."""
    staged = folder / UNFINISHED / STAGED
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        _write(result, staged, state)
        if (folder / RUN).exists() or any(staged.parent.glob("part-*")):
            for path in staged.iterdir():
                flush(path)
        staged.rename(staged.with_name(WHOLE))
        publish(folder)
    except Exception as error:  # whatever the cause, the result must reach the user
        shutil.rmtree(staged, ignore_errors=True)
        with contextlib.suppress(OSError):
            staged.parent.rmdir()
        raise NotSaved(f"the result could not be written to '{folder}': {error}", result) from error


def publish(folder: Path) -> None:
    """Move a whole result's files into place, if there are any. It can be killed and called again."""
    whole = folder / UNFINISHED / WHOLE
    if not whole.exists():
        return
    if (whole / RUN).exists():
        (folder / RUN).unlink(
            missing_ok=True
        )  # it says that the files belong together, so it goes first and comes last
        for path in sorted(whole.iterdir(), key=lambda path: path.name == RUN):
            path.replace(folder / path.name)
    (whole.parent / PLAN).unlink(missing_ok=True)
    shutil.rmtree(whole.parent)


def write_tensors(arrays: Arrays, path: Path, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes a file that only its owner can read
    save_file({name: array.contiguous().cpu() for name, array in arrays.items()}, path, metadata)
    path.chmod(mode)


def about(describe: Describer, settings: Components, grid: Grid, options: Options | None) -> dict[str, Any]:
    """All that says which run this is."""
    from importlib.metadata import version

    def axis_json(axis: Axis) -> dict[str, Any]:
        return axis._asdict() | {"values": labels_json(axis.values), "members": list(map(axis_json, axis.members))}

    return {
        "format": FORMAT,
        "versions": {name: version(name) for name in LIBRARIES} | {"python": platform.python_version()},
        "settings": describe.each(vars(settings)),
        "options": options and describe.each(vars(options)),
        "axes": list(map(axis_json, grid.axes)),
    }


def rebuild_about(run: dict[str, Any], rebuild: Rebuilder) -> tuple[Components, Grid, Options | None]:
    def axis(fields: dict[str, Any]) -> Axis:
        return Axis(**rebuild.each(fields | {"members": []}))._replace(members=tuple(map(axis, fields["members"])))

    _check_format(run)
    options = run["options"] and Options(**rebuild.each(run["options"]))
    return Components(**rebuild.each(run["settings"])), Grid(list(map(axis, run["axes"]))), options


def _write(result: Result, folder: Path, state: Arrays) -> None:
    describe, variants = Describer(), []
    tensors = {} if result.visits is None else {"visits": result.visits}
    for number, variant in enumerate(result.variants):
        prefix = f"{number}/" if len(result.variants) > 1 else ""
        tensors |= {prefix + name: array for name, array in variant.arrays.items()}
        tensors |= {f"{prefix}learners": torch.from_numpy(variant.grid.numbers)} if prefix else {}
        own = None if variant.settings is result.settings else describe.each(vars(variant.settings))
        variants.append({"n_actions": variant.n_actions, "arrays": list(variant.arrays), "settings": own})
    run = about(describe, result.settings, result.grid, result.options) | {
        **{name: getattr(result, name) for name in PLAIN},
        "variants": variants,
        "states": labels_json(result.states),
        "actions": labels_json(result.actions),
    }
    summary = result.summary
    rebuildable = is_built_in((result.settings.env, result.settings.features))
    if result.greedy_arrays is not None or (not rebuildable and result.has_greedy_return()):
        summary = summary.merge(result.greedy_return().reset_coords("finished"), compat="override")
    write_tensors(tensors | describe.tensors, folder / TENSORS)
    if state:
        write_tensors(state, folder / STATE)
    _write_netcdf(result.curves, folder / CURVES)
    _write_netcdf(summary, folder / SUMMARY)
    (folder / RUN).write_text(json.dumps(run, indent=1), encoding="utf-8")


def _write_netcdf(data: Any, path: Path) -> None:
    """By way of memory, since HDF5 crashes the process after a failed write. xarray's own lock would ask dask."""
    from xarray.backends import H5NetCDFStore

    with H5NetCDFStore.open(buffer := io.BytesIO(), mode="w", lock=False) as store:
        data.dump_to_store(store)
    path.write_bytes(buffer.getbuffer())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the folder, or the innermost file, in an error."""
    try:
        yield
    except SettingError:
        raise
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise SettingError(f"the run in '{path}' cannot be read: {type(error).__name__}: {error}") from error


def load(folder: str | os.PathLike[str]) -> Result:
    """Read a saved result. A user's own classes come back as descriptions, because loading runs no code."""
    folder = folder_path("folder", folder)
    if not (folder / RUN).is_file():
        why = "resume it first" if (folder / UNFINISHED / PLAN).exists() else f"it has no {RUN}"
        raise SettingError(f"'{folder}' is not a finished torchtd run: {why}")
    with reading(folder):
        return _read(folder)


def read_about(folder: Path) -> tuple[dict[str, Any], Rebuilder]:
    with reading(folder / RUN):
        run = json.loads((folder / RUN).read_text(encoding="utf-8"))
        _check_format(run)
    return run, Rebuilder(_read_tensors(folder / TENSORS, settings=True))


def read_state(folder: Path) -> Arrays:
    return _read_tensors(folder / STATE)


def _check_format(run: dict[str, Any]) -> None:
    if run["format"] != FORMAT:
        raise ValueError(f"it has format {run['format']!r}, and this torchtd reads format {FORMAT}")


def _read_tensors(path: Path, settings: bool = False) -> Arrays:
    """Those of the settings, or all the others. They are copies, which do not depend on the file."""
    with reading(path), safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith("settings/") == settings]  # noqa: SIM118
        return {name: file.get_tensor(name).clone() for name in names}


def _read_netcdf(path: Path) -> Any:
    import xarray

    with reading(path):
        return xarray.load_dataset(path, engine="h5netcdf")


def _read(folder: Path) -> Result:
    run, rebuild = read_about(folder)
    settings, grid, options = rebuild_about(run, rebuild)
    tensors = _read_tensors(folder / TENSORS)
    curves, summary = _read_netcdf(folder / CURVES), _read_netcdf(folder / SUMMARY)

    def by_learner(data: Any) -> dict[str, np.ndarray]:
        return {str(name): part.values.reshape(grid.size, *part.shape[len(grid.dims) :]) for name, part in data.items()}

    def variant(number: int, saved: dict[str, Any]) -> Variant:
        own = under(f"{number}/", tensors) or tensors
        return Variant(
            Components(**rebuild.each(saved["settings"])) if saved["settings"] else settings,
            grid.part(own["learners"].numpy()) if "learners" in own else grid,
            saved["n_actions"],
            {name: own[name] for name in saved["arrays"]},
        )

    columns = by_learner(summary)
    greedy = np.stack([columns.pop(name) for name in GREEDY]) if GREEDY[0] in columns else None
    return Result(
        **{name: run[name] for name in PLAIN},
        states=run["states"] and list(rebuild(run["states"])),
        actions=run["actions"] and list(rebuild(run["actions"])),
        settings=settings,
        grid=grid,
        options=options,
        variants=[variant(*numbered) for numbered in enumerate(run["variants"])],
        bin_ends=curves[run["unit"]].values,
        curve_arrays=by_learner(curves),
        summary_arrays=columns,
        greedy_arrays=greedy,
        visits=tensors.get("visits"),
    )
