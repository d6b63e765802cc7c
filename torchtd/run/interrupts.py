"""Holds back Ctrl-C and SIGTERM until the run has saved itself."""

import signal
import threading
from typing import Any


class Interrupts:
    """While it is entered, a signal waits in `pending` for `deliver`. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None:
            self.deliver()

    def deliver(self) -> None:
        """Do what the signal would have done, but end the process by an exception, so that it cleans up."""
        number, self.pending = self.pending, None
        if number is None:
            return
        if not callable(self._previous[number]):
            raise SystemExit(128 + number)
        self._previous[number](number, None)

    def _hold(self, number: int, frame: object) -> None:
        again, self.pending = self.pending == number == signal.SIGINT, number
        if again:
            self.deliver()
