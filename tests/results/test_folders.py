"""Locks, read-only folders and syncing. A file system's limits are mocked, since the tests may run as root."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
from pathlib import Path

import pytest
import torch

import torchtd as td
from tests.support.tasks import assert_same
from torchtd.errors import NoCheckpoint, NotSaved
from torchtd.results import lock

RUN = {
    "env": td.envs.RandomWalk(),
    "rule": td.TD(lam=0.5),
    "steps": 8,
    "bins": 2,
    "record": "return",
    "engine": "tensor",
}


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(params=["no flock", "no lock daemon", "flock within each node"])
def shared_disk(request, monkeypatch):
    flock = {"no flock": failing(errno.ENOSYS), "no lock daemon": failing(errno.ENOLCK)}
    monkeypatch.setattr(fcntl, "flock", flock.get(request.param, lambda *_: None))
    monkeypatch.setattr(lock, "TOUCH_EVERY", 0.01)


def move_to_another_node(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")


def killed_run(folder):
    def doomed():
        torch.set_num_threads(1)  # a forked process has no thread pool
        kill = lambda now: now.bin_ends[0] == 8 and os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        td.train(**RUN, out=folder, checkpoint_every=0, callback=kill)

    process = multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert (folder / ".lock").exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("node", ["same", "another"])
def test_a_killed_run_resumes_on_any_node(node, shared_disk, tmp_path, monkeypatch):
    whole = td.train(**RUN)
    killed_run(tmp_path)
    if node == "another":
        move_to_another_node(monkeypatch)
    monkeypatch.setattr(lock, "DEAD_AFTER", 0.05 if node == "another" else 1e6)  # its own node need not wait
    assert_same(td.resume(tmp_path), whole)
    assert not (tmp_path / ".lock").exists()


def test_a_live_run_keeps_another_node_out(shared_disk, tmp_path, monkeypatch):
    def intrude(now):
        move_to_another_node(monkeypatch)
        with pytest.raises(td.SettingError, match="still going"):
            td.resume(tmp_path)

    assert_same(td.train(**RUN, out=tmp_path, callback=intrude), td.train(**RUN))


@pytest.mark.parametrize(("every", "error"), [(0, NoCheckpoint), (None, NotSaved)])
def test_a_run_whose_folder_was_taken_over_writes_no_more(every, error, tmp_path):
    left = {}

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def take_over(now):
        (tmp_path / ".lock").unlink()
        (tmp_path / ".lock").write_text("1 another-node")
        left.update(contents())

    with pytest.raises(error, match="took it over"):
        td.train(**RUN, out=tmp_path, checkpoint_every=every, callback=take_over)
    assert contents() == left


def test_a_finished_run_opens_in_a_read_only_folder(tmp_path, monkeypatch):
    result = td.train(**RUN, out=tmp_path)
    for name in "open", "mkdir", "unlink":
        monkeypatch.setattr(os, name, failing(errno.EROFS))
    for again in td.load(tmp_path), td.resume(tmp_path), td.resume(tmp_path, steps=8, rule=RUN["rule"]):
        assert_same(again, result)
    with pytest.raises(td.SettingError, match=r"cannot write to .*: Read-only file system"):
        td.resume(tmp_path, steps=9)


def test_a_folder_is_synced_after_a_rename_and_before_anything_is_deleted(tmp_path, monkeypatch):
    unsynced, renames = set(), []
    real = {name: getattr(os, name) for name in ("replace", "rename", "fsync", "unlink")}

    def rename(source, target):
        real["replace"](source, target)
        renames.append(Path(target).name)
        unsynced.add(Path(target).parent.stat().st_ino)

    def fsync(descriptor):
        unsynced.discard(os.fstat(descriptor).st_ino)

    def unlink(*arguments, **options):
        assert not unsynced
        real["unlink"](*arguments, **options)

    for name, mock in {"replace": rename, "rename": rename, "fsync": fsync, "unlink": unlink}.items():
        monkeypatch.setattr(os, name, mock)
    td.train(**RUN, out=tmp_path, checkpoint_every=0)
    assert {"plan.safetensors", "part-0-0-1.safetensors", "whole", "run.json"} <= set(renames)
    assert not unsynced


def test_odd_paths_are_clear_errors():
    with pytest.raises(td.SettingError, match="not a finished torchtd run"):
        td.load("~no-such-user")
    with pytest.raises(td.SettingError, match="must be the path of a folder"):
        td.train(**RUN, out="a\0b")
