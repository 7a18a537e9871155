"""Runs before the slow imports: answers `--help` and `games`, and makes Ctrl-C exit 130 outside `StopSignals`.

`main.py` imports this first. It has no effect when `main.py` is itself imported by another program.
"""

import importlib
import os
import signal
import sys
from pathlib import Path
from types import FrameType


def _count_source_frames(frame: FrameType | None) -> int:
    """Return the depth of the call stack at `frame`, excluding importlib and runpy."""
    count = 0
    while frame:
        if not frame.f_code.co_filename.startswith("<frozen "):
            count += 1
        frame = frame.f_back
    return count


def main() -> int:
    """Run the installed `pocketdqn` command."""
    _try_shortcut(Path(__file__).parent.parent / "main.py")
    return importlib.import_module("pocketdqn.main").main()


def _try_shortcut(main_file: Path) -> None:
    if sys.argv[1:] and sys.argv[-1] in ("-h", "--help", "--version", "games"):
        importlib.import_module("pocketdqn.shortcuts").run_shortcut(main_file, sys.argv[1:])


if _count_source_frames(sys._getframe()) == 2:  # this module and the script that Python was started with
    # No exception is raised, because an extension module that is being imported may discard it or abort.
    signal.signal(signal.SIGINT, lambda number, _frame: os._exit(128 + number))
    if (script := Path(sys.argv[0])).suffix == ".py":  # not the installed command's launcher
        _try_shortcut(script)
