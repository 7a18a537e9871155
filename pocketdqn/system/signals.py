"""Stop signals and closed output. They stop a command at once, except during training, which first saves its state."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pocketdqn.errors import Stopped
from pocketdqn.system.console import guard_output, log_to_console

RETRY_SECONDS = 0.05
SIGHUP = getattr(signal, "SIGHUP", None)
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@contextlib.contextmanager
def install_handlers(handlers: Mapping[int, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def shield_spawn() -> Iterator[None]:
    """Keep stop signals from a process that multiprocessing starts in this block, and delay ours until its end."""
    pending: list[int] = []
    handlers = dict.fromkeys(STOP_SIGNALS, lambda number, _frame: pending.append(number))
    try:
        with install_handlers(handlers), isolate_children():
            yield
    finally:
        for number in pending:
            signal.raise_signal(number)


@contextlib.contextmanager
def isolate_children() -> Iterator[None]:
    if sys.platform == "win32":
        import _winapi

        # A new process group ignores Ctrl-C. multiprocessing has no parameter for CreateProcess's flags, args[5].
        create_process: Any = _winapi.CreateProcess
        flag = _winapi.CREATE_NEW_PROCESS_GROUP
        _winapi.CreateProcess = lambda *args: create_process(*args[:5], args[5] | flag, *args[6:])
        try:
            yield
        finally:
            _winapi.CreateProcess = create_process
    else:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # children inherit it
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class StopSignals:
    def __init__(self) -> None:
        self.received: int | None = None
        self.deferred = False  # if set, a signal is only recorded, and the owner calls raise_if_stopped
        self.continue_count = 0  # SIGCONTs received: it changes when the process resumes after a suspension
        self._interrupt_count = 0  # stop signals other than SIGHUP

    @contextlib.contextmanager
    def install(self) -> Iterator[Self]:
        """Handle stop signals, and log to the console, for the duration of a command."""
        handlers: dict[int, Any] = dict.fromkeys(STOP_SIGNALS, self._receive)
        if SIGHUP and signal.getsignal(SIGHUP) == signal.SIG_IGN:  # as under nohup
            del handlers[SIGHUP]
        if hasattr(signal, "SIGCONT"):
            handlers[signal.SIGCONT] = self._count_continue
        with install_handlers(handlers), self._retry_discarded_stops(), guard_output(self._request_stop):
            try:
                with log_to_console():
                    yield self
            except Exception:
                self.raise_if_stopped()  # the signal may have caused this error, as in an interrupted import
                raise
            self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self.received is not None:
            raise Stopped(self.received)

    def _request_stop(self, number: int) -> None:
        """Only the first request counts: a closed terminal sends SIGHUP twice, and also makes writes fail."""
        if self.received is None:
            self.received = number
            if not self.deferred:
                self.raise_if_stopped()

    def _receive(self, number: int, _frame: object) -> None:
        if number != SIGHUP:
            self._interrupt_count += 1
            if self._interrupt_count > 1:  # a second signal is never deferred; the previous checkpoint remains
                self.raise_if_stopped()
        self._request_stop(number)

    def _count_continue(self, _number: int, _frame: object) -> None:
        self.continue_count += 1

    @contextlib.contextmanager
    def _retry_discarded_stops(self) -> Iterator[None]:
        """Python discards an exception raised in a finalizer or a ctypes callback, so raise `Stopped` again."""
        previous_hook = sys.unraisablehook
        timers = []

        def resend_signal() -> None:
            if not self.deferred:
                self._interrupt_count += 1
                signal.raise_signal(signal.SIGINT)

        def handle_unraisable(unraisable: Any) -> None:
            if isinstance(unraisable.exc_value, Stopped):
                timers.append(threading.Timer(RETRY_SECONDS, resend_signal))
                timers[-1].start()
            else:
                previous_hook(unraisable)

        sys.unraisablehook = handle_unraisable
        try:
            yield
        finally:
            sys.unraisablehook = previous_hook
            for timer in timers:
                timer.cancel()
                timer.join()
