"""The `watch` command: a policy's evaluation episodes on the dashboard, in a window or a video."""

import itertools
import logging
import math
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from pocketdqn.errors import InputError
from pocketdqn.evaluation.episode import EpisodeSpec, EvaluationEpisode
from pocketdqn.evaluation.policy import Policy
from pocketdqn.interactive.dashboard import StepView, draw_dashboard
from pocketdqn.interactive.recording import require_video_path, write_video
from pocketdqn.interactive.window import Window
from pocketdqn.visualization.progress import ProgressDisplay

log = logging.getLogger(__name__)
MIN_IMAGE_SECONDS = 0.02  # browsers lengthen GIF frames that are shorter


def watch_policy(
    policy: Policy, save: Path | None, sticky: float, steps: int | None = None, seed: int = 0, saliency: bool = False
) -> None:
    """Write one episode to `save`, or else show consecutive seeds' episodes in a window. Stop after `steps`."""
    if saliency and len(policy.observation_space.shape) == 1:
        raise InputError("--saliency needs a network with image observations; remove it.")
    if save:
        require_video_path(save)
        _save_video(policy, generate_views(policy, seed, sticky), save, steps, saliency)
    else:
        episodes = (generate_views(policy, index % 2**31, sticky) for index in itertools.count(seed))
        _show_in_window(policy, itertools.islice(itertools.chain.from_iterable(episodes), steps), saliency)


def generate_views(policy: Policy, seed: int, sticky: float) -> Iterator[StepView]:
    """Run one episode, and yield a view before each step and after the last."""
    episode = EvaluationEpisode(policy.env_spec, EpisodeSpec(seed, seed, sticky))
    env = episode.raw_env
    step_seconds = (env.config.frame_skip - env.config.frame_skip_spread / 2) / episode.renderer.frames_per_second
    max_values = []
    while True:
        action_values = policy.values(episode.observation[None])[0]
        max_values.append(float(action_values.max()))
        yield StepView(episode, episode.render_rgb(), action_values, max_values, step_seconds)
        if episode.done:
            log.info(f"Episode ended after {env.episode_length:,} steps, with a score of {env.episode_return:,.10g}.")
            return
        episode.step(int(policy.act(episode.observation[None])[0]))


def _save_video(policy: Policy, views: Iterator[StepView], path: Path, steps: int | None, saliency: bool) -> None:
    first_view = next(views)
    env = first_view.episode.raw_env
    steps_per_image = math.ceil(MIN_IMAGE_SECONDS / first_view.seconds)

    def generate_images(display: ProgressDisplay) -> Iterator[Image.Image]:
        for step, view in enumerate(itertools.islice(itertools.chain([first_view], views), steps)):
            if step % 50 == 1:
                display.show(f"recording: step {step:,}, score {env.episode_return:,.10g}", step / (steps or math.inf))
            if step % steps_per_image == 0:
                yield draw_dashboard(policy, view, saliency)

    with ProgressDisplay() as display:
        write_video(path, generate_images(display), steps_per_image * first_view.seconds)
    extent = "a full episode" if first_view.episode.done else f"{steps:,} steps"
    log.info(f"Saved {extent}, with a score of {env.episode_return:,.10g}, to {path}")


def _show_in_window(policy: Policy, views: Iterator[StepView], saliency: bool) -> None:
    saliency_hint = "S: saliency    " if len(policy.observation_space.shape) > 1 else ""
    paused = False
    with Window(f"pocketdqn: {policy.config.title}", "use --save FILE.gif or FILE.mp4 instead") as window:
        for view in views:
            while True:
                keys = window.poll_keys()
                paused ^= keys.count("space") % 2 == 1
                saliency ^= keys.count("s") % 2 == 1
                if "right" in keys or "n" in keys:  # advance one step, and pause there
                    paused = True
                    break
                hint = f"Space: {'resume' if paused else 'pause'}    Right: one step    {saliency_hint}Esc: quit"
                window.show(draw_dashboard(policy, view, saliency, hint), view.seconds)
                if not paused:
                    break
