"""The directory beside the page: naming and writing its figures and tables, and deleting stale ones."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import joblib

from pocketdqn.config.games import GAMES
from pocketdqn.errors import InputError
from pocketdqn.report.figures import Chart, render_chart
from pocketdqn.storage.files import write_bytes
from pocketdqn.system.compute import get_cpu_count

MANIFEST_FILE = ".figures"  # the file names of the last report's figures and tables, one per line
# The figures that a report may have written to a directory without a manifest.
UNLISTED_FIGURES = {f"{game}-{name}.png" for game in GAMES for name in ("steps", "minutes", "loss")}
MAX_STEM_LENGTH = 120
MIN_CHARTS_PER_PROCESS = 15  # with fewer, starting a process costs more than it saves


def make_unique_slugs(texts: Iterable[str]) -> list[str]:
    """Return a file stem or HTML id for each text. They are distinct on a case-insensitive file system too."""
    slugs: dict[str, str] = {}
    for text in texts:
        slug = re.sub(r"[^A-Za-z0-9]+", "-", text)[:MAX_STEM_LENGTH].strip("-")
        candidates = itertools.chain([slug], (f"{slug}-{number}" for number in itertools.count(2)))
        unique_slug = next(candidate for candidate in candidates if candidate.lower() not in slugs)
        slugs[unique_slug.lower()] = unique_slug
    return list(slugs.values())


def write_files(directory: Path, charts: dict[str, Chart], table_files: dict[str, bytes]) -> dict[str, bytes]:
    """Write `charts`, keyed by file stem, and `table_files`, keyed by name. Return all contents by file name."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}; choose another --out.") from None
    parallel = joblib.Parallel(max(1, min(get_cpu_count(), len(charts) // MIN_CHARTS_PER_PROCESS)))
    renderings = parallel(map(joblib.delayed(render_chart), charts.values()))
    contents = dict(table_files)
    for stem, rendering in zip(charts, renderings, strict=True):
        contents |= {f"{stem}.{extension}": data for extension, data in rendering.items()}
    _delete_stale_files(directory, set(contents))
    write_bytes(directory / MANIFEST_FILE, "".join(f"{name}\n" for name in contents).encode())
    for name, data in contents.items():
        write_bytes(directory / name, data)
    return contents


def _delete_stale_files(directory: Path, current_names: set[str]) -> None:
    manifest_path = directory / MANIFEST_FILE
    previous_names = UNLISTED_FIGURES
    if manifest_path.is_file():
        previous_names = set(manifest_path.read_text("utf-8", errors="replace").splitlines())
    stale_names = previous_names - current_names
    for path in list(directory.iterdir()):
        if path.name in stale_names and path.is_file():
            path.unlink()
