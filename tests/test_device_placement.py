"""The CUDA path's placement and synchronization, checked without a GPU."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import STATE_SPACE, make_batch, make_config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agent import Agent
from pocketdqn.envs.vector import StepResult
from pocketdqn.runs.checkpoints import CheckpointStore
from replay_buffer import build_replay_buffer

DEVICE = "meta"  # autograd refuses fake CUDA tensors without a driver; no code path tells the two devices apart


class TransferRecorder(TorchDispatchMode):
    """Records the operations that wait for a copy between the host and the device, and counts those on the device."""

    def __init__(self):
        super().__init__()
        self.transfers = []
        self.device_operation_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors if tensor.ndim}  # a host scalar is a kernel's argument
        self.device_operation_count += DEVICE in devices
        is_queued_upload = (kwargs or {}).get("non_blocking") and result.device.type == DEVICE
        if len(devices) > 1 and not is_queued_upload:
            self.transfers.append(function)
        return result


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"network": "dueling", "clip_gradient_norm": 10, "rmsprop_centered": True, "error_sharing": 0.5},
        {"network": "batchnorm"},
        {"follow": "both", "fade_scenery": 0.9},
        {"head": "categorical"},
        {"head": "quantile"},
        {"noisy": True},
    ],
    ids=str,
)
def test_update_has_no_host_transfer(flags):
    """Reading a fake tensor's value, which would synchronize a GPU, raises an exception."""
    config = make_config(**flags)
    object.__setattr__(config, "device", DEVICE)
    agent = Agent(config, STATE_SPACE, num_actions=4)
    batch = agent.prepare_batch(make_batch(np.zeros((2, *STATE_SPACE.shape), np.uint8)))
    with FakeTensorMode(allow_non_fake_inputs=True), TransferRecorder() as recorder:
        metrics, td_errors = agent.update(batch, anneal_factor=1)
        agent.update_target_network()
    assert recorder.transfers == []
    assert recorder.device_operation_count > 50
    assert {tensor.device.type for tensor in (*metrics.values(), td_errors)} == {DEVICE}


def test_transfer_recorder_detects_copy_to_device():
    with TransferRecorder() as recorder:
        torch.ones(2).to(DEVICE)
    assert len(recorder.transfers) == 1


def fill_replay(config, row_count, free_bytes=None):
    """With `free_bytes` of 100, the CPU stands in for a GPU that holds the frames."""
    replay = build_replay_buffer(config, STATE_SPACE)
    if free_bytes is not None:
        with mock.patch("torch.cuda.mem_get_info", return_value=(free_bytes, 100)):
            replay.storage.frames.mirror_to_device("cpu")
    rng = np.random.default_rng(0)
    for _ in range(row_count):
        ends = rng.random(2) < 0.1
        observations = rng.integers(256, size=(2, *STATE_SPACE.shape), dtype=np.uint8)
        replay.add(observations, np.zeros(2, int), StepResult(np.zeros(2), ends, ends, []))
    return replay


def sample_states(replay):
    return next(replay.sample_batches(1, 0.0, lambda batch: batch)).states


@pytest.mark.parametrize("row_count", [15, 45])
@pytest.mark.parametrize("is_restored", [False, True])
def test_device_frames_match_compressed_frames(tmp_path, row_count, is_restored):
    config = make_config(envs=2, replay_size=60)
    reference = fill_replay(config, row_count)
    replay = fill_replay(config, 0 if is_restored else row_count, free_bytes=50)
    if is_restored:
        store = CheckpointStore(tmp_path, config)
        store.save(1, {}, reference, is_final=False)
        checkpoint = store.load()
        replay.load_state_dict(checkpoint.replay)
        checkpoint.restore_tables(replay.storage)
    assert torch.equal(sample_states(replay), torch.from_numpy(sample_states(reference)))


def test_frames_stay_on_host_if_device_memory_is_low():
    replay = fill_replay(make_config(envs=2, replay_size=60), 15, free_bytes=10)
    assert isinstance(sample_states(replay), np.ndarray)
