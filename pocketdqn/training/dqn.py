"""The `Algorithm` around the five top-level files."""

import dataclasses
import functools
import logging
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numba.core import event
from torch import nn

from pocketdqn.config.groups import Config
from pocketdqn.config.parsers import make_choice_parser
from pocketdqn.envs.registry import ObservationWrapper
from pocketdqn.errors import InputError
from pocketdqn.evaluation.policy import GreedyQPolicy
from pocketdqn.learning.recenter import Recenter
from pocketdqn.learning.storage import compress_frame, get_stack_size
from pocketdqn.system.compute import get_cpu_count
from pocketdqn.training.algorithm import Algorithm, EnvProbe
from pocketdqn.trunk import InputNormalization, list_trunks

log = logging.getLogger(__name__)
MIN_GAIN = 4.0  # a measured gain below this lost score on busy screens
FRAME_GROWTH = 1.25  # a trained agent's frames compress less well than random play's
ENTRY_BYTES = 64  # per replay entry, in addition to its frame
PRIORITY_BYTES = 64  # per replay entry: the sum tree at its largest, and a checkpoint's copy
EMPTY_ENTRY_BYTES = 16
BYTES_PER_SAMPLE = 500_000  # states, plans and activations
BYTES_PER_PARAMETER = 40  # the ten float32 copies that learning and saving keep


@dataclasses.dataclass
class DQNAlgorithm(Algorithm):
    networks: Mapping[str, Any]
    train: Callable[..., None]
    wrap_env: ObservationWrapper
    build_network: Callable[[Config, Any, int], nn.Module]
    select_greedy_actions: Callable[[nn.Module, np.ndarray], np.ndarray]
    policy_plots: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    learner_cores = 1

    def count_parameters(self, network: str) -> int:
        """Return the size of a registered network for 4 frames and 6 actions, or 0 for an unknown name."""
        return _count_parameters(self.networks[network]) if network in self.networks else 0

    def resolve_config(self, config: Config, probe: EnvProbe) -> Config:
        self._require_network(config)
        space = probe.observation_space
        states = torch.from_numpy(probe.observations[:2]).to(config.device).float()
        try:
            self._build_trial_network(config, probe)(states.requires_grad_())  # which selects plain torch
        except RuntimeError as error:
            hint = "--network mlp" if len(space.shape) == 1 else "a convolutional network, or larger frames"
            cause = str(error).splitlines()[0]
            raise InputError(
                f"`{config.network}` cannot take observations of shape {space.shape} ({cause}); use {hint}."
            ) from None
        if len(space.shape) == 1:
            if config.replay.random_shift:
                raise InputError(f"--random-shift needs image observations; remove it for {config.game}.")
            return config.replace(background=0)
        if probe.observations.dtype != np.uint8 or probe.observations[0] not in space:
            raise InputError("preprocessing.py must return uint8 frames that match its observation_space.")
        if config.observation.background is None:
            config = config.replace(background=int(np.median(probe.observations[:, -1])))
        if config.observation.input_gain is None:
            config = config.replace(input_gain=max(MIN_GAIN, config.calibration.gain if config.calibration else 0))
        if config.observation.follow_grey is None:
            if not (config.calibration and any(config.calibration.controlled_axes)):
                raise InputError("--follow has no player from a calibration; give its grey level with --follow-grey.")
            config = config.replace(follow_grey=config.calibration.sprite_level)
        recenter = Recenter.from_config(config)
        if (
            recenter
            and recenter.player_grey is not None
            and not np.ptp(recenter.find_offsets(torch.from_numpy(probe.observations)), axis=0).any()
        ):
            raise InputError(
                f"--follow finds no moving player with --follow-grey {recenter.player_grey}; add --follow off."
            )
        return config

    def estimate_memory(self, config: Config, probe: EnvProbe, free_bytes: float) -> tuple[float, str]:
        replay = config.replay
        frames = probe.observations[:, -1] if probe.observations.ndim > 2 else probe.observations
        frame_bytes = FRAME_GROWTH * float(np.mean([len(compress_frame(frame)) for frame in frames]))
        entry_bytes = frame_bytes + ENTRY_BYTES + (PRIORITY_BYTES if replay.prioritized else 0)
        entry_count = min(replay.replay_size, config.budget.steps or replay.replay_size)
        parameter_count = sum(weight.numel() for weight in self._build_trial_network(config, probe).parameters())
        learner_bytes = replay.batch_size * BYTES_PER_SAMPLE + parameter_count * BYTES_PER_PARAMETER
        max_entries = int((free_bytes - learner_bytes) / entry_bytes)
        hint = f"a --replay-size under {max_entries:,}" if max_entries > 10_000 else "a smaller --envs or --batch-size"
        return learner_bytes + entry_count * entry_bytes + (replay.replay_size - entry_count) * EMPTY_ENTRY_BYTES, hint

    def count_transition_rounds(self, config: Config, probe: EnvProbe) -> int:
        return get_stack_size(probe.observation_space.shape) + config.replay.n_step

    def warm_up(self, config: Config, probe: EnvProbe) -> int:
        network = self._build_trial_network(config, probe)
        states = torch.from_numpy(probe.observations[:2]).to(config.device)
        with event.install_listener("numba:compile", _CompileNotice()):
            network(states).sum().backward()
        is_small = probe.observations.ndim == 2  # an MLP gains nothing from more threads
        if (
            config.device == "cuda"
            or is_small
            or any(trunk.find_sparse_layers(states) for trunk in list_trunks(network))
        ):
            return 1
        return get_cpu_count()  # this also turns off prefetching, so MPS is used from one thread

    def measure_seconds(self, config: Config, probe: EnvProbe) -> tuple[float, float]:
        network = self._build_trial_network(config, probe)
        states = torch.from_numpy(probe.observations[::6]).to(config.device)
        forward = min(timeit.repeat(lambda: network(states).sum().item(), number=1, repeat=3)) / len(states)
        backward = min(timeit.repeat(lambda: network(states).sum().backward(), number=1, repeat=3)) / len(states)
        return forward, config.replay.batch_size * (backward + (2 if config.update.double else 1) * forward)

    def load_policy(self, config: Config, weights: Any) -> GreedyQPolicy:
        self._require_network(config)
        policy = GreedyQPolicy(config, self.wrap_env, self.build_network, self.select_greedy_actions)
        policy.network.load_state_dict(weights)
        return policy

    def _require_network(self, config: Config) -> None:
        try:
            make_choice_parser(*self.networks)(config.network)
        except ValueError as error:
            raise InputError(f"--network: {error}.") from None

    def _build_trial_network(self, config: Config, probe: EnvProbe) -> nn.Module:
        return self.build_network(config, probe.observation_space, probe.num_actions)


@functools.cache
def _count_parameters(build_network: Callable[..., nn.Module]) -> int:
    with torch.random.fork_rng(devices=[]):
        return sum(weight.numel() for weight in build_network(4, 6, InputNormalization(0, 1)).parameters())


class _CompileNotice(event.Listener):
    is_logged = False

    def on_start(self, _: object) -> None:
        if not self.is_logged:
            self.is_logged = True
            log.info("Compiling the kernels; later runs load them from the cache, if it is writable.")

    def on_end(self, _: object) -> None:
        pass
