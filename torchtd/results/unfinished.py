"""The files of an unfinished run: its plan, and a checkpoint for each part that it has begun.

Each file is replaced whole, and holds all that its part needs. A part without a file starts again.
"""

import contextlib
import dataclasses
import json
import os
import shutil
from pathlib import Path

from safetensors import SafetensorError

from torchtd.errors import NoCheckpoint, SettingError
from torchtd.results import files, lock
from torchtd.results.description import Description, check_format
from torchtd.results.files import Json, reading
from torchtd.results.folders import PLAN, UNFINISHED, WHOLE, sync
from torchtd.results.serialize import Describer, Rebuilder
from torchtd.results.variant import Arrays

Span = tuple[int, int, int]  # a part: its variant, its first learner, and the one after its last
RUN_AGAIN = "; delete that file to run its learners again"


class Unfinished:
    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder, folder / UNFINISHED

    def exists(self) -> bool:
        return (self._own / PLAN).exists()

    def has_progress(self) -> bool:
        return bool(self._part_files()) or (self._own / WHOLE).exists()

    def begin(self, description: Description) -> None:
        """Drop any checkpoints, and write the plan. An earlier plan stays until this one is whole."""
        for path in self._part_files():
            path.unlink()
        describer = Describer()
        plan = description.to_json(describer) | {"extends": description.extends}
        self._write(self._own / PLAN, describer.tensors, plan, durable=True)

    def begin_again(self, description: Description) -> None:
        """Start from the first step, and not from the checkpoints or from the result in the folder."""
        self.begin(dataclasses.replace(description, extends=False))

    def discard(self) -> None:
        if not lock.is_lost(self._folder):
            shutil.rmtree(self._own, ignore_errors=True)

    def description(self) -> Description:
        path = self._own / PLAN
        with reading(path):
            plan = _read_header(path)
            return Description.from_json(plan, Rebuilder(_read_arrays(path, plan)))

    def parts(self, sizes: list[int]) -> dict[Span, bool]:
        """Those that have a file, and whether each is finished. `sizes` counts the learners of each variant."""
        found: dict[Span, bool] = {}
        for path in self._part_files():
            with reading(path, RUN_AGAIN):
                header = _read_header(path)
                variant, start, stop = span = tuple(header["part"])
                inside = 0 <= variant < len(sizes) and 0 <= start < stop <= sizes[variant]
                if not inside or path != self._path(span):
                    raise SettingError("it is not a part of this run")
                found[span] = header["finished"]
        return found

    def read(self, part: Span) -> Arrays:
        path = self._path(part)
        with reading(path, RUN_AGAIN):
            return _read_arrays(path, _read_header(path))

    def write(self, part: Span, arrays: Arrays, finished: bool, durable: bool = True) -> None:
        """Unless it is `durable`, the file may not be on the disk yet when this returns."""
        self._write(self._path(part), arrays, {"part": list(part), "finished": finished}, durable)

    def _path(self, part: Span) -> Path:
        return self._own / "part-{:d}-{:d}-{:d}.safetensors".format(*part)

    def _part_files(self) -> list[Path]:
        return sorted(self._own.glob("part-*"))

    def _write(self, path: Path, arrays: Arrays, header: Json, durable: bool) -> None:
        arrays, partial = files.on_cpu(arrays), self._own / "partial"
        header = files.with_checksums(header | {"order": list(arrays)}, {"arrays": files.arrays_checksum(arrays)})
        if lock.is_lost(self._folder):
            raise NoCheckpoint(f"a checkpoint could not be written to '{self._folder}': {lock.LOST}")
        try:
            if not self._own.exists():
                self._own.mkdir()
                sync(self._folder)
            files.write_tensors(arrays, partial, {"about": json.dumps(header)})
            if durable:
                sync(partial)
            os.replace(partial, path)
            if durable:
                sync(self._own)
        except (OSError, SafetensorError) as error:
            with contextlib.suppress(OSError):
                partial.unlink(missing_ok=True)
                self._own.rmdir()
            raise NoCheckpoint(
                f"a checkpoint could not be written to '{self._folder}', where any earlier one is unharmed: {error}"
            ) from error


def _read_header(path: Path) -> Json:
    header = json.loads(files.read_metadata(path)["about"])
    if path.name == PLAN:
        check_format(header)  # first, since a later format may have other checksums
    files.check_description(header)
    return header


def _read_arrays(path: Path, header: Json) -> Arrays:
    found = files.read_tensors(path)
    arrays = {name: found[name] for name in header["order"]}
    if "checksums" in header and header["checksums"]["arrays"] != files.arrays_checksum(arrays):
        raise SettingError(files.DAMAGED)
    return arrays
