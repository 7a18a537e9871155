"""Expands lists of setting values into a study's jobs, and assigns each a run directory."""

import dataclasses
import itertools
import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

from pocketdqn.config.games import SUITES, normalize_name
from pocketdqn.config.groups import MEASURED_SETTINGS, RUNTIME_SETTINGS, Config, format_flag, list_settings
from pocketdqn.config.resolve import get_config_notices, select_agent
from pocketdqn.errors import InputError
from pocketdqn.runs.directory import RunDirectory, find_result_directories, find_unused_path, make_run_name
from pocketdqn.runs.model import read_model
from pocketdqn.training.preflight import plan_run
from pocketdqn.training.project import Project

log = logging.getLogger(__name__)
MAX_RUNS = 1_000
DEFAULT_SEED_COUNT = 3
# Every directory's name already has these.
BASE_NAME_SETTINGS = ("game", "name", "mode", "difficulty", "network", "agent", "recipe", "seed")


class Job(NamedTuple):
    config: Config
    flags: tuple[str, ...]  # these resolve to `config` regardless of main.py's constants
    directory: Path


def make_jobs(project: Project, lists: dict[str, list[Any]], seed_count: int | None, out: Path) -> list[Job]:
    """Return a job per distinct combination, ordered by seed. A stored run with the same config is reused."""
    config_flag: dict[str, Any] = {"config": lists.pop("config")} if "config" in lists else {}
    if "game" in lists:
        lists["game"] = [game for text in lists["game"] for game in _expand_suite(text)]
    if "seed" not in lists:
        seed_count = seed_count or DEFAULT_SEED_COUNT
    seeds = lists.get("seed", [project.merge_settings(config_flag).get("seed", 0)])
    if seed_count and len(seeds) > 1:
        raise InputError("Give either a list of seeds with --seed, or their count with --seeds.")
    if seed_count:
        seeds = list(range(seeds[0], seeds[0] + seed_count))
    grid = _expand_grid(project, {"seed": seeds} | {name: lists[name] for name in lists if name != "seed"}, config_flag)
    project.warn_unused_settings(config_flag, {config.agent for config in grid})
    for notice in sorted({notice for config in grid for notice in get_config_notices(config, grid[config]["game"])}):
        log.info(notice)
    directories = map(RunDirectory, find_result_directories(out))
    stored = {
        directory.path: directory.read_config().add_custom_defaults(project.custom_defaults)
        for directory in directories
        if directory.config_path.exists()
    }
    jobs: dict[Path, Job] = {}
    for config, flags in grid.items():
        candidates = (path for path in stored if stored[path].seed == config.seed and path not in jobs)
        path = next((path for path in candidates if _is_same_run(project, config, stored[path], path)), None)
        varied = [name for name in lists if len(lists[name]) > 1 and name in flags and name not in BASE_NAME_SETTINGS]
        labels = (f"{format_flag(name)}={config.flatten()[name]}" for name in varied)
        slug = make_run_name(config, *labels)
        path = path or find_unused_path(out / slug, reserved=jobs)
        jobs[path] = Job(config, tuple(itertools.starmap(_format_argument, flags.items())), path)
    return list(jobs.values())


def _is_same_run(project: Project, config: Config, stored: Config, path: Path) -> bool:
    """A stored config holds the values that `config` leaves to be measured, so measure them if the rest is equal."""
    unmeasured = [name for name in MEASURED_SETTINGS if getattr(config.observation, name) is None]
    if config.find_differences(stored, (*RUNTIME_SETTINGS, *unmeasured)):
        return False
    if unmeasured:
        model_path = RunDirectory(path).model_path
        if config.calibration is None and model_path.exists():  # reading it is seconds faster than calibrating
            config = dataclasses.replace(config, calibration=read_model(model_path).config.calibration)
        config = plan_run(project.dqn, config, project.wrap_rewards).config
    return not config.find_differences(stored, RUNTIME_SETTINGS)


def _expand_suite(text: str) -> tuple[str, ...]:
    """Return the games of the suite that `text` names, or else `text` itself."""
    return SUITES.get(normalize_name(text), (text,))


def _expand_grid(
    project: Project, lists: dict[str, list[Any]], config_flag: dict[str, Path]
) -> dict[Config, dict[str, Any]]:
    """Return each distinct config with its flags. A setting is omitted for the agents that do not have it."""
    if (size := math.prod(map(len, lists.values()))) > MAX_RUNS:
        raise InputError(f"This grid has {size:,} runs, and the maximum is {MAX_RUNS:,}; split the study.")
    combinations = [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    agents = [select_agent(project.constants | project.merge_settings(config_flag | values)) for values in combinations]
    agent_settings = [[*list_settings(agent), *project.custom_defaults] for agent in agents]
    unused = set(lists).difference(*agent_settings)  # no agent has these; they are kept, so that they raise InputError
    grid: dict[Config, dict[str, Any]] = {}
    for values, names in zip(combinations, agent_settings, strict=True):
        flags = {name: value for name, value in values.items() if name in unused or name in names}
        flags = project.merge_settings(config_flag | flags)  # a cluster's nodes do not have the --config file
        config = project.resolve_config(flags)
        constants = project.constants | {"network": config.network}
        grid.setdefault(config, {name: value for name, value in constants.items() if name in names} | flags)
    return grid


def _format_argument(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return format_flag(name if value else f"no_{name}")
    return f"{format_flag(name)}={value}"
