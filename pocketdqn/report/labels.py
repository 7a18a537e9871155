"""Decide which runs are the same agent, and give each agent a short, unique label."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pocketdqn.config.groups import MEASURED_SETTINGS, RUNTIME_SETTINGS, SETTINGS
from pocketdqn.config.resolve import resolve_config
from pocketdqn.report.iterables import group_by, is_varied
from pocketdqn.report.records import RunRecord, find_differing_sources, format_setting, list_setting_names

# The package's settings with these prefixes affect neither the learning algorithm nor the policy.
IGNORED_PREFIXES = ("seed", "dense", *RUNTIME_SETTINGS, "evaluat", "periodic")
TASK_SETTINGS = ("mode", "difficulty")  # part of Config.task
IGNORED_SETTINGS = {*TASK_SETTINGS, *(name for name in SETTINGS if name.startswith(IGNORED_PREFIXES))}
MAX_LABEL_SETTINGS = 3  # if more settings vary, a label omits those that have the recipe's value
MAX_LABEL_FILES = 2  # if more source files differ, a label names none


class AgentKey(NamedTuple):
    """What distinguishes an agent within one report. It is equal for that agent's runs on every task."""

    name: str | None
    finished: bool
    kind: tuple[str, ...]  # the learner and the recipe, where they are needed
    settings: tuple[tuple[str, Any], ...]
    code: str = ""

    def format_label(self) -> str:
        settings = [f"{name.replace('_', '-')} {format_setting(name, value, 'unset')}" for name, value in self.settings]
        label = ", ".join(filter(None, [self.name, *self.kind, *settings, self.code]))
        return label if self.finished else f"{label} (unfinished)"


def _resolve_defaults(runs: list[RunRecord], count_parameters: Callable[[str], int]) -> dict[str, Any]:
    """Return the recipe's and the custom defaults for `runs`. For a measured setting, use the majority's value."""
    config = runs[0].config
    constants = {name: getattr(config, name) for name in ("game", "network", "recipe", "agent")}
    is_vector = config.learner == "mlp"  # inferred, because a report never creates an environment
    settings = resolve_config(constants, {}, count_parameters, is_vector).flatten()
    for name in MEASURED_SETTINGS:
        [(value, run_count)] = Counter(run.settings[name] for run in runs).most_common(1)
        if settings[name] is None and 2 * run_count > len(runs):
            settings[name] = value
    return settings | runs[0].custom_defaults


def _make_keys(runs: list[RunRecord], count_parameters: Callable[[str], int]) -> dict[RunRecord, AgentKey]:
    """Return keys, without `code`, for `runs` that have the same --name or none."""
    agent_name = runs[0].config.name
    partitions = group_by(runs, lambda run: (run.config.task, run.config.learner, run.config.recipe)).values()
    varied_names = [
        name
        for name in list_setting_names(runs)
        if name not in IGNORED_SETTINGS
        and any(is_varied(run.settings.get(name) for run in partition) for partition in partitions)
    ]
    kind_attributes = []
    if not agent_name or is_varied(run.config.learner for run in runs):
        kind_attributes.append("learner")
    if is_varied(run.config.recipe for run in runs):
        kind_attributes.append("recipe")
    keys = {}
    for partition in partitions:
        defaults = _resolve_defaults(partition, count_parameters) if len(varied_names) > MAX_LABEL_SETTINGS else {}
        for run in partition:
            kind = tuple(getattr(run.config, attribute) for attribute in kind_attributes)
            names = [name for name in varied_names if run.settings.get(name) != defaults.get(name)]
            settings = tuple((name, run.settings.get(name)) for name in names)
            keys[run] = AgentKey(agent_name, run.finished, kind, settings)
    return keys


def _describe_code_versions(runs: list[RunRecord], keys: dict[RunRecord, AgentKey]) -> dict[RunRecord, str]:
    """Number the code versions, in the order of `runs`, for the agents that only their code distinguishes."""
    partitions = group_by(runs, lambda run: (run.config.task, keys[run])).values()
    ambiguous_keys = {keys[members[0]] for members in partitions if is_varied(run.get_code_key() for run in members)}
    ambiguous_runs = [run for run in runs if keys[run] in ambiguous_keys]
    file_names = find_differing_sources(ambiguous_runs)
    suffix = f" ({', '.join(file_names)})" if 1 <= len(file_names) <= MAX_LABEL_FILES else ""
    versions = group_by(ambiguous_runs, RunRecord.get_code_key).values()
    return {run: f"code {number}{suffix}" for number, members in enumerate(versions, 1) for run in members}


def _format_unique_labels(keys: Iterable[AgentKey]) -> dict[AgentKey, str]:
    """Number the labels that coincide, as a --name that equals a network's name does. Unnamed agents come first."""
    keys_by_label: dict[str, AgentKey] = {}
    for key in sorted(dict.fromkeys(keys), key=lambda key: key.name is not None):
        label = key.format_label()
        candidates = itertools.chain([label], (f"{label} ({number})" for number in itertools.count(2)))
        keys_by_label[next(candidate for candidate in candidates if candidate not in keys_by_label)] = key
    return {key: label for label, key in keys_by_label.items()}


def make_labels(runs: list[RunRecord], count_parameters: Callable[[str], int]) -> dict[RunRecord, str]:
    """Return each run's label. Two runs have the same label only if they are the same agent."""
    keys: dict[RunRecord, AgentKey] = {}
    for same_name_runs in group_by(runs, lambda run: run.config.name).values():
        keys |= _make_keys(same_name_runs, count_parameters)
    for run, code in _describe_code_versions(runs, keys).items():
        keys[run] = keys[run]._replace(code=code)
    labels = _format_unique_labels(keys.values())
    return {run: labels[key] for run, key in keys.items()}
