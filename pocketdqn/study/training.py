"""One run of a study as a subprocess, started with an ordinary training or `resume` command line."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from typing import IO, NamedTuple

from pocketdqn.visualization.progress import JSON_PROGRESS_VARIABLE

POLL_SECONDS = 0.5


class Status(NamedTuple):
    progress_fraction: float
    exit_status: int | None  # None until the process exits
    stderr_tail: str


class TrainingProcess:
    def __init__(
        self, module: str, import_paths: list[Path], flags: tuple[str, ...], out: Path, cores: int, gpu: str | None
    ) -> None:
        """Train in `out`, or resume the run there. Unless it is None, `gpu` overrides CUDA_VISIBLE_DEVICES."""
        arguments = ["resume", str(out.absolute())] if (out / "config.json").exists() else [*flags, f"--out={out}"]
        variables = dict.fromkeys(("LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS"), str(cores))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, import_paths), os.environ.get("PYTHONPATH")]))
        if gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpu
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            env=os.environ | variables | {JSON_PROGRESS_VARIABLE: "1", "PYTHONUTF8": "1", "TTY_COMPATIBLE": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C must reach the child only through `poll`, because a second signal would abort its checkpoint.
            start_new_session=True,  # POSIX
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # Windows
        )
        self._progress_fraction = 0.0
        self._stderr_lines = deque[str](maxlen=2)
        self._is_stopping = False
        self._stderr_reader = threading.Thread(target=self._read_stderr, args=[self._process.stderr], daemon=True)
        self._stderr_reader.start()
        threading.Thread(target=self._read_progress, args=[self._process.stdout], daemon=True).start()

    def poll(self, stop: bool = False) -> Status:
        """Wait up to POLL_SECONDS for the exit. The first call with `stop` signals the run to save and exit."""
        if stop and not self._is_stopping:
            self._is_stopping = True
            self._process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))  # on Windows, SIGTERM kills
        self._stderr_reader.join(POLL_SECONDS)
        exit_status = None if self._stderr_reader.is_alive() else self._process.wait()
        return Status(self._progress_fraction, exit_status, " ".join(list(self._stderr_lines)))

    def _read_stderr(self, stream: IO[bytes]) -> None:
        with stream:
            for line in filter(None, map(bytes.strip, stream)):
                self._stderr_lines.append(line.decode(errors="replace"))

    def _read_progress(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                with contextlib.suppress(ValueError, TypeError, KeyError):  # the line is not a progress record
                    self._progress_fraction = json.loads(line)["progress_fraction"]
