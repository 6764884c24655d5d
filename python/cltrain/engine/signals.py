"""Putting off SIGINT and SIGTERM until a checkpoint is written."""

import signal
import threading
from types import TracebackType
from typing import Any


class Deferred:
    """When the block ends, the signal takes its usual course. A second Ctrl-C does not wait."""

    def __init__(self, *, enabled: bool) -> None:
        self.received: int | None = None
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "Deferred":
        for number in (signal.SIGINT, signal.SIGTERM) if self._enabled else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        if self.received is not None and kind in (None, KeyboardInterrupt):
            signal.raise_signal(self.received)

    def _note(self, number: int, _frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
