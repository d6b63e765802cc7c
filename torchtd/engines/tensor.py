"""The tensor engine: the step as it is written, in a loop, on any device."""

import time
from collections.abc import Callable

from torchtd.engines.base import REPORT_EVERY, Steppable


class TensorEngine:
    name = "tensor"

    def run(self, batch: Steppable, report: Callable[[], None]) -> None:
        reported = time.monotonic()
        while batch.running.any():
            batch.step()
            if time.monotonic() - reported > REPORT_EVERY:
                report()
                reported = time.monotonic()
        batch.finish()
