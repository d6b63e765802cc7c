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
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import distributed
import torch
from distributed.protocol import pickle  # it can send classes that exist in a script or a notebook only

from torchtd.engines.base import REPORT_EVERY
from torchtd.errors import forwarded, warn
from torchtd.ops.devices import check_device, free_bytes, plain_tensors
from torchtd.results.variant import Arrays
from torchtd.run.gather import CPU, Part
from torchtd.run.plan import SLICE_BYTES, USABLE, Plan, busy_size
from torchtd.run.trainer import Trainer

SHARDS_A_WORKER = 8  # so that the workers end together, and little is lost with one of them
AT_ONCE = 3  # shards handed out for each worker's thread
ASK_EVERY = 1.0  # seconds, whether the run has been given up

_one_shard = threading.Lock()  # a shard uses all its worker's threads


class Shard(NamedTuple):
    run: str
    part: Part
    device: str
    origin: Arrays


def size_shards(client: Any, plan: Plan, tick: Callable[[], None]) -> None:
    """Wait for a first worker, and size the plan's parts for those that are there."""
    while not (workers := client.nthreads()):
        tick()
        time.sleep(REPORT_EVERY)
    on_cpu, free = zip(*client.run(_measure, plan.options.device).values(), strict=True)
    room, share = USABLE * min(free), math.ceil(plan.grid.size / len(workers))
    for number, trainer in enumerate(plan.trainers):
        size = min(share, room // trainer.batch_bytes)  # a GPU is fastest with all that it can hold
        if all(on_cpu):
            busy = busy_size(trainer, max(workers.values()))
            size = min(size, max(min(share // SHARDS_A_WORKER, SLICE_BYTES // trainer.batch_bytes) // busy, 1) * busy)
        plan.sizes[number] = max(int(size), 1)


def run_shards(
    client: Any, plan: Plan, parts: Iterable[Part], origin: Callable[[Part], Arrays], tick: Callable[[], None]
) -> Generator[tuple[Part, Arrays], None, None]:
    """Each part with its outcome, as it arrives. The scheduler runs a lost worker's shards again elsewhere."""
    name, waiting = f"torchtd-{uuid.uuid4().hex}", iter(parts)
    running: dict[Any, Part] = {}

    @functools.lru_cache(maxsize=1)
    def recipe(variant: int) -> Any:  # a task, since scattered data would be lost with its worker
        return client.submit(bytes, pickle.dumps(plan.trainers[variant]), key=f"{name}-{variant}")

    def hand_out() -> bool:
        places = max(AT_ONCE * sum(client.nthreads().values()), 1) - len(running)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            for part in itertools.islice(waiting, max(places, 0)):
                rows = {key: array.to(CPU, copy=True) for key, array in origin(part).items()}  # a view sends its base
                shard = functools.partial(_run_shard, Shard(name, part, plan.options.device, rows))
                running[client.submit(shard, recipe(part.variant), key=f"{name}-{'-'.join(map(str, part))}")] = part
        return bool(running)

    try:
        while hand_out():
            with contextlib.suppress(TimeoutError), client.as_current():
                distributed.wait(list(running), REPORT_EVERY, "FIRST_COMPLETED")
            for future in [future for future in running if future.done()]:
                outcome, notes = future.result()
                yield running.pop(future), {key: torch.tensor(array) for key, array in outcome.items()}
                for note in notes:
                    warn(note)
            tick()
    finally:
        if running and client.status == "running":
            client.cancel(list(running))
            distributed.Event(name, client).set()  # for those that have begun


def _device(name: str) -> torch.device:
    """Workers that share a host and see several GPUs take one each, in the order of their addresses."""
    device = check_device(name)
    if device == CPU or device.index is not None:
        return device
    own = distributed.get_worker().address
    host = own.rpartition(":")[0]
    neighbours = sorted(other for other in distributed.get_client().nthreads() if other.startswith(f"{host}:"))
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
def _run_shard(shard: Shard, recipe: bytes) -> tuple[dict[str, Any], list[str]]:
    given_up, asked = distributed.Event(shard.run), time.monotonic()

    def report() -> None:
        nonlocal asked
        if time.monotonic() > asked + ASK_EVERY:
            asked = time.monotonic()
            if given_up.is_set():
                raise RuntimeError("the run was given up")

    notes: list[str] = []
    with _one_shard:
        threads, collecting = torch.get_num_threads(), forwarded.set(notes)
        torch.set_num_threads(distributed.get_worker().state.nthreads)
        try:
            trainer = _trainer(recipe, _device(shard.device))
            batch = trainer.batch(shard.part.learners, shard.origin)
            batch.advance(trainer.job.bins, report)
            outcome = trainer.finish(batch, trainer.job.bins, report)
        finally:
            torch.set_num_threads(threads)
            forwarded.reset(collecting)
    return {name: array.cpu().numpy() for name, array in outcome.items()}, notes
