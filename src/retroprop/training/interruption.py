"""Ctrl-C: it lets the present chunk end, so that the work so far is whole, and then stops the program."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended the training. `result` is what the call would have returned, as far as it got."""

    def __init__(self, result: Any) -> None:
        super().__init__(repr(result))
        self.result = result

    @property
    def run(self) -> Any:
        """The `result` of `train`."""
        return self.result


@contextmanager
def ctrl_c_sets(halt: threading.Event) -> Iterator[None]:
    """Turns the first Ctrl-C into a flag. A second one, or any other KeyboardInterrupt, also ends the block."""

    def on_signal(*_: object) -> None:
        if halt.is_set():
            raise KeyboardInterrupt
        halt.set()

    in_charge = threading.current_thread() is threading.main_thread()
    in_charge = in_charge and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if in_charge:
        signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    except KeyboardInterrupt:
        halt.set()
    finally:
        if in_charge:
            signal.signal(signal.SIGINT, signal.default_int_handler)
