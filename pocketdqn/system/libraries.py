"""Tell installed libraries from the user's own code."""

import site
import sys
import sysconfig
from pathlib import Path

SITE_DIRECTORIES = tuple(map(Path, [*site.getsitepackages(), site.getusersitepackages()]))


def is_library_path(path: Path) -> bool:
    """Besides the interpreter's own directories, PYTHONPATH or a .pth file can add one with installed distributions."""
    parents = [directory for entry in sys.path if path.is_relative_to(directory := Path(entry).absolute())]
    is_default = any(map(path.is_relative_to, [Path(sysconfig.get_path("stdlib")), *SITE_DIRECTORIES]))
    return is_default or any(next(directory.glob("*.dist-info"), None) for directory in parents)
