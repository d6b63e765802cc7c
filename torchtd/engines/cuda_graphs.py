"""The two things that the engines need from torch's CUDA graphs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch

from torchtd.engines.purity import without_collection


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record the kernels that `work` launches, and run none. The result queues them all on the current stream."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    # Collecting an older graph would spoil the capture, and `torch.cuda.graph` restores no stream after a failure.
    with (
        without_collection(),
        torch.cuda.stream(stream),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        work()
    return graph.replay


@contextlib.contextmanager
def noting_waits() -> Iterator[list[object]]:
    """The list is not empty if the host waited for the device, as it cannot in a graph."""
    before, waits = torch.cuda.get_sync_debug_mode(), list[object]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits += [warning for warning in caught if "called a synchronizing CUDA operation" in str(warning.message)]
