"""Bring data stored in an earlier format up to the current one."""

from typing import Any

FORMAT = 5
# The settings that each format added, with the values that earlier runs implicitly had.
SETTINGS_ADDED_IN_FORMAT: dict[int, dict[str, Any]] = {
    2: {"life_penalty": 0.0, "step_penalty": 0.0, "tensorboard": False},
    3: {"actions": "all", "show_action": False, "fade_scenery": 0.0, "follow": "off", "follow_grey": 0},
    4: {"recency": 1.0, "negative_scale": 1.0},
    5: {"calibration_steps": 0, "explore_repeat": 1, "final_n_step": None, "final_gamma": None}
    | {"name": None, "init_from": None, "mode": None, "difficulty": None, "reference_curves": True}
    | {"head": "scalar", "atoms": None, "value_limit": 10.0, "noisy": False, "noise_scale": 0.5}
    | {"paper_frames": False, "target_tau": 1.0, "random_shift": 0},
}


def migrate_settings(values: dict[str, Any], stored_format: int) -> dict[str, Any]:
    for later_format, added in SETTINGS_ADDED_IN_FORMAT.items():
        if later_format > stored_format:
            values = added | values
    return values


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Convert, in place, a checkpoint of formats 1 to 4 to the current keys."""
    if checkpoint["format"] >= 5:
        return
    state = checkpoint["state"]
    for env_state in state["games"]["games"]:
        while "env" in env_state:
            env_state = env_state["env"]
        if "emulator" in env_state:
            env_state.setdefault("screens_read", 2)  # added in format 2
    run = state["run"]
    run["peak_memory_mb"] = run.pop("memory")["megabytes"]
    update_count = run.pop("unlogged_updates")
    sums = dict(zip(("loss", "mean_q"), run.pop("unlogged_sums"), strict=True))
    run["metric_sums"] = sums if update_count else {}
    run["metric_counts"] = dict.fromkeys(run["metric_sums"], update_count)
    for name in ("episodes", "losses", "evaluations"):
        run[name]["added_columns"] = []
    if "squares" in (optimizer := state["agent"].get("optimiser", {})):
        averages = zip(optimizer.pop("squares"), optimizer.pop("means"), strict=True)
        step = optimizer.pop("steps")
        by_index = {i: {"step": step, "square_avg": pair[0], "grad_avg": pair[1]} for i, pair in enumerate(averages)}
        group = optimizer.pop("param_groups")[0] | optimizer | {"params": list(by_index)}
        state["agent"]["optimiser"] = {"state": by_index, "param_groups": [group]}
    if replay := checkpoint["replay"]:
        replay.pop("recency", None)  # now only a setting
        replay["storage"] = {key: replay.pop(key) for key in ("history", "rows", "games", "time")}
        replay["sampler"] = {key: replay.pop(key) for key in ("random", "priorities", "highest") if key in replay}
