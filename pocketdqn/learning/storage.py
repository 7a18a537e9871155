"""Storage for the replay: a ring of steps per environment, with compressed frames."""

import contextlib
import math
from collections.abc import Collection
from typing import Any, ClassVar

import lz4.frame
import numpy as np
import torch
from numpy.typing import DTypeLike

from pocketdqn.storage.state import Stateful
from pocketdqn.system.compute import upload

# An LZ4 stream is a header, independent blocks and an end mark. Only the blocks are stored.
HEADER_BYTES = 7
END_MARK = bytes(4)
MIN_FREE_FRACTION = 0.25  # of a GPU's memory, which remains for learning and for other runs


class RingStorage(Stateful):
    """Tables of shape (capacity_per_env, num_envs, ...). Step t of each environment is in row t % capacity_per_env.

    Checkpoints write only the new rows of every array attribute with that shape.
    """

    STATE_KEYS: ClassVar = {"rows": "capacity_per_env", "games": "num_envs", "time": "add_count"}

    def __init__(self, capacity: int, num_envs: int, frame_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.capacity_per_env = capacity // num_envs
        self.num_envs = num_envs
        self.add_count = 0  # rows written so far
        self.frames = CompressedFrameStorage(self.capacity_per_env, num_envs, frame_shape, dtype)

    def list_transient_attributes(self) -> Collection[str]:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return ["frames", *(name for name in arrays if arrays[name].shape[:2] == self.frames.compressed.shape)]

    def get_tables(self) -> dict[str, np.ndarray]:
        """Return the tables by checkpoint key."""
        key_by_name = {name: key for key, name in self.STATE_KEYS.items()}
        tables = {key_by_name.get(name, name): getattr(self, name) for name in self.list_transient_attributes()}
        return tables | {"frames": self.frames.compressed}


class CompressedFrameStorage:
    """A table of frames in LZ4, which shrinks a Pong frame 30-fold and adds 4 bytes to pure noise."""

    def __init__(
        self, row_count: int, num_envs: int, frame_shape: tuple[int, ...], dtype: DTypeLike = np.uint8
    ) -> None:
        self.frame_shape = frame_shape
        self.dtype = np.dtype(dtype)
        self.compressed = np.empty((row_count, num_envs), object)
        self.device_frames: torch.Tensor | None = None  # an uncompressed copy

    def mirror_to_device(self, device: str) -> None:
        """Make `read` return tensors on `device`, if a copy of all frames fits there. Call it before any `write`."""
        shape = (*self.compressed.shape, *self.frame_shape)
        with contextlib.suppress(torch.OutOfMemoryError):
            self.device_frames = torch.empty(shape, dtype=getattr(torch, self.dtype.name), device=device)
        free_bytes, total_bytes = torch.cuda.mem_get_info()  # only now, since other runs may be allocating too
        if free_bytes < MIN_FREE_FRACTION * total_bytes:
            self.device_frames = None
            torch.cuda.empty_cache()

    def refresh_mirror(self, row_count: int) -> None:
        """Update the device's copy after the first `row_count` rows of `compressed` were restored."""
        if self.device_frames is not None:
            for row in range(row_count):
                self.device_frames[row] = torch.from_numpy(self._decompress(self.compressed[row]))

    def write(self, row: int, frames: np.ndarray) -> None:
        self.compressed[row] = [compress_frame(frame) for frame in frames]
        if self.device_frames is not None:
            self.device_frames[row] = upload(frames, self.device_frames.device)

    def read(self, rows: np.ndarray, env_indices: np.ndarray) -> Any:
        """Return the frames at [rows, env_indices]: an array, or a tensor after `mirror_to_device`."""
        if self.device_frames is None:
            return self._decompress(self.compressed[rows, env_indices])
        frames = self.device_frames.flatten(0, 1)
        return frames[upload(rows * self.compressed.shape[1] + env_indices, frames.device)]

    def _decompress(self, blocks: np.ndarray) -> np.ndarray:
        """Decompress all `blocks` as one stream."""
        shape = (*blocks.shape, *self.frame_shape)
        context = lz4.frame.create_compression_context()
        header = lz4.frame.compress_begin(
            context, source_size=math.prod(shape) * self.dtype.itemsize, block_linked=False
        )
        stream = b"".join([header, *blocks.ravel().tolist(), END_MARK])
        return np.frombuffer(lz4.frame.decompress(stream, return_bytearray=True), self.dtype).reshape(shape)


def get_stack_size(observation_shape: tuple[int, ...]) -> int:
    """Return the number of frames in an observation. A vector is a single frame."""
    return observation_shape[0] if len(observation_shape) > 1 else 1


def compress_frame(frame: np.ndarray) -> bytes:
    stream = lz4.frame.compress(np.ascontiguousarray(frame), block_linked=False, store_size=False)
    return stream[HEADER_BYTES : -len(END_MARK)]
