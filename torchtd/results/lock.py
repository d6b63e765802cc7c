"""Lets one process at a time write in a folder, on any file system and from any node.

The lock is a file that names its owner, who touches it every second. Where `flock` works, it also tells at once whether
an owner on this node is alive. Lustre and NFS may lack it, or may keep it within one node, so any other owner counts as
dead once the file has been still for a while. Should that owner wake up, it finds the file replaced and writes no more.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from torchtd.errors import SettingError

LOCK = ".lock"
TOUCH_EVERY = 1.0  # seconds
DEAD_AFTER = 10.0  # seconds without a touch
LOST = f"its {LOCK} was deleted, or another process took it over while this one was paused"

_held: dict[Path, int] = {}  # the descriptor of each lock file that this process has made, by its folder


@contextlib.contextmanager
def held(folder: Path) -> Iterator[Path]:
    """Lock a folder."""
    if not folder.is_dir():
        raise SettingError(f"there is no folder '{folder}'")
    try:
        descriptor = _acquire(folder / LOCK)
    except (BlockingIOError, FileExistsError):
        raise SettingError(f"'{folder}' is in use by a run that is still going") from None
    except OSError as error:
        raise SettingError(f"cannot write to '{folder}': {error.strerror}") from None
    _held[folder] = descriptor
    released = threading.Event()
    toucher = threading.Thread(target=_keep_touching, args=(folder, released), daemon=True)
    try:
        toucher.start()
        yield folder
    finally:
        released.set()
        if not is_lost(folder):
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink()
        os.close(_held.pop(folder))


def is_lost(folder: Path) -> bool:
    """Whether this process locked the folder, and another has taken it over."""
    descriptor = _held.get(folder)
    try:
        return descriptor is not None and not os.path.samestat(os.fstat(descriptor), os.stat(folder / LOCK))
    except OSError:
        return True


def _acquire(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        if _owner_is_alive(path):
            raise FileExistsError
        path.unlink()
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        _flock(descriptor)
        with contextlib.suppress(OSError):  # a full disk is reported when the run writes
            os.write(descriptor, f"{os.getpid()} {socket.gethostname()}".encode())
    except BlockingIOError:
        os.close(descriptor)
        raise
    return descriptor


def _flock(descriptor: int) -> bool:
    """Whether the file system has such locks. It raises BlockingIOError if another process holds this one."""
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except (ImportError, OSError):
        return False
    return True


def _owner_is_alive(path: Path) -> bool:
    with path.open("r+", errors="replace") as file:
        has_flock = _flock(file.fileno())
        process, _, node = file.read(1000).partition(" ")
    is_here = node == socket.gethostname()
    if has_flock and (is_here or not node):
        return False
    if is_here and process.isdecimal():
        import psutil

        if not psutil.pid_exists(int(process)):
            return False
    return _is_touched(path)


def _is_touched(path: Path) -> bool:
    """It watches for a change, since the clocks of two nodes may differ."""
    first = _last_touch(path)
    for _ in range(round(2 * DEAD_AFTER / TOUCH_EVERY)):
        time.sleep(TOUCH_EVERY / 2)
        if _last_touch(path) != first:
            return True
    return False


def _last_touch(path: Path) -> int:
    with path.open("rb") as file:  # opening makes NFS ask its server, and not its cache
        return os.fstat(file.fileno()).st_mtime_ns


def _keep_touching(folder: Path, released: threading.Event) -> None:
    while not released.wait(TOUCH_EVERY):
        with contextlib.suppress(OSError):
            if not is_lost(folder):
                os.utime(folder / LOCK)
