"""The commands' signal handlers.

Only a command handles signals, since an embedded app's process is not ours.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from .._base import at_fork, signal, system

INTERRUPTED_STATUS = 130  # the exit status after a Ctrl-C, as shells have it

_SignalHandler = Callable[[int, FrameType | None], object] | int  # the number is SIG_DFL or SIG_IGN


class _Signals:
    """The commands' signal handlers, which a forked child must drop, or its parent could not end the child."""

    def __init__(self) -> None:
        self._ours: dict[int, _SignalHandler] = {}
        self._forking = threading.local()

    def handle(self, handler: _SignalHandler, *numbers: int) -> None:
        if not self._ours:
            at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._drop)
        for number in numbers:
            self._ours[number] = handler
            signal.signal(number, handler)

    @contextlib.contextmanager
    def noting_interrupt(self) -> Iterator[list[int]]:
        """Notes the first Ctrl-C, so that the block can end in good order. A second one is raised."""
        noted: list[int] = []

        def note(number: int, frame: object) -> None:
            noted.append(number)
            self.handle(signal.default_int_handler, signal.SIGINT)

        self.handle(note, signal.SIGINT)
        try:
            yield noted
        finally:
            self.handle(signal.default_int_handler, signal.SIGINT)

    def _block(self) -> None:
        """A signal that reached the child before its handlers were dropped would be lost."""
        self._forking.unblock = system.block_signals(self._ours)

    def _unblock(self) -> None:
        self._forking.unblock()

    def _drop(self) -> None:
        for number, handler in self._ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        self._unblock()


signal_handlers = _Signals()
