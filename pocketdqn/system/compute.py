"""Cores and devices, and the only code that changes torch's process-wide options."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator

import joblib
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from pocketdqn.errors import InputError


def list_devices() -> list[str]:
    """Return the available devices in order of preference. MPS follows the CPU, which has the sparse kernels."""
    available = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    return [name for name in available if available[name]]


def select_device(requested: str) -> str:
    available = list_devices()
    if requested not in ("auto", *available):
        raise InputError(f"--device {requested} is not available to torch; use {' or '.join(available)}.")
    return available[0] if requested == "auto" else requested


def upload(array: np.ndarray | torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """Return `array` on `device`, without waiting for a GPU's queued work. MPS could read it after it is freed."""
    return torch.as_tensor(array).to(device, non_blocking=not str(device).startswith("mps"))


def get_visible_gpus() -> list[str]:
    """Return the value of CUDA_VISIBLE_DEVICES that selects each GPU that torch can use."""
    gpu_count = torch.cuda.device_count()
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [gpu.strip() for gpu in listed.split(",")][:gpu_count]
    return [str(index) for index in range(gpu_count)]


@functools.cache
def get_cpu_count() -> int:
    """Return the number of usable cores, given the CPU affinity and any container quota."""
    return joblib.cpu_count()


@contextlib.contextmanager
def set_torch_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextlib.contextmanager
def configure_torch(flush_denormal: bool) -> Iterator[None]:
    """Make torch and BLAS single-threaded, and cuDNN deterministic in full float32, until the block ends.

    Idle torch threads spin on the cores that the environments need. `flush_denormal` speeds up Adam and radial bases.
    """
    # glibc keeps freed blocks up to the largest size it has freed (at most 32 MiB), so batches stop page-faulting.
    np.empty(31 * 2**20, np.uint8)
    was_flushing = sys.float_info.min / 2 == 0  # torch has no getter for this CPU mode
    cudnn_flags = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with set_torch_threads(1), threadpool_limits(1, "blas"), cudnn_flags:
        torch.set_flush_denormal(flush_denormal)
        try:
            yield
        finally:
            torch.set_flush_denormal(was_flushing)
