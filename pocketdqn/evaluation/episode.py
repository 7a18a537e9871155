"""Start, step and record evaluation episodes. Workers import this module, so it must not import torch."""

import dataclasses
import functools
import hashlib
import pickle
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import MAX_NOOPS, RESTORED_BY_REPLAY
from pocketdqn.envs.family import RecordedEnv, Renderer
from pocketdqn.envs.registry import get_env_family
from pocketdqn.errors import InputError
from pocketdqn.storage.state import get_state

DIGEST_PERIOD = 256  # frames between the checks for episodes that have become identical


class EpisodeSpec(NamedTuple):
    start_index: int  # the episode starts with 1 + start_index % MAX_NOOPS no-op frames
    seed: int
    sticky: float = 0.0  # above 0, the seed also randomizes the emulator's power-on state
    epsilon: float = 0.0  # the probability of a random action in place of the policy's


class EpisodeRecord(NamedTuple):
    spec: EpisodeSpec
    replay_seed: int
    episode_return: float
    action_history: bytes
    step_rewards: tuple[tuple[int, float], ...]  # (step, reward) for each nonzero one
    truncated: bool

    @property
    def rewards(self) -> tuple[tuple[int, float], ...]:
        """(steps since the first reward, reward): equal in episodes that play alike."""
        return tuple((step - self.step_rewards[0][0], reward) for step, reward in self.step_rewards)

    @property
    def is_idle(self) -> bool:
        """Whether the episode reached the time limit without any positive reward."""
        return self.truncated and not any(reward > 0 for _, reward in self.rewards)


@dataclasses.dataclass
class EnvSpec:
    """How to build a policy's environment. It is sent to worker processes."""

    game: str
    config: EnvConfig = dataclasses.field(default_factory=EnvConfig)
    wrap_env: Callable[[gym.Env], gym.Env] = lambda env: env

    def __post_init__(self) -> None:
        self.family = get_env_family(self.game)


class EvaluationEpisode:
    def __init__(self, env_spec: EnvSpec, spec: EpisodeSpec, idle_env: RecordedEnv | None = None) -> None:
        """Start the episode, on `idle_env` if one is given."""
        self.spec = spec
        self.family = env_spec.family
        config = dataclasses.replace(env_spec.config, sticky=spec.sticky)
        self.raw_env = idle_env or self.family.make_env(spec.seed, config, randomize_start=bool(spec.sticky))
        self.env = env_spec.wrap_env(self.raw_env)
        self.rng = np.random.default_rng([spec.seed, 1])
        self.observation = self.env.reset(seed=spec.seed, options={"noops": 1 + spec.start_index % MAX_NOOPS})[0]
        self._rendered_count = 0
        self.done = False
        self.truncated = False
        self.rewards: list[tuple[int, float]] = []

    def step(self, action: int) -> float:
        """Return the raw reward."""
        if self.spec.epsilon and self.rng.random() < self.spec.epsilon:
            action = int(self.rng.integers(self.env.action_space.n))  # type: ignore[attr-defined]
        previous_return = self.raw_env.episode_return
        self.observation, _, terminated, self.truncated, _ = self.env.step(action)
        self.done = terminated or self.truncated
        if reward := self.raw_env.episode_return - previous_return:
            self.rewards.append((self.raw_env.episode_length, reward))
        return float(reward)

    @functools.cached_property
    def renderer(self) -> Renderer:
        """A window-sized renderer, which `render_rgb` keeps in step with the episode."""
        if renderer := self.family.make_renderer(self.raw_env, bool(self.spec.sticky), large=True):
            return renderer
        raise InputError("This environment cannot be shown; give it the render mode rgb_array.")

    def render_rgb(self, frame_count: int | None = None) -> np.ndarray:
        """Return the screen after the episode's first `frame_count` frames, or else the current one."""
        for action in self.raw_env.action_history[self._rendered_count : frame_count]:
            self.renderer.apply_action(action)
            self._rendered_count += 1
        return self.renderer.palette.take(self.renderer.render_screen(), axis=0)

    def close_renderer(self) -> None:
        if renderer := vars(self).pop("renderer", None):
            renderer.close()

    def close(self) -> None:
        self.env.close()
        self.close_renderer()

    def get_record(self) -> EpisodeRecord:
        env = self.raw_env
        history = bytes(env.action_history)
        return EpisodeRecord(
            self.spec, env.replay_seed, env.episode_return, history, tuple(self.rewards), self.truncated
        )

    def splice_record(self, other: EpisodeRecord, other_length: int) -> EpisodeRecord:
        """Return the whole record, given an episode that had this one's current state after `other_length` steps."""
        record = self.get_record()
        shift = self.raw_env.episode_length - other_length
        later_rewards = tuple((step + shift, reward) for step, reward in other.step_rewards if step > other_length)
        return record._replace(
            episode_return=other.episode_return,
            action_history=record.action_history + other.action_history[len(record.action_history) :],
            step_rewards=record.step_rewards + later_rewards,
            truncated=other.truncated,
        )


class EpisodeBatch:
    """One worker's episodes, several of which run at a time.

    A deterministic episode that reaches a state that another has had stops there, and takes the rest from that one.
    """

    def __init__(self, env_spec: EnvSpec, specs: list[EpisodeSpec]) -> None:
        self.env_spec = env_spec
        self.family = env_spec.family
        self.pending_specs = iter(specs)
        self.episodes: list[EvaluationEpisode] = []
        self.records: dict[EpisodeSpec, EpisodeRecord] = {}
        self.visits: dict[bytes, tuple[EpisodeSpec, int]] = {}  # by state digest: the first episode, and its length
        self.followers: dict[EvaluationEpisode, tuple[EpisodeSpec, int]] = {}  # stopped at such a state

    def step(self, actions: list[int]) -> tuple[np.ndarray, dict[EpisodeSpec, EpisodeRecord]]:
        """Return the observations of the running episodes, and the records of those that just ended."""
        for episode, action in zip(self.episodes, actions, strict=True):
            episode.step(action)
            if digest := self._digest_state(episode):
                visit = self.visits.setdefault(digest, (episode.spec, episode.raw_env.episode_length))
                if visit[0] != episode.spec:
                    self.followers[episode] = visit
        finished = [episode for episode in self.episodes if episode.done]
        records = {episode.spec: episode.get_record() for episode in finished}
        self.records |= records
        while ready := [episode for episode, (leader, _) in self.followers.items() if leader in self.records]:
            for episode in ready:
                leader, length = self.followers.pop(episode)
                records[episode.spec] = self.records[episode.spec] = episode.splice_record(self.records[leader], length)
        idle_envs = [] if self.family.is_deterministic else [episode.raw_env for episode in finished]
        self.episodes = [episode for episode in self.episodes if not episode.done and episode not in self.followers]
        while len(self.episodes) < self.family.max_concurrent_episodes and (spec := next(self.pending_specs, None)):
            self.episodes.append(EvaluationEpisode(self.env_spec, spec, idle_envs.pop() if idle_envs else None))
        return np.array([episode.observation for episode in self.episodes]), records

    def _digest_state(self, episode: EvaluationEpisode) -> bytes | None:
        """Return a digest of all that determines the rest of a deterministic episode, every DIGEST_PERIOD frames."""
        config = self.env_spec.config
        is_random = episode.spec.sticky or episode.spec.epsilon or config.frame_skip_spread
        frame_count = len(episode.raw_env.action_history)
        is_due = frame_count % DIGEST_PERIOD < config.frame_skip and not episode.done
        if is_random or not is_due or not self.family.is_deterministic or self.env_spec.game in RESTORED_BY_REPLAY:
            return None
        state = raw_state = get_state(episode.env)
        while "env" in raw_state:
            raw_state = raw_state["env"]
        raw_state |= {"moves": frame_count, "length": None}
        return hashlib.sha256(pickle.dumps((state, episode.observation))).digest()
