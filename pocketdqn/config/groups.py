"""Every setting, in frozen groups that validate themselves. A setting's name is also its flag and config.json key."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform, get_args

from pocketdqn.config import parsers
from pocketdqn.config.calibration import Calibration
from pocketdqn.config.games import ROMS, parse_game
from pocketdqn.config.recipes import RECIPES
from pocketdqn.errors import InputError

DQN = ("dqn",)
SARSA = ("tiles", "rbf")
REINFORCE = ("reinforce",)
LINEAR = SARSA + REINFORCE
AGENTS = DQN + LINEAR
TRACKED_GAMES = ("Breakout", "Pong")  # the games in which linear agents can detect a ball and a paddle
MAX_STEPS = 10**9
STICKY_PROBABILITY = 0.25  # of the sticky evaluation
FRAMES_PER_TRANSITION = 5  # a stack and the next frame, in addition to those of the n steps
ATARI_ONLY = (
    *("sticky", "late_sticky", "noop_starts", "auto_fire"),
    *("max_of_two", "life_ends_return", "life_penalty", "fade_scenery", "calibration_steps", "mode", "difficulty"),
)
# Each tuple is one quantity in alternative units. Choosing any of them replaces the recipe's values for all.
BUDGETS = ("steps", "episodes", "minutes")
UPDATE_PERIODS = ("update_every", "update_every_episodes")
TARGET_PERIODS = ("target_sync_steps", "target_sync_episodes")
RUNTIME_SETTINGS = ("device", "checkpoint_seconds", "tensorboard", "reference_curves")  # these do not identify a run
MEASURED_SETTINGS = ("background", "input_gain", "follow_grey")  # if None, these are measured before training
RESUME_MUTABLE_SETTINGS = (*BUDGETS, *RUNTIME_SETTINGS)


def text_field(default: Any, parse: Callable[[str], Any], help: str, agents: tuple[str, ...] = ()) -> Any:
    """Declare a setting. `agents` narrows its group's AGENTS."""
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help, "agents": agents})


def int_field(default: int | None, low: int, high: int, help: str, agents: tuple[str, ...] = ()) -> Any:
    return text_field(default, parsers.make_int_parser(low, high), help, agents)


def float_field(default: float | None, low: float, high: float, help: str, agents: tuple[str, ...] = ()) -> Any:
    return text_field(default, parsers.make_float_parser(low, high), help, agents)


def bool_field(default: bool, help: str, agents: tuple[str, ...] = ()) -> Any:
    return text_field(default, parsers.parse_bool, help, agents)


def choice_field(choices: tuple[str, ...], help: str) -> Any:
    """Declare a setting whose default is choices[0]."""
    return text_field(choices[0], parsers.make_choice_parser(*choices), f"{help}: {', '.join(choices)}")


@dataclass_transform(frozen_default=True)
class ConfigGroup:
    """Every subclass is a frozen dataclass."""

    AGENTS: ClassVar[tuple[str, ...]] = AGENTS  # for any other agent, the flat value is None

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True)

    def __post_init__(self) -> None:
        for name in vars(self).keys() & SETTINGS.keys():
            object.__setattr__(self, name, parse_setting(name, getattr(self, name)))
        self.validate()

    def __getattr__(self, name: str) -> Any:
        """Return a custom setting, which every group of a `Config` has as an attribute."""
        if name not in (custom := vars(self).get("_custom", {})):
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}; declare new ones in CUSTOM_SETTINGS")
        return custom[name]

    def validate(self) -> None:
        """Raise InputError for an invalid combination of values."""

    def _require_any(self, names: tuple[str, ...]) -> None:
        if not any(getattr(self, name) for name in names):
            raise InputError(f"The run needs one of {', '.join(map(format_flag, names))}.")


def _refuse_enabled(values: Mapping[str, Any], names: tuple[str, ...], reason: str) -> None:
    if enabled := [name for name in names if values[name]]:
        raise InputError(f"{format_flag(enabled[0])} {reason}.")


class BudgetConfig(ConfigGroup):
    steps: int | None = int_field(1_000_000, 1, MAX_STEPS, "budget in steps, summed over all environments")
    episodes: int | None = int_field(None, 1, MAX_STEPS, "budget in episodes")
    minutes: float | None = float_field(None, 0.001, 10**6, "budget in minutes; not exactly reproducible")
    anneal_share: float = float_field(0.0, 0, 1, "last fraction of the budget, over which the rate falls to 0")

    def validate(self) -> None:
        self._require_any(BUDGETS)


class ExplorationConfig(ConfigGroup):
    warmup_steps: int = int_field(50_000, 0, MAX_STEPS, "steps of random play before the first update")
    epsilon_end: float = float_field(0.1, 0, 1, "final probability of a random action", DQN)
    epsilon_steps: int = int_field(500_000, 1, MAX_STEPS, "steps over which epsilon falls from 1", DQN)
    explore_repeat: int = int_field(1, 1, 10_000, "hold a random action for up to this many steps", DQN)
    late_steps: int | None = int_field(None, 0, MAX_STEPS, "step from which --late-epsilon and --late-sticky apply")
    late_epsilon: float | None = float_field(None, 0, 1, "epsilon from --late-steps on", DQN)
    late_sticky: float = float_field(0.0, 0, 0.99, "--sticky in about half of the environments from --late-steps on")

    def validate(self) -> None:
        if self.late_steps is None:
            _refuse_enabled(vars(self), ("late_epsilon", "late_sticky"), "has no effect without --late-steps")


class LayersConfig(ConfigGroup):
    AGENTS = DQN
    head: str = choice_field(("scalar", "categorical", "quantile"), "predict Q-values, or return distributions")
    atoms: int | None = int_field(None, 2, 1000, "outputs per return distribution (categorical: 51, quantile: 200)")
    value_limit: float = float_field(10.0, 0.001, 10**9, "a categorical head's atoms span plus and minus this")
    noisy: bool = bool_field(False, "explore with learned noise on the linear layers")
    noise_scale: float = float_field(0.5, 0, 100, "sigma_0: the initial scale of that noise")

    def validate(self) -> None:
        if self.head == "scalar":
            _refuse_enabled(vars(self), ("atoms",), "has no effect without --head categorical or quantile")


class ReplayConfig(ConfigGroup):
    AGENTS = DQN
    replay_size: int = int_field(250_000, 1, MAX_STEPS, "replay capacity in steps")
    batch_size: int = int_field(32, 1, 8192, "transitions per update")
    recency: float = float_field(1.0, 1, 10, "exponent on a sample's uniform age; above 1, favors recent steps")
    prioritized: bool = bool_field(False, "sample transitions by their TD error")
    priority_exponent: float = float_field(0.6, 0, 2, "alpha: the priority is |TD error|^alpha")
    importance_start: float = float_field(0.4, 0, 1, "initial beta of the importance weights, annealed to 1")
    random_shift: int = int_field(0, 0, 32, "shift each sampled state by up to this many pixels (0: off)")
    n_step: int = int_field(1, 1, 100, "rewards in each TD target")
    final_n_step: int | None = int_field(None, 1, 100, "n_step anneals to this over the first half of the budget")
    final_gamma: float | None = float_field(None, 0, 1, "gamma anneals to this over the first half of the budget")

    def validate(self) -> None:
        if (self.final_n_step or 0) > self.n_step:
            raise InputError(f"--final-n-step must be at most --n-step, which is {self.n_step}.")


class UpdateConfig(ConfigGroup):
    AGENTS = DQN
    update_every: int | None = int_field(4, 1, 10**6, "steps per gradient update")
    update_every_episodes: int | None = int_field(None, 1, 10**6, "episodes per gradient update")
    target_network: bool = bool_field(True, "compute TD targets with a delayed copy of the network")
    double: bool = bool_field(True, "Double DQN: the online network selects the next action")
    target_sync_steps: int | None = int_field(10_000, 1, MAX_STEPS, "steps between target network updates")
    target_sync_episodes: int | None = int_field(None, 1, MAX_STEPS, "episodes between target network updates")
    target_tau: float = float_field(1.0, 1e-9, 1, "fraction by which a target network update moves to the online one")
    loss: str = choice_field(("huber", "squared"), "loss on the TD error")
    error_sharing: float = float_field(0.0, 0, 10, "fraction of a TD error that is also applied to every action")
    clip_gradient_norm: float = float_field(0.0, 0, 10**9, "maximum gradient norm (0: off)")
    average_updates: int = int_field(0, 0, MAX_STEPS, "evaluate the weights' average over this many updates (0: off)")

    def validate(self) -> None:
        self._require_any(UPDATE_PERIODS)
        if self.target_network:
            self._require_any(TARGET_PERIODS)
        elif self.target_tau < 1:
            raise InputError("--target-tau has no effect without --target-network.")
        else:
            _refuse_enabled(vars(self), ("double", *TARGET_PERIODS), "has no effect without --target-network")


class OptimizerConfig(ConfigGroup):
    AGENTS = DQN
    optimizer: str = choice_field(("rmsprop", "adam"), "optimizer")
    learning_rate: float = float_field(2.5e-4, 1e-12, 10, "the optimizer's step size")
    ramp_updates: int = int_field(0, 0, MAX_STEPS, "updates over which the learning rate rises from 0")
    rmsprop_decay: float = float_field(0.99, 0, 0.999999, "RMSProp's decay per update")
    # Nature's epsilon stalls a short run, and a much smaller one kills Pong's first-layer filters.
    rmsprop_epsilon: float = float_field(1e-8, 1e-20, 10, "added inside RMSProp's square root")
    rmsprop_centered: bool = bool_field(False, "divide by the gradient's standard deviation instead of its RMS")
    rmsprop_debiased: bool = bool_field(False, "correct the bias of RMSProp's zero-initialized mean square")
    adam_epsilon: float = float_field(1.5e-4, 1e-20, 10, "added to Adam's square root")


class LinearConfig(ConfigGroup):
    AGENTS = LINEAR
    alpha: float = float_field(1e-4, 1e-12, 100, "step size")
    epsilon: float = float_field(0.4, 0, 1, "probability of a random action", SARSA)
    trace_decay: float = float_field(0.9, 0, 1, "lambda: decay of the eligibility traces", SARSA)
    baseline: bool = bool_field(False, "subtract a learned state value from the return", REINFORCE)
    baseline_alpha: float = float_field(1e-4, 1e-12, 100, "the baseline's step size", REINFORCE)
    velocity: bool = bool_field(True, "include the ball's and the paddle's velocity in the features")
    tilings: int = int_field(8, 1, 256, "number of offset tilings", ("tiles", "reinforce"))
    offset_width: float = float_field(16.0, 0.5, 1000, "tile or basis width for the ball's offset, in pixels")
    distance_width: float = float_field(48.0, 0.5, 1000, "the same for its distance from the paddle's track")
    speed_width: float = float_field(2.0, 0.05, 100, "the same for its sideways speed, in pixels per frame")


class EnvConfig(ConfigGroup):
    envs: int = int_field(32, 1, 1024, "number of parallel environments")
    frame_skip: int = int_field(4, 1, 60, "emulator frames per step, in training and evaluation")
    frame_skip_spread: int = int_field(0, 0, 59, "each step takes up to this many frames fewer, at random")
    sticky: float = float_field(0.0, 0, 0.99, "probability per training frame that the previous action repeats")
    noop_starts: bool = bool_field(True, "start each training episode with 1 to 30 no-op frames")
    auto_fire: bool = bool_field(True, "in training, press FIRE after a reset or lost life if the game waits for it")
    mode: int | None = int_field(None, 0, 255, "ALE's game mode, in training and evaluation")
    difficulty: int | None = int_field(None, 0, 255, "ALE's difficulty, in training and evaluation")

    def validate(self) -> None:
        if self.frame_skip_spread >= self.frame_skip:
            raise InputError(f"--frame-skip-spread must be less than --frame-skip, which is {self.frame_skip}.")

    def get_evaluation_config(self) -> EnvConfig:
        """Return the defaults, with this config's frame skip and game variant."""
        return EnvConfig(
            **{name: getattr(self, name) for name in ("frame_skip", "frame_skip_spread", "mode", "difficulty")}
        )


class RewardConfig(ConfigGroup):
    gamma: float = float_field(0.99, 0, 1, "discount per step")
    clip_rewards: bool = bool_field(True, "learn from the sign of each reward")
    reward_scale: float = float_field(1.0, 1e-9, 10**6, "factor on the rewards, after any clipping")
    negative_scale: float = float_field(1.0, 0, 10**6, "additional factor on negative rewards")
    life_penalty: float = float_field(0.0, 0, 10**6, "subtracted from the reward when a life is lost")
    step_penalty: float = float_field(0.0, 0, 10**6, "subtracted on each step without a reward")
    life_ends_return: bool = bool_field(True, "a lost life is terminal for learning; the episode continues")


class ObservationConfig(ConfigGroup):
    AGENTS = DQN
    max_of_two: bool = bool_field(True, "take the pixelwise maximum of a step's last two screens")
    crop_top: int = int_field(0, 0, 60, "screen rows removed from the top before resizing")
    crop_bottom: int = int_field(0, 0, 60, "screen rows removed from the bottom before resizing")
    actions: str = text_field("all", parsers.parse_action_names, "all, or a subset such as NOOP,RIGHT,LEFT")
    calibration_steps: int = int_field(0, 0, 10_000, "random steps that measure background, gain and player (0: off)")
    show_action: bool = bool_field(False, "mark the last action in a corner of each frame")
    fade_scenery: float = float_field(0.0, 0, 1, "fraction by which static pixels fade to the background (0: off)")
    follow: str = choice_field(("off", "sideways", "both", "auto"), "recenter the view on the player")
    follow_grey: int | None = int_field(0, 0, 255, "the player's grey level, for --follow (None: measured)")
    background: int | None = int_field(0, 0, 255, "grey level that maps to input 0 (fast: the game's median)")
    input_gain: float | None = float_field(1.0, 0.001, 1000, "input = (pixel - background) * gain / 255")
    paper_frames: bool = bool_field(False, "drop the recipe's changes to the papers' frames and actions")

    def validate(self) -> None:
        if 0 < self.calibration_steps < 500:
            raise InputError("--calibration-steps must be 0, or at least 500.")
        if self.follow == "auto" and not self.calibration_steps:
            raise InputError("--follow auto finds the player by calibration; add --calibration-steps 3000.")
        if self.follow in ("sideways", "both") and not self.fade_scenery:
            raise InputError("--follow would mistake the background for the player; add --fade-scenery 0.9 (Atari).")


class EvaluationConfig(ConfigGroup):
    evaluation_games: int = int_field(30, 0, 1000, "episodes per evaluation; 0 skips the evaluation and the video")
    evaluation_epsilon: float = float_field(0.0, 0, 1, "also evaluate with this epsilon (0: off)")
    evaluate_every: int | None = int_field(None, 1, MAX_STEPS, "steps between evaluations during training")
    evaluate_every_episodes: int | None = int_field(None, 1, MAX_STEPS, "episodes between evaluations during training")
    periodic_games: int = int_field(5, 1, 1000, "episodes per evaluation during training")
    periodic_gifs: bool = bool_field(False, "record a GIF of each evaluation during training")


class LoggingConfig(ConfigGroup):
    checkpoint_seconds: float = float_field(60.0, 0.01, 10**9, "seconds between checkpoints")
    tensorboard: bool = bool_field(False, "also log to the run directory's tensorboard/ (needs the tensorboard extra)")
    reference_curves: bool = bool_field(True, "draw the published runs behind the reward plot")


class Config(ConfigGroup):
    game: str = text_field("Pong", parse_game, "a name from the `games` command, a Gymnasium id or module:Id-v0")
    network: str = text_field("original", lambda name: name.strip().lower(), "a key of NETWORKS in networks.py", DQN)
    agent: str = choice_field(AGENTS, "learning algorithm")
    recipe: str = text_field("classic", parsers.make_choice_parser(*RECIPES), ", ".join(RECIPES))
    name: str | None = text_field(None, parsers.parse_label, "labels the agent in its directory, plots and reports")
    init_from: str | None = text_field(
        None, lambda text: str(parsers.parse_path(text)), "start from this run's weights"
    )
    seed: int = int_field(0, 0, 2**31 - 1, "the same seed gives the same weights on the same machine")
    device: str = choice_field(("auto", "cpu", "cuda", "mps"), "torch device")
    dense: bool = bool_field(False, "compute with plain torch instead of the sparse CPU kernels", DQN)
    budget: BudgetConfig = dataclasses.field(default_factory=BudgetConfig)
    exploration: ExplorationConfig = dataclasses.field(default_factory=ExplorationConfig)
    layers: LayersConfig = dataclasses.field(default_factory=LayersConfig)
    replay: ReplayConfig = dataclasses.field(default_factory=ReplayConfig)
    update: UpdateConfig = dataclasses.field(default_factory=UpdateConfig)
    optimization: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    linear: LinearConfig = dataclasses.field(default_factory=LinearConfig)
    env: EnvConfig = dataclasses.field(default_factory=EnvConfig)
    reward: RewardConfig = dataclasses.field(default_factory=RewardConfig)
    observation: ObservationConfig = dataclasses.field(default_factory=ObservationConfig)
    evaluation: EvaluationConfig = dataclasses.field(default_factory=EvaluationConfig)
    logging: LoggingConfig = dataclasses.field(default_factory=LoggingConfig)
    calibration: Calibration | None = dataclasses.field(default=None, compare=False, repr=False)  # not a setting
    custom: tuple[tuple[str, Any], ...] = ()  # the names and values of main.py's CUSTOM_SETTINGS

    def validate(self) -> None:
        for group in (self, *(getattr(self, name) for name in GROUPS)):
            object.__setattr__(group, "_custom", dict(self.custom))
        min_size = max(self.replay.batch_size, self.env.envs * (self.replay.n_step + FRAMES_PER_TRANSITION))
        if self.replay.replay_size < min_size:
            raise InputError(f"--replay-size must be at least {min_size:,} for this --batch-size, --envs and --n-step.")
        if self.layers.head != "scalar" and self.update.loss != "huber":
            raise InputError(f"--loss has no effect with --head {self.layers.head}, which has its own loss.")
        if self.agent in LINEAR and self.game not in TRACKED_GAMES:
            raise InputError(f"--agent {self.agent} plays only {' and '.join(TRACKED_GAMES)}; use --agent dqn.")
        if self.agent in LINEAR and self.device not in ("auto", "cpu"):
            raise InputError(f"--agent {self.agent} runs on the CPU; remove --device {self.device}.")
        if self.game not in ROMS:
            _refuse_enabled(self.flatten(), ATARI_ONLY, f"is only for Atari games; remove it for {self.game}")

    @classmethod
    def from_flat(cls, values: Mapping[str, Any], **extras: Any) -> Self:
        """Build from setting names. `values` must have every setting of its agent; `extras` are the other fields."""
        names = list_settings(parse_setting("agent", values["agent"])) if "agent" in values else ["agent"]
        if missing := [name for name in names if name not in values]:
            raise InputError(f"The setting {missing[0]} is missing.")
        arguments: dict[str, Any] = {group: {} for group in ("", *GROUPS)}
        for name in names:
            arguments[SETTINGS[name].group][name] = values[name]
        groups = {group: GROUPS[group](**arguments[group]) for group in GROUPS}
        return cls(**arguments[""], **groups, **extras)

    def flatten(self) -> dict[str, Any]:
        """Return every setting by name, with None for those that the agent does not have."""
        values = {name: getattr(getattr(self, setting.group, self), name) for name, setting in SETTINGS.items()}
        return dict.fromkeys(SETTINGS) | {name: values[name] for name in list_settings(self.agent)} | dict(self.custom)

    def replace(self, **changes: Any) -> Self:
        return self.from_flat(self.flatten() | changes, calibration=self.calibration, custom=self.custom)

    def add_custom_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy with the custom settings that were declared after this config was stored."""
        return dataclasses.replace(self, custom=tuple(({**defaults} | dict(self.custom)).items()))

    def find_differences(self, other: Config, ignored: Collection[str] = ()) -> list[str]:
        """Return the flags whose values differ in `other`, among those that both have."""
        other_values = other.flatten()
        values = {name: value for name, value in self.flatten().items() if name not in ignored}
        return [format_flag(name) for name, value in values.items() if other_values.get(name, value) != value]

    @property
    def learning_starts(self) -> int:
        """The step of the first update. Calibration and then the warm-up come before it."""
        return self.observation.calibration_steps + self.exploration.warmup_steps

    @property
    def learner(self) -> str:
        """The network's name, or a linear agent's."""
        return self.network if self.agent in DQN else self.agent

    @property
    def task(self) -> str:
        """The game with any mode and difficulty. Scores are only comparable within a task."""
        variant = [f"{name} {value}" for name in ("mode", "difficulty") if (value := getattr(self.env, name))]
        return f"{self.game} ({', '.join(variant)})" if variant else self.game

    @property
    def title(self) -> str:
        kind = "network" if self.agent in DQN else "agent"
        title = f"{self.task}, {self.learner} {kind}, {self.recipe} recipe, seed {self.seed}"
        return f"{self.name}: {title}" if self.name else title


class Setting(NamedTuple):
    group: str  # the attribute of Config that holds it, or "" for Config itself
    default: Any
    optional: bool
    parse: Callable[[str], Any]
    help: str
    agents: tuple[str, ...]


def _iterate_settings() -> Iterator[tuple[str, Setting]]:
    for group, cls in ({"": Config} | GROUPS).items():
        for field in dataclasses.fields(cls):
            if field.metadata:
                metadata: Any = field.metadata | {"agents": field.metadata["agents"] or cls.AGENTS}  # type: ignore[operator]
                yield field.name, Setting(group, field.default, type(None) in get_args(field.type), **metadata)


_CLASSES = ConfigGroup.__subclasses__()
GROUPS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config) if field.type in _CLASSES}
SETTINGS = dict(_iterate_settings())
DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()}


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def list_settings(agent: str) -> list[str]:
    return [name for name, setting in SETTINGS.items() if agent in setting.agents]


def parse_setting(name: str, value: Any, settings: Mapping[str, Setting] = SETTINGS) -> Any:
    """Validate and normalize one value, whether it was typed, set as a constant or stored."""
    if value is None and settings[name].optional:
        return None
    try:
        return settings[name].parse(str(value))
    except ValueError as error:
        raise InputError(f"{format_flag(name)}: {error}.") from None
