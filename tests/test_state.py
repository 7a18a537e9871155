"""Checkpoint state is restored completely, or an error names the mismatch."""

import collections
import dataclasses
import enum
import random
import shutil
import threading
import types
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import SMOKE_TEST_ARGS, inject_step_callbacks, interrupt, read_directory
from hypothesis import given
from hypothesis import strategies as st

import main
from agent import Agent
from pocketdqn.storage.files import read_tensors, write_tensors
from pocketdqn.storage.state import StateError, Stateful, find_unsupported
from preprocessing import wrap_rewards


@dataclasses.dataclass(slots=True)
class SlottedCounter:
    count: int = 0


@dataclasses.dataclass(frozen=True)
class FrozenCounter:
    count: int = 0


class Transition(NamedTuple):
    action: int
    reward: float


class Phase(enum.Enum):
    EXPLORE = 1
    EXPLOIT = 2


class Schedule:
    def __init__(self, call_count=0):
        self._call_count = call_count

    def __call__(self):
        return self._call_count

    def __eq__(self, other):
        return self() == other()


class Container(Stateful):
    def __init__(self, value):
        self.value = value

    def add_attribute(self):
        self.added = 5


def restore_through_file(source, target):
    write_tensors(Path("state.pt"), "state", {"state": source.state_dict()})
    target.load_state_dict(read_tensors(Path("state.pt"), "state")["state"])
    return target


@pytest.mark.parametrize(
    ("initial", "value"),
    [
        (set(), {1, (2, 3)}),
        (SlottedCounter(), SlottedCounter(3)),
        (FrozenCounter(), FrozenCounter(3)),
        (None, SlottedCounter(3)),
        (collections.deque(maxlen=2), collections.deque([Transition(1, 0.5)], 2)),
        (collections.Counter(), collections.Counter({np.int64(3): 2, b"frame": 1})),
        (collections.defaultdict(list), collections.defaultdict(list, {(0, 1): [2]})),
        ({"removed": 1}, {}),
        (Phase.EXPLORE, Phase.EXPLOIT),
        (0.0, np.float32(0.1)),
        (Schedule(), Schedule(4)),
        (types.SimpleNamespace(count=0), types.SimpleNamespace(count=2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_user_attribute_round_trips(initial, value):
    restored = restore_through_file(Container(value), Container(initial)).value
    assert restored == value
    assert type(restored) is type(value)


HASHABLE = st.recursive(st.integers(-9, 9) | st.text(max_size=3) | st.binary(max_size=3), lambda item: st.tuples(item))


@given(
    st.recursive(
        HASHABLE | st.sets(HASHABLE), lambda item: st.lists(item) | st.dictionaries(HASHABLE, item), max_leaves=8
    )
)
def test_nested_collections_round_trip(value):
    target = Container(None)
    target.load_state_dict(Container(value).state_dict())
    assert target.value == value


@pytest.mark.parametrize(
    ("make_generator", "sample"),
    [
        (random.Random, lambda rng: rng.random()),
        (np.random.RandomState, lambda rng: rng.rand()),
        (np.random.default_rng, lambda rng: rng.random()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda rng: torch.rand(1, generator=rng).item()),
    ],
)
def test_random_generator_continues_its_sequence(make_generator, sample):
    source = Container(make_generator(1))
    assert sample(restore_through_file(source, Container(make_generator(2))).value) == sample(source.value)


def test_attribute_created_after_init_is_restored():
    source = Container(0)
    source.add_attribute()
    assert restore_through_file(source, Container(0)).added == 5


@pytest.mark.parametrize(
    ("initial", "value", "expected_message"),
    [(None, torch.nn.Linear(1, 1), r"Container\.value: a stored Linear"), (np.zeros(2), np.zeros(3), "stored shape")],
)
def test_unrestorable_attribute_is_named(initial, value, expected_message):
    with pytest.raises(StateError, match=expected_message):
        restore_through_file(Container(value), Container(initial))


def test_find_unsupported_reports_lock():
    assert list(find_unsupported(Container([threading.Lock()]).state_dict())) == ["value (lock)"]


def test_find_unsupported_reports_reference_cycle():
    cyclic = Container(None)
    cyclic.value = cyclic
    assert "reference cycle" in next(find_unsupported(cyclic.state_dict()))


def test_optimizer_state_is_refused_by_other_class_with_same_keys():
    parameters = [torch.zeros(1, requires_grad=True)]
    with pytest.raises(StateError, match="stored optimizer Adam, expected AdamW"):
        restore_through_file(Container(torch.optim.Adam(parameters)), Container(torch.optim.AdamW(parameters)))


@pytest.fixture(scope="module")
def interrupted_run_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("interrupted")
    with inject_step_callbacks({240: interrupt}):
        assert main.main([*SMOKE_TEST_ARGS, "--out", str(directory)]) == 130
    return directory


@pytest.fixture
def interrupted_run(interrupted_run_template):
    return shutil.copytree(interrupted_run_template, Path("run"))


def patch_agent_init(monkeypatch, edit):
    initialize = Agent.__init__

    def initialize_and_edit(agent, *args, **kwargs):
        initialize(agent, *args, **kwargs)
        edit(agent)

    monkeypatch.setattr(Agent, "__init__", initialize_and_edit)


def test_resume_refuses_renamed_attribute(run_cli, interrupted_run, monkeypatch):
    original_files = read_directory(interrupted_run)
    patch_agent_init(monkeypatch, lambda agent: setattr(agent, "policy", vars(agent).pop(Agent.STATE_KEYS["online"])))
    monkeypatch.setattr(Agent, "__static_attributes__", ("policy",))
    assert "missing keys ['policy'], unexpected keys ['online']" in run_cli("resume", interrupted_run, status=2).err
    assert read_directory(interrupted_run) == original_files


def test_resume_refuses_added_stateful_wrapper(run_cli, interrupted_run, monkeypatch):
    monkeypatch.setattr(main, "wrap_rewards", lambda *args: gym.wrappers.NormalizeReward(wrap_rewards(*args)))
    assert "NormalizeReward: missing keys" in run_cli("resume", interrupted_run, status=2).err


def test_resume_refuses_other_optimizer_class(run_cli, interrupted_run, monkeypatch):
    original_files = read_directory(interrupted_run)
    monkeypatch.setattr("agent.build_optimiser", lambda network, _: torch.optim.SGD(network.parameters()))
    assert "stored optimizer RMSProp, expected SGD" in run_cli("resume", interrupted_run, status=2).err
    assert read_directory(interrupted_run) == original_files


def test_unsupported_attribute_is_refused_before_training(run_cli, monkeypatch):
    patch_agent_init(monkeypatch, lambda agent: setattr(agent, "lock", threading.Lock()))
    assert "Cannot checkpoint agent.lock (lock)" in run_cli(*SMOKE_TEST_ARGS, status=2).err
