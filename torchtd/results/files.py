"""The kinds of file in a run's folder, with checksums that show damage and edits."""

import contextlib
import io
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from torchtd.errors import SettingError
from torchtd.results.variant import Arrays

Json = dict[str, Any]
CHUNK_BYTES = 2**20
DAMAGED = "it was damaged or edited after it was saved, for it does not match its checksum"


class Unreadable(SettingError):
    """A saved file is missing, damaged or edited."""


@contextlib.contextmanager
def reading(path: Path, advice: str = "") -> Iterator[None]:
    """Name the folder, or the innermost file, in an error. A file may hold anything, so any error is its fault."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe would never answer
            raise SettingError("it is not a regular file")
        yield
    except Unreadable:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, SettingError) else f"{type(error).__name__}: {error}"
        raise Unreadable(f"'{path}' cannot be read: {cause:.500}{advice}") from error


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def arrays_checksum(arrays: Arrays) -> int:
    """For a file that must hold its own checksum. The arrays are contiguous and on the CPU."""
    checksum = 0
    for name, array in arrays.items():
        checksum = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), checksum)
        raw = array.as_strided([array.numel()], [1]).view(torch.uint8)
        checksum = zlib.crc32(raw.numpy().data, checksum)
    return checksum


def with_checksums(description: Json, checksums: Mapping[str, int]) -> Json:
    """`description` with these checksums, and one of its own."""
    return description | {"checksums": {**checksums, "description": _description_checksum(description)}}


def check_description(description: Json) -> None:
    if "checksums" in description and description["checksums"]["description"] != _description_checksum(description):
        raise SettingError(DAMAGED)


def check_file(path: Path, description: Json) -> None:
    if "checksums" in description and description["checksums"].get(path.name) != file_checksum(path):
        raise SettingError(DAMAGED)


def _description_checksum(description: Json) -> int:
    """It covers what loading depends on, whatever the layout of the text."""
    covered = {key: value for key, value in description.items() if key not in ("checksums", "versions")}
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())


def on_cpu(arrays: Arrays) -> Arrays:
    return {name: array.detach().contiguous().cpu() for name, array in arrays.items()}


def write_tensors(arrays: Arrays, path: Path, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes a file that only its owner can read
    save_file(on_cpu(arrays), path, metadata)
    path.chmod(mode)


def read_tensors(path: Path, prefix: str = "") -> Arrays:
    """Those whose names start with `prefix`. They are copies, which do not depend on the file."""
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names if name.startswith(prefix)}


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata()


def write_netcdf(data: Any, path: Path) -> None:
    """By way of memory, since HDF5 crashes the process after a failed write. xarray's own lock would ask dask."""
    from xarray.backends import H5NetCDFStore

    buffer = io.BytesIO()
    with H5NetCDFStore.open(buffer, mode="w", lock=False) as store:
        data.dump_to_store(store)
    path.write_bytes(buffer.getbuffer())


def read_netcdf(path: Path) -> Any:
    import xarray

    return xarray.load_dataset(path, engine="h5netcdf")
