"""Folders that were damaged or edited give an error that names the file."""

import builtins
import io
import json
import os
import shutil
import zlib

import pytest
import safetensors.torch

import torchtd as td
from tests.support.tasks import assert_same
from torchtd.results import files

RULE = td.Sarsa(td.Sweep([0.1, 0.3]), lam=0.9)
RUN = {"env": td.envs.GridWorld(), "rule": RULE, "seeds": 2, "steps": 8, "bins": 2, "engine": "tensor"}
PLAN = "unfinished/plan.safetensors"
PART = "unfinished/part-0-0-4.safetensors"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    td.train(**RUN, out=folder / "finished")
    with pytest.raises(ZeroDivisionError):
        td.train(**RUN, init=td.load(folder / "finished"), out=folder / "unfinished", callback=lambda now: 1 / 0)
    return folder


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "finished")


@pytest.fixture
def unfinished(originals, tmp_path):
    return shutil.copytree(originals / "unfinished", tmp_path / "unfinished")


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit(path, changes, keep_checksums=False):
    """Set the values at these dotted keys, in run.json or in a checkpoint's header."""
    is_json = path.suffix == ".json"
    saved = json.loads(path.read_text() if is_json else files.read_metadata(path)["about"])
    if not keep_checksums:
        del saved["checksums"]
    for key, value in changes.items():
        *outer, last = [int(word) if word.isdigit() else word for word in key.split(".")]
        inner = saved
        for word in outer:
            inner = inner[word]
        inner[last] = value
    if is_json:
        path.write_text(json.dumps(saved))
    else:
        safetensors.torch.save_file(files.read_tensors(path), path, {"about": json.dumps(saved)})


@pytest.mark.parametrize("name", ["weights.safetensors", "curves.nc", "summary.nc", "state.safetensors"])
def test_one_wrong_bit_in_a_result_is_found(name, finished):
    assert json.loads((finished / "run.json").read_text())["checksums"][name] == zlib.crc32(
        (finished / name).read_bytes()
    )
    flip_last_bit(finished / name)
    with pytest.raises(td.SettingError, match=f"{name}' cannot be read: it was damaged"):
        td.resume(finished, steps=16) if name == "state.safetensors" else td.load(finished)


def test_a_damaged_state_can_be_deleted_even_halfway_through_an_extension(finished):
    with pytest.raises(ZeroDivisionError):
        td.resume(finished, steps=16, callback=lambda now: 1 / 0)
    flip_last_bit(finished / "state.safetensors")
    with pytest.raises(td.SettingError, match="delete that file"):
        td.resume(finished)
    (finished / "state.safetensors").unlink()
    with pytest.warns(td.TorchTDWarning, match="starts again"):
        assert_same(td.resume(finished), td.train(**RUN | {"steps": 16}))


@pytest.mark.parametrize("name", [PLAN, PART])
def test_one_wrong_bit_in_a_checkpoint_is_found(name, unfinished):
    flip_last_bit(unfinished / name)
    with pytest.raises(td.SettingError, match=f"{name}' cannot be read: it was damaged"):
        td.resume(unfinished)


def test_a_plausible_edit_is_found(finished, unfinished):
    for folder, name, changes in [
        (finished, "run.json", {"settings.rule.fields.lam": 0.5}),
        (unfinished, PART, {"finished": True}),
        (unfinished, PLAN, {"options.budget": 9}),
    ]:
        edit(folder / name, changes, keep_checksums=True)
        with pytest.raises(td.SettingError, match=f"{name}' cannot be read: it was damaged or edited"):
            td.resume(folder)


def test_a_folder_without_checksums_and_with_another_layout_opens(finished, originals):
    for keep_checksums in True, False:
        edit(finished / "run.json", {}, keep_checksums)
        assert_same(td.load(finished), td.load(originals / "finished"))


HUGE = {"range": [0, 10**11, 1]}
EDITS = {
    "huge sweep": {"settings.init": {"sweep": HUGE, "labels": None, "along": None}},
    "huge field": {"settings.env.fields.wind": HUGE},
    "huge axis": {"axes.0.values": HUGE},
    "countless seeds": {"axes.1.values": HUGE},
    "no seeds": {"axes.1.values": []},
    "no axes": {"axes": []},
    "shorter sweep": {"settings.rule.fields.alpha.sweep": [0.1]},
    "a word among numbers": {"settings.rule.fields.alpha.sweep": [0.1, "x"]},
    "axis without a name": {"axes.0.name": []},
    "another module": {"settings.env": {"class": "antigravity.fly", "fields": {}}},
    "settings as a list": {"settings": []},
    "a number for a rule": {"settings.rule": 3},
    "unknown field": {"settings.rule.fields.speed": 3},
    "unknown unit": {"options.unit": "year"},
    "budget as text": {"options.budget": "many"},
    "start as a number": {"options.start": 3},
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_without_checksums_is_a_clear_error(name, finished, unfinished):
    edit(finished / "run.json", EDITS[name])
    with pytest.raises(td.SettingError, match=r"run\.json' cannot be read"):
        td.load(finished)
    edit(unfinished / PLAN, EDITS[name])
    with pytest.raises(td.SettingError, match=r"plan\.safetensors' cannot be read|of memory"):
        td.resume(unfinished)


def test_deep_nesting_and_a_pipe_are_clear_errors(finished):
    (finished / "curves.nc").unlink()
    os.mkfifo(finished / "curves.nc")
    with pytest.raises(td.SettingError, match="not a regular file"):
        td.load(finished)
    (finished / "run.json").write_text("[" * 100_000)
    with pytest.raises(td.SettingError, match=r"run\.json' cannot be read"):
        td.load(finished)


@pytest.mark.parametrize("part", [[0, 0, 10**11], [0, 0, 3], [1, 0, 4], ["../..", 0, 4]])
def test_a_checkpoint_must_be_of_the_part_that_it_is_named_for(part, unfinished):
    edit(unfinished / PART, {"part": part})
    with pytest.raises(td.SettingError, match=f"{PART}' cannot be read"):
        td.resume(unfinished)


def test_a_map_that_format_1_saved_as_its_path_is_passed_again(tmp_path):
    (tmp_path / "map").write_text("S.G\n")
    arguments = RUN | {"env": td.envs.GridWorld(tmp_path / "map", moves=td.Sweep([8])), "rule": td.QLearning()}
    with pytest.raises(ZeroDivisionError):
        td.train(**arguments, out=tmp_path / "run", callback=lambda now: 1 / 0)
    edit(tmp_path / "run" / PLAN, {"format": 1, "settings.env.fields.map": str(tmp_path / "map")})
    with pytest.warns(td.TorchTDWarning, match="map names a file"):
        result = td.resume(tmp_path / "run", env=arguments["env"])
    assert_same(result, td.train(**arguments))


@pytest.mark.parametrize(("kind", "field"), [("Racetrack", "track"), ("GridWorld", "map")])
def test_no_other_path_is_read(kind, field, finished, unfinished, tmp_path, monkeypatch):
    (tmp_path / "other").write_text("S.F\n" if kind == "Racetrack" else "S.G\n")
    other, opened, real_open = str(tmp_path / "other"), [], io.open
    for module in io, builtins:
        monkeypatch.setattr(module, "open", lambda path, *a, **k: opened.append(str(path)) or real_open(path, *a, **k))
    for path in finished / "run.json", unfinished / PLAN:
        edit(path, {"settings.env": {"class": kind, "fields": {field: other}}})
    for folder in finished, unfinished:
        with pytest.raises(td.SettingError, match=f"{field} names a file"):
            td.resume(folder)
    assert str(finished / "run.json") in opened
    assert other not in opened
