import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

CALLER = """
from tiny_kernels import kernel
from tiny_kernels.inlined import OFFSET

@kernel
def add_offset(value):
    return value + OFFSET
"""
CALL_KERNEL = "from tiny_kernels.caller import add_offset as f; print(f(1), len(f.stats.cache_hits))"


@pytest.fixture
def package_directory():
    directory = Path("tiny_kernels")
    directory.mkdir()
    shutil.copy(ROOT / "pocketdqn/kernels/__init__.py", directory)
    (directory / "caller.py").write_text(CALLER)
    (directory / "inlined.py").write_text("OFFSET = 10\n")
    return directory


def run_python(code):
    """Return the split stdout of `code`, from a process whose user cache directories cannot be created."""
    home = Path("home").absolute()
    home.touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_", "MPL"))}
    environment["HOME"] = str(home)
    return subprocess.check_output([sys.executable, "-B", "-c", code], env=environment, text=True).split()


def test_kernel_cache_is_reused_until_inlined_file_changes(package_directory):
    assert run_python(CALL_KERNEL) == ["11", "0"]
    assert run_python(CALL_KERNEL) == ["11", "1"]
    (package_directory / "inlined.py").write_text("OFFSET = 20\n")
    assert run_python(CALL_KERNEL) == ["21", "0"]


def test_kernel_runs_without_writable_cache_directory(package_directory):
    (package_directory / "__pycache__").touch()
    assert run_python(CALL_KERNEL) == ["11", "0"]
