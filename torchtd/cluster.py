"""Runs a plan's parts on the workers of a dask.distributed cluster."""

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import distributed
import torch
from distributed.protocol import pickle  # it can send classes that exist in a script or a notebook only

from torchtd.devices import check_device, plain_tensors
from torchtd.engines.base import REPORT_EVERY
from torchtd.errors import TorchTDWarning, warn
from torchtd.gathering import CPU, Arrays, Part
from torchtd.planning import SLICE_BYTES, USABLE, Plan, busy_size
from torchtd.state import free_bytes
from torchtd.trainer import Trainer

SHARDS_A_WORKER = 8  # so that the workers end together, and little is lost with one of them
AT_ONCE = 3  # shards handed out for each worker's thread
ASK_EVERY = 1.0  # seconds, whether the run has been given up

_one_shard = threading.Lock()  # a shard uses all its worker's threads


class Cluster:
    def __init__(self, client: Any, plan: Plan, tick: Callable[[], None]) -> None:
        """Wait for a first worker, and size the plan's parts for those that are there."""
        self._client, self._plan, self._tick = client, plan, tick
        while not (workers := client.nthreads()):
            tick()
            time.sleep(REPORT_EVERY)
        devices = client.run(_measure, plan.options.device).values()
        on_cpu, room = all(is_cpu for is_cpu, _ in devices), USABLE * min(free for _, free in devices)
        even = math.ceil(plan.grid.size / len(workers))
        for number, trainer in enumerate(plan.trainers):
            busy, fitting = busy_size(trainer, max(workers.values())), min(room, SLICE_BYTES) if on_cpu else room
            size = (
                max(min(even // SHARDS_A_WORKER, fitting // trainer.batch_bytes) // busy, 1) * busy if on_cpu else even
            )
            plan.sizes[number] = int(max(min(size, even, room // trainer.batch_bytes), 1))

    def run(self, parts: Iterable[Part], origin: Callable[[Part], Arrays], add: Callable[[Part, Arrays], None]) -> None:
        """The scheduler runs a lost worker's shards again elsewhere."""
        client, name = self._client, f"torchtd-{uuid.uuid4().hex}"
        given_up, waiting = distributed.Event(name, client), iter(parts)
        running: dict[Any, Part] = {}

        @functools.cache
        def recipe(variant: int) -> Any:  # a task rather than scattered data, which would be lost with its worker
            return client.submit(bytes, pickle.dumps(self._plan.trainers[variant]), key=f"{name}-{variant}")

        try:
            while True:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sending large graph")
                    for part in itertools.islice(
                        waiting, max(AT_ONCE * sum(client.nthreads().values()) - len(running), 0) or not running
                    ):
                        shard = _Shard(name, part, self._plan.options.device, origin(part))
                        running[client.submit(_run_shard, recipe(part.variant), shard, pure=False)] = part
                if not running:
                    return
                with contextlib.suppress(TimeoutError):
                    distributed.wait(list(running), REPORT_EVERY, "FIRST_COMPLETED")
                for future in [future for future in running if future.done()]:
                    outcome, notes = future.result()
                    add(running.pop(future), {key: torch.from_numpy(array.copy()) for key, array in outcome.items()})
                    for note in notes:
                        warn(note)
                self._tick()
        finally:
            if running:
                client.cancel(list(running))
                given_up.set()


@dataclasses.dataclass
class _Shard:
    run: str
    part: Part
    device: str
    origin: Arrays


def _device(name: str) -> torch.device:
    """Workers that share a host and see several GPUs take one each, in the order of their addresses."""
    device = check_device(name)
    if device == CPU or device.index is not None:
        return device
    own = distributed.get_worker().address
    neighbours = sorted(
        other for other in distributed.get_client().nthreads() if other.rsplit(":", 1)[0] == own.rsplit(":", 1)[0]
    )
    return torch.device(device.type, neighbours.index(own) % torch.accelerator.device_count())


def _measure(name: str) -> tuple[bool, int]:
    device = check_device(name)
    return device == CPU, free_bytes(device)


@functools.lru_cache(maxsize=2)
def _trainer(recipe: bytes, device: torch.device) -> Trainer:
    """It keeps its compiled engine from one shard to the next. The recipe is the client's own, like the task's code."""
    trainer = pickle.loads(recipe)
    trainer.job = dataclasses.replace(trainer.job, device=device)
    return trainer


@plain_tensors
def _run_shard(recipe: bytes, shard: _Shard) -> tuple[dict[str, Any], list[str]]:
    given_up, asked = distributed.Event(shard.run), time.monotonic()

    def report() -> None:
        nonlocal asked
        if time.monotonic() > asked + ASK_EVERY:
            asked = time.monotonic()
            if given_up.is_set():
                raise RuntimeError("the run was given up")

    with _one_shard, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TorchTDWarning)
        threads = torch.get_num_threads()
        torch.set_num_threads(distributed.get_worker().state.nthreads)
        try:
            trainer = _trainer(recipe, _device(shard.device))
            batch = trainer.batch(shard.part.learners, shard.origin)
            batch.advance(trainer.job.bins, report)
            outcome = trainer.finish(batch, trainer.job.bins)
        finally:
            torch.set_num_threads(threads)
    notes = [str(note.message) for note in caught if note.category is TorchTDWarning]
    return {name: array.cpu().numpy() for name, array in outcome.items()}, notes
