"""A streaming GIF writer. Pillow's `save` and imageio keep every frame in memory: 6 GB for the longest episode."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image

from pocketdqn.envs.family import TRANSPARENT_INDEX, Renderer
from pocketdqn.envs.gym_adapter import GymRenderer
from pocketdqn.evaluation.episode import EpisodeRecord, EvaluationEpisode
from pocketdqn.evaluation.policy import Policy

GIF_WIDTH = 320  # narrower screens are enlarged by an integer factor
FRAME_BOUNDARY = b"\x00\x21\xf9\x04\x05"  # a block terminator, then the graphic control extension that we write


class NotRenderable(Exception):
    """The environment has neither the render mode rgb_array nor image observations."""


def replay_actions(renderer: Renderer, actions: Iterable[int], actions_per_screen: int = 1) -> Iterator[np.ndarray]:
    """Yield a screen of palette indices after every `actions_per_screen` actions, and after the last."""
    for batch in itertools.batched(actions, actions_per_screen, strict=False):
        for action in batch:
            renderer.apply_action(action)
        yield renderer.render_screen()


def write_episode_gif(file: IO[bytes], policy: Policy, record: EpisodeRecord) -> None:
    family = policy.env_spec.family
    with contextlib.closing(EvaluationEpisode(policy.env_spec, record.spec)) as episode:
        if not (renderer := family.make_renderer(episode.raw_env)):
            raise NotRenderable
        actions = _play_episode(policy, episode) if isinstance(renderer, GymRenderer) else record.action_history
        with contextlib.closing(renderer):
            screens = replay_actions(renderer, actions, family.frames_per_gif_image)
            zoom = max(1, GIF_WIDTH // renderer.render_screen().shape[1])
            write_gif(file, screens, renderer.palette, family.frames_per_gif_image / renderer.frames_per_second, zoom)


def _play_episode(policy: Policy, episode: EvaluationEpisode) -> Iterator[int]:
    while not episode.done:
        episode.step(action := policy.predict(episode.observation))
        yield action


def write_gif(
    file: IO[bytes], screens: Iterable[np.ndarray], palette: np.ndarray, frame_seconds: float, zoom: int = 1
) -> None:
    """Write each screen's changed pixels as one frame. `palette` may be filled in while `screens` is consumed."""
    previous = None
    for index, screen in enumerate(screens):
        if previous is None:
            file.write(_encode_header(screen, palette, zoom))
            previous = np.full_like(screen, TRANSPARENT_INDEX)
        changed = screen != previous
        changed[0, 0] |= not changed.any()  # a frame needs at least one pixel
        rows, columns = (np.flatnonzero(changed.any(axis=axis)) for axis in (1, 0))
        box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        patch = _zoom_image(np.where(changed[box], screen[box], TRANSPARENT_INDEX), zoom)
        # GIF durations are in centiseconds. Rounding the timestamps instead of the durations avoids drift.
        centiseconds = round(100 * frame_seconds * (index + 1)) - round(100 * frame_seconds * index)
        options = {"duration": 10 * centiseconds, "transparency": TRANSPARENT_INDEX, "disposal": 1}
        chunks = GifImagePlugin.getdata(patch, (int(columns[0]) * zoom, int(rows[0]) * zoom), **options)
        file.writelines(chunks)
        chunks.clear()  # the list is a class attribute, which only the garbage collector would free
        previous = screen
    assert previous is not None, "an episode has at least one frame"
    file.write(b";")
    file.seek(0)
    file.write(_encode_header(previous, palette, zoom))  # again, with the complete palette


def truncate_gif(gif: bytes, max_bytes: int) -> bytes:
    """Cut a GIF from `write_gif` at the last frame boundary within `max_bytes`, keeping at least one frame."""
    second_frame = gif.find(FRAME_BOUNDARY, gif.find(FRAME_BOUNDARY) + 1)
    end = max(second_frame, gif.rfind(FRAME_BOUNDARY, 0, max_bytes))
    return gif if len(gif) <= max_bytes or second_frame < 0 else gif[: end + 1] + b";"


def _zoom_image(pixels: np.ndarray, zoom: int) -> Image.Image:
    image = Image.fromarray(pixels)
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def _encode_header(screen: np.ndarray, palette: np.ndarray, zoom: int) -> bytes:
    image = _zoom_image(screen, zoom)
    image.putpalette(palette.tobytes())
    return b"".join(GifImagePlugin.getheader(image, info={"loop": 0})[0])
