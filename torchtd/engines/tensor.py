"""The tensor engine: the step as it is written, in a loop, on any device."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from torchtd.engines.base import Steppable, now_and_then
from torchtd.engines.graphed import GraphedSteps
from torchtd.ops import devices
from torchtd.ops.state import State


class TensorEngine:
    name = "tensor"

    def __init__(self) -> None:
        self._graphs: WeakKeyDictionary[State, GraphedSteps] = WeakKeyDictionary()  # a run may pause at every bin

    def refresh(self, batch: Steppable) -> None:
        batch.state.refresh()
        if batch.state in self._graphs and self._graphs[batch.state].outdated():
            del self._graphs[batch.state]

    def run(self, batch: Steppable, report: Callable[[], None]) -> None:
        graphed = self._graphs.get(batch.state)
        if devices.is_cuda(batch.state.device) and graphed is None:
            graphed = self._graphs[batch.state] = GraphedSteps(batch)
        report = now_and_then(report)
        while batch.running.any():
            if graphed:
                graphed.advance(batch)
            else:
                batch.step()
            report()
        batch.finish()
