"""Console output during a command: INFO records go to stdout and warnings to stderr."""

import contextlib
import errno
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

# The signal that corresponds to each error from a closed stream. Windows reports a closed pipe as EINVAL too.
CLOSED_STREAM_SIGNALS = {
    code: getattr(signal, name, signal.SIGTERM)
    for code, name in {errno.EPIPE: "SIGPIPE", errno.EINVAL: "SIGPIPE", errno.EIO: "SIGHUP"}.items()
}


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr if record.levelno > logging.INFO else sys.stdout, flush=True)


@contextlib.contextmanager
def log_to_console() -> Iterator[None]:
    logger = logging.getLogger("pocketdqn")
    handler = _ConsoleHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def quiet_pygame() -> None:
    """Before pygame is imported: hide its banner, and keep SDL from handling signals or warning about Wayland."""
    os.environ.update(PYGAME_HIDE_SUPPORT_PROMPT="1", SDL_NO_SIGNAL_HANDLERS="1")
    os.environ.setdefault("XDG_RUNTIME_DIR", "/nonexistent")


class _GuardedStream:
    def __init__(self, stream: TextIO, on_close: Callable[[int], None]) -> None:
        self._stream = stream
        self._on_close = on_close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in CLOSED_STREAM_SIGNALS:
                raise
            with open(os.devnull, "wb") as null:  # so that later writes, and the flush at exit, succeed
                os.dup2(null.fileno(), self._stream.fileno())
            self._on_close(CLOSED_STREAM_SIGNALS[error.errno])
        return len(text)


@contextlib.contextmanager
def guard_output(on_close: Callable[[int], None] = lambda _: None) -> Iterator[None]:
    """If stdout or stderr loses its pipe or terminal, discard its output and call `on_close(signal_number)`."""
    streams: list[Any] = [stream and _GuardedStream(stream, on_close) for stream in (sys.stdout, sys.stderr)]
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        yield
