"""The memory that this process may use, and what it does use."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller name, which is empty in cgroup v2: the limit's file, and memory.stat's keys for unreclaimable memory.
CGROUP_FILES = {"": ("memory.max", "anon|shmem"), "memory": ("memory.limit_in_bytes", "total_rss|total_shmem")}


class Memory(NamedTuple):
    total: int
    available: int


def get_memory() -> Memory:
    """Return the host's memory in bytes, capped by the limits of this process's cgroup and its ancestors."""
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for controller, group in re.findall(r"^\d+:(|memory):/(.*)", _read_if_present(CGROUP_MEMBERSHIP), re.M):
        limit_file, usage_keys = CGROUP_FILES[controller]
        for ancestor in (Path(group), *Path(group).parents):
            directory = CGROUP_ROOT / controller / ancestor
            if (limit := _read_if_present(directory / limit_file).strip()).isdigit():
                usage = re.findall(rf"^(?:{usage_keys}) (\d+)", _read_if_present(directory / "memory.stat"), re.M)
                total = min(total, int(limit))
                available = min(available, int(limit) - sum(map(int, usage)))
    return Memory(total, available)


def _read_if_present(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def measure_resident_bytes() -> int:
    """Return the resident memory of this process and its descendants. Shared pages count once per process."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # the process has just exited
            total += process.memory_info().rss
    return total
