"""Method calls on an object in another process. Emulators hold the GIL, so threads cannot run them in parallel."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import sys
import traceback
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from pocketdqn.errors import Failure
from pocketdqn.system.signals import STOP_SIGNALS, shield_spawn

SPAWN = multiprocessing.get_context("spawn")  # the only start method available on every platform


def set_batch_scheduling() -> None:
    """On Linux, make the calling thread wake on an idle core instead of preempting the learner."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Worker:
    """Runs `build(*shared)` in a new process, which ignores stop signals and exits when closed or orphaned."""

    def __init__(self, build: Callable[..., Any], *shared: Any) -> None:
        self.connection, child_connection = SPAWN.Pipe()
        arguments = (child_connection, cloudpickle.dumps(build), shared)
        self.process = SPAWN.Process(target=_serve_calls, args=arguments, daemon=True)
        # Hide __main__, or spawn would import main.py and torch in the worker: seconds and 200 MB.
        with shield_spawn():
            main = sys.modules["__main__"]
            sys.modules["__main__"] = types.ModuleType("__main__")
            try:
                self.process.start()
            finally:
                sys.modules["__main__"] = main
            atexit.register(self.close)
            child_connection.close()

    def call_async(self, method: str, *arguments: Any) -> None:
        try:
            self.connection.send((method, arguments))
        except OSError:
            self.call_wait()  # raises, with the worker's error if it sent one

    def call_wait(self) -> Any:
        try:
            succeeded, result = self.connection.recv()
        except EOFError, OSError:
            self.process.join(timeout=5)
            code = self.process.exitcode
            cause = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
            raise Failure(f"An environment worker died ({cause}); the machine may have run out of memory.") from None
        if not succeeded:
            raise Failure(f"An environment worker failed:\n{result}")
        return result

    def close(self) -> None:
        atexit.unregister(self.close)
        self.process.kill()
        self.process.join()
        self.connection.close()


def _serve_calls(connection: Connection, build: bytes, shared: tuple) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    set_batch_scheduling()
    try:
        try:
            target = cloudpickle.loads(build)(*shared)
            while True:
                method, arguments = connection.recv()
                connection.send((True, getattr(target, method)(*arguments)))
        except Failure as error:
            connection.send((False, str(error)))
        except Exception:
            connection.send((False, traceback.format_exc().rstrip()))
    except OSError:
        pass  # the parent has exited
