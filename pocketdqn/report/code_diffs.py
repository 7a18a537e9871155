"""Unified diffs between the agents' code, from the copies in each run's source/. The code is never executed."""

import difflib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pocketdqn.report.groups import Group
from pocketdqn.report.iterables import group_by
from pocketdqn.report.records import find_differing_sources
from pocketdqn.runs.code_identity import PACKAGE_KEY

MAX_DIFFS = 10  # per page
MAX_DIFF_LINES = 400
MAX_LINE_LENGTH = 240
MAX_SOURCE_BYTES = 200_000  # difflib's worst case is quadratic in a file's length


class CodeDiff(NamedTuple):
    title: str
    lines: list[str]
    notes: list[str]


class SourceUnavailableError(Exception):
    """A source file cannot be diffed. The message is a sentence for the page."""


def list_code_pairs(groups: list[Group]) -> list[tuple[Group, Group]]:
    """Pair each task's first agent, preferably an unnamed one, with each other code version, once per report."""
    pairs: dict[frozenset[str], tuple[Group, Group]] = {}
    for members in group_by(groups, lambda group: group.task).values():
        base, *others = sorted(members, key=lambda group: group.runs[0].config.name is not None)
        for other in others:
            code_keys = frozenset(group.runs[0].get_code_key() for group in (base, other))
            if len(code_keys) > 1:
                pairs.setdefault(code_keys, (base, other))
    return list(pairs.values())


def make_code_diff(base: Group, other: Group) -> CodeDiff:
    notes = [
        f"{group.label} was resumed with edited code; only its last version is compared."
        for group in (base, other)
        if group.runs[0].metadata.get("earlier_sources")
    ]
    lines: list[str] = []
    for file_name in find_differing_sources([base.runs[0], other.runs[0]]):
        try:
            lines += _diff_file(base, other, file_name)
        except SourceUnavailableError as error:
            notes.append(str(error))
    if len(lines) > MAX_DIFF_LINES:
        notes.append(f"Only the first {MAX_DIFF_LINES} of {len(lines):,} lines are shown.")
    shown_lines = [_truncate_line(line) for line in itertools.islice(lines, MAX_DIFF_LINES)]
    return CodeDiff(f"From {base.label} to {other.label}", shown_lines, notes)


def _truncate_line(line: str) -> str:
    return line if len(line) <= MAX_LINE_LENGTH else f"{line[:MAX_LINE_LENGTH]}…"


def _diff_file(base: Group, other: Group, file_name: str) -> Iterator[str]:
    if file_name == PACKAGE_KEY:
        raise SourceUnavailableError("The pocketdqn package differs; runs hold no copy of it.")
    base_lines = _read_source_lines(base, file_name)
    other_lines = _read_source_lines(other, file_name)
    return difflib.unified_diff(base_lines, other_lines, f"a/{file_name}", f"b/{file_name}", lineterm="")


def _read_source_lines(group: Group, file_name: str) -> list[str]:
    """Return the file from the first seed that has a copy, or no lines if the agent's code has no such file."""
    digests = group.runs[0].get_source_digests()
    if digests and file_name not in digests:
        return []
    for run in group.runs:
        source_directory = run.directory.resolve() / "source"
        path = (source_directory / file_name).resolve()
        if path.is_relative_to(source_directory) and path.is_file():  # config.json or a link could point elsewhere
            if path.stat().st_size > MAX_SOURCE_BYTES:
                raise SourceUnavailableError(f"{file_name} differs, but exceeds {MAX_SOURCE_BYTES:,} bytes.")
            return path.read_text("utf-8", errors="replace").splitlines()
    raise SourceUnavailableError(f"{file_name} differs, but {group.label} has no copy of it in source/.")
