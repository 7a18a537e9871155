"""Checkpoints: one state file each, plus replay segments that successive checkpoints share.

A segment holds the rows added since the previous checkpoint, so no frame is written twice. The latest two
checkpoints are kept, and no file is deleted before its successor is complete.
"""

import dataclasses
import itertools
import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pocketdqn.config.groups import RESUME_MUTABLE_SETTINGS, Config
from pocketdqn.errors import InputError
from pocketdqn.learning.storage import RingStorage
from pocketdqn.runs.directory import parse_stored_config, require_same_run, serialize_config
from pocketdqn.storage.files import CorruptFileError, read_tensors, write_tensors
from pocketdqn.storage.migrations import migrate_checkpoint
from pocketdqn.storage.state import require_keys

log = logging.getLogger(__name__)
MAX_SEGMENT_STEPS = 50_000  # bounds the memory needed to write a segment


class Checkpoint(NamedTuple):
    state: dict[str, Any]
    replay: dict[str, Any] | None  # the replay's state without its tables; None in a final or linear checkpoint
    segments: list[dict[str, Any]]

    def restore_tables(self, storage: RingStorage) -> None:
        tables = storage.get_tables()
        while self.segments:  # oldest first, releasing each segment's memory
            segment = self.segments.pop(0)
            require_keys(type(storage).__name__, segment["tables"], tables)
            for name, rows in segment["tables"].items():
                tables[name][np.arange(*segment["span"]) % storage.capacity_per_env] = rows
        storage.frames.refresh_mirror(min(storage.add_count, storage.capacity_per_env))


class CheckpointStore:
    def __init__(self, run_path: Path, config: Config) -> None:
        self.path = run_path / "checkpoints"
        self.config = config
        self._spans: list[tuple[int, int]] = []  # the step index range of each segment of the latest checkpoint
        self._latest_files: set[Path] = set()

    def save(self, step: int, state: dict[str, Any], replay: Any | None, is_final: bool) -> None:
        """A final checkpoint omits the replay, and is the only one that is kept."""
        self.path.mkdir(exist_ok=True)
        replay = None if is_final else replay
        spans = self._write_new_segments(replay.storage) if replay else []
        path = self.path / f"step-{step:010}.pt"
        self._write_file(path, "checkpoint", {"state": state, "replay": replay and replay.state_dict(), "spans": spans})
        files = {path, *map(self._get_segment_path, spans)}
        for stale_path in {*self.path.glob("step-*"), *self.path.glob("replay-*")} - files:
            if is_final or stale_path not in self._latest_files:
                stale_path.unlink()
        self._spans = spans
        self._latest_files = files

    def load(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, if any, and give `config` the calibration that it was made with."""
        first_error = None
        for path in sorted(self.path.glob("step-*.pt"), reverse=True):
            try:
                stored = self._read_file(path, "checkpoint")
                spans = [(start, end) for start, end in stored["spans"]]
                segments = [self._read_segment(span) for span in spans]
            except CorruptFileError as error:
                first_error = first_error or error
                continue
            if first_error:
                log.warning(f"{first_error.cause}; falling back to the previous checkpoint.")
            self._spans = spans
            self._latest_files = {path, *map(self._get_segment_path, spans)}
            self.config = dataclasses.replace(self.config, calibration=parse_stored_config(path, stored).calibration)
            migrate_checkpoint(stored)
            return Checkpoint(stored["state"], stored["replay"], segments)
        if first_error:
            raise InputError(f"{first_error.cause}; restore it from a copy, or delete {self.path} to restart.")
        return None

    def invalidate_last_segment(self) -> None:
        """Make the next checkpoint write the newest stored rows again, because they were modified."""
        self._spans = self._spans[:-1]

    def _get_segment_path(self, span: tuple[int, int]) -> Path:
        return self.path / f"replay-{span[0]:09d}-{span[1]:09d}.pt"

    def _write_new_segments(self, storage: RingStorage) -> list[tuple[int, int]]:
        """Return the spans that cover `storage`, after writing those that are new."""
        oldest = max(0, storage.add_count - storage.capacity_per_env)
        spans = [span for span in self._spans if span[1] > oldest]
        segment_rows = math.ceil(MAX_SEGMENT_STEPS / storage.num_envs)
        starts = range(spans[-1][1] if spans else oldest, storage.add_count, segment_rows)
        for span in itertools.pairwise([*starts, storage.add_count]):
            rows = np.arange(*span) % storage.capacity_per_env
            tables = {name: table[rows] for name, table in storage.get_tables().items()}
            frames = tables.pop("frames").ravel()
            sizes = np.fromiter(map(len, frames), np.int64)
            segment = {"span": span, "tables": tables, "frames": b"".join(frames), "frame_bytes": sizes}
            self._write_file(self._get_segment_path(span), "replay segment", segment)
            spans.append(span)
        return spans

    def _read_segment(self, span: tuple[int, int]) -> dict[str, Any]:
        segment = self._read_file(self._get_segment_path(span), "replay segment")
        data = segment.pop("frames")
        frames = [data[start:end] for start, end in itertools.pairwise([0, *segment["frame_bytes"].cumsum()])]
        segment["tables"]["frames"] = np.array(frames, object).reshape(span[1] - span[0], -1)
        return segment

    def _write_file(self, path: Path, kind: str, data: dict[str, Any]) -> None:
        write_tensors(path, kind, serialize_config(self.config) | data)

    def _read_file(self, path: Path, kind: str) -> dict[str, Any]:
        stored = read_tensors(path, kind)
        stored_config = parse_stored_config(path, stored)
        require_same_run(path, stored_config, self.config, RESUME_MUTABLE_SETTINGS)
        return stored
