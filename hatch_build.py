"""Put the five top-level files inside the package, so that installing adds no `main` or `agent` module."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULES = ("main", "agent", "networks", "replay_buffer", "preprocessing")
IMPORT = re.compile(rf"^(\s*)(from|import) ({'|'.join(MODULES)})\b(?!\.)", re.MULTILINE)


def prefix_import(match: re.Match[str]) -> str:
    indent, keyword, module = match.groups()
    return indent + (f"from pocketdqn.{module}" if keyword == "from" else f"from pocketdqn import {module}")


class TopLevelModulesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # the checkout's own files would be copied, and edits to them silently ignored
            raise RuntimeError("In a checkout, run `pip install -r requirements.txt` and `python main.py` instead.")
        self.temporary_directory = tempfile.TemporaryDirectory()
        for module in MODULES:
            source = Path(self.root, f"{module}.py")
            copy = Path(self.temporary_directory.name, f"{module}.py")
            copy.write_text(IMPORT.sub(prefix_import, source.read_text("utf-8")), "utf-8")
            build_data["force_include"][str(copy)] = f"pocketdqn/{module}.py"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.temporary_directory.cleanup()
