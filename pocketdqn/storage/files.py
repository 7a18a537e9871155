"""Atomic writes, and versioned JSON and tensor files that hold only data."""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from pocketdqn.errors import Failure, InputError
from pocketdqn.storage.migrations import FORMAT

PARTIAL_SUFFIX = ".partial"


class CorruptFileError(InputError):
    def __init__(self, path: Path, problem: str) -> None:
        self.cause = f"{path}: {problem}"
        super().__init__(f"{self.cause}; restore it from a copy, or train again.")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` once it is complete and synced to disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        hint = "; close any program that has it open" if isinstance(error, PermissionError) else ""
        raise Failure(f"Cannot write {path}: {error.strerror or error}{hint}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with atomic_write(path) as file:
        file.write(data)


def write_json(path: Path, data: dict[str, Any], indent: int | None = 2) -> None:
    write_bytes(path, json.dumps({"format": FORMAT} | data, indent=indent).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    return _read_versioned(path, lambda: json.loads(path.read_bytes()))


def write_tensors(path: Path, kind: str, data: dict[str, Any]) -> None:
    """Store nested plain data, tensors and arrays so that `torch.load(weights_only=True)` opens it."""
    buffer = io.BytesIO()  # torch.save hides ENOSPC behind a RuntimeError
    torch.save({"format": FORMAT, "kind": kind} | _encode(data), buffer)
    write_bytes(path, buffer.getbuffer())


def read_tensors(path: Path, kind: str) -> dict[str, Any]:
    def load_archive() -> Any:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify the CRCs
                raise zipfile.BadZipFile
        return _decode(torch.load(path, map_location="cpu", weights_only=True))

    data = _read_versioned(path, load_archive)
    if data.get("kind") != kind:
        raise CorruptFileError(path, f"not a pocketdqn {kind}")
    return data


def _read_versioned(path: Path, load: Callable[[], Any]) -> dict[str, Any]:
    try:
        data = load()
    except FileNotFoundError:
        raise CorruptFileError(path, "file not found") from None
    except PermissionError:
        raise InputError(f"{path} cannot be read; check its permissions.") from None
    except json.JSONDecodeError as error:
        raise CorruptFileError(path, f"invalid JSON at line {error.lineno} ({error.msg})") from None
    except Exception:  # a parser can raise anything on a corrupt file
        raise CorruptFileError(path, "truncated, corrupt or not a pocketdqn file") from None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise CorruptFileError(path, "not a pocketdqn file (no `format` key)")
    if data["format"] > FORMAT:
        raise InputError(f"{path} has format {data['format']}, newer than this release's {FORMAT}; upgrade pocketdqn.")
    return data


def _encode(data: Any) -> Any:
    if isinstance(data, torch.Tensor):
        return data.detach().cpu()
    if isinstance(data, np.ndarray):
        return {"<array>": torch.from_numpy(data.copy())}
    if isinstance(data, bytes):
        return {"<bytes>": torch.from_numpy(np.frombuffer(data, np.uint8).copy())}
    if isinstance(data, dict):
        return {key: _encode(value) for key, value in data.items()}
    return [_encode(item) for item in data] if isinstance(data, list | tuple) else data


def _decode(data: Any) -> Any:
    if isinstance(data, dict):
        if "<array>" in data:
            return data["<array>"].numpy()
        if "<bytes>" in data:
            return data["<bytes>"].numpy().tobytes()
        return {key: _decode(value) for key, value in data.items()}
    return [_decode(item) for item in data] if isinstance(data, list) else data
