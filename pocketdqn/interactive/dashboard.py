"""Draws one step of an episode: the screen, the agent's observation, and its action values."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from pocketdqn.config.groups import LINEAR, REINFORCE
from pocketdqn.evaluation.episode import EvaluationEpisode
from pocketdqn.evaluation.policy import GreedyQPolicy, Policy
from pocketdqn.learning.recenter import Recenter
from pocketdqn.linear.tracking import State

IMAGE_SIZE = (800, 464)
SCREEN_BOX = (8, 30, 328, 450)  # left, top, right, bottom
OBSERVATION_BOX = (344, 30, 512, 198)
BARS_BOX = (528, 30, 792, 300)
HISTORY_BOX = (344, 326, 792, 436)
# With a distributional head, these two replace HISTORY_BOX.
NARROW_HISTORY_BOX = (344, 326, 612, 436)
DISTRIBUTION_BOX = (620, 326, 792, 436)
QUANTILE_BINS = 43
HISTORY_STEPS = 150
MAX_VECTOR_ROWS = 12
MAX_BARS = 18  # with more actions, only those with the highest values are drawn
BACKGROUND_COLOR = (20, 20, 24)
MUTED_COLOR = (160, 160, 168)
BAR_COLOR = (86, 180, 233)
GREEDY_COLOR = (230, 159, 0)


class StepView(NamedTuple):
    episode: EvaluationEpisode  # at this step, until the next view is generated
    screen: np.ndarray  # RGB
    action_values: np.ndarray
    max_values: list[float]  # the maximum action value at each step so far
    seconds: float  # a step's mean duration in real time


@functools.cache
def _rasterize_text(text: str) -> Image.Image:
    font = ImageFont.load_default(13)
    mask = Image.new("L", (int(font.getlength(text)) + 1, 16))
    ImageDraw.Draw(mask).text((0, 0), text, fill=255, font=font)
    return mask


def draw_text(image: Image.Image, x: float, y: float, text: str, color: tuple[int, ...] = (240, 240, 240)) -> None:
    """Draw `text` from cached masks of words and digits, because rasterizing is slow."""
    for word in text.split(" "):
        for token in word if any(map(str.isdigit, word)) else [word]:
            image.paste(color, (round(x), round(y)), mask := _rasterize_text(token))
            x += mask.width - 0.6
        x += 4


def draw_screen(image: Image.Image, screen: np.ndarray, box: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    """Center `screen` in `box` at an integer zoom if it fits, or else shrunk. Return left, top, width, height."""
    zoom = min((box[2] - box[0]) / screen.shape[1], (box[3] - box[1]) / screen.shape[0])
    size = np.multiply(screen.shape[1::-1], int(zoom) or zoom).astype(int).tolist()
    zoomed = Image.fromarray(screen).resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)
    corner = ((box[0] + box[2] - zoomed.width) // 2, (box[1] + box[3] - zoomed.height) // 2)
    image.paste(zoomed, corner)
    return *corner, *zoomed.size


def draw_dashboard(policy: Policy, view: StepView, saliency: bool = False, hint: str = "") -> Image.Image:
    env = view.episode.raw_env
    observation = view.episode.observation
    config = policy.config.observation
    recenter = Recenter.from_config(policy.config)
    image = Image.new("RGB", IMAGE_SIZE, BACKGROUND_COLOR)
    draw_text(image, 8, 8, f"{policy.config.game}   score {env.episode_return:,.10g}   step {len(view.max_values):,}")
    draw_text(image, OBSERVATION_BOX[0], 442, hint, MUTED_COLOR)
    left, top, width, height = draw_screen(image, view.screen, SCREEN_BOX)
    network_input = recenter(torch.tensor(observation[None]))[0].numpy() if recenter else observation
    _draw_observation(image, network_input, State._fields if policy.config.agent in LINEAR else range(MAX_VECTOR_ROWS))
    if saliency and isinstance(policy, GreedyQPolicy) and observation.ndim > 1:
        blurred = ndimage.gaussian_filter(policy.compute_saliency(observation), 1)
        alpha = (210 * (blurred / max(blurred.max(), 1e-9)) ** 1.5).astype(np.uint8)
        zoom = height / env.screens.shape[1]  # the crop settings count rows of the environment's screens
        crop_rows = (top + round(config.crop_top * zoom), top + height - round(config.crop_bottom * zoom))
        _draw_heatmap(image, alpha, (left, crop_rows[0], left + width, crop_rows[1]))
        if recenter:
            offsets = recenter.find_offsets(torch.tensor(observation[None]))
            alpha = recenter.translate(torch.tensor(alpha[None, None]), offsets, fill=0)[0, 0].numpy()
        _draw_heatmap(image, alpha, OBSERVATION_BOX)
    is_probability = policy.config.agent in REINFORCE
    _draw_bars(image, policy.action_names, view.action_values, is_probability)
    history_box = HISTORY_BOX
    if isinstance(policy, GreedyQPolicy) and policy.config.layers.head != "scalar":
        history_box = NARROW_HISTORY_BOX
        _draw_distribution(image, *policy.compute_distribution(observation, int(view.action_values.argmax())))
    label = "Max probability" if is_probability else "Max Q-value"
    _draw_history(image, view.max_values[-HISTORY_STEPS:], label, history_box)
    return image


def _draw_observation(image: Image.Image, observation: np.ndarray, element_names: Iterable[object]) -> None:
    left, top, right, bottom = OBSERVATION_BOX
    draw_text(image, left, 8, "Observation")
    if observation.ndim == 1:
        for row, (name, value) in enumerate(zip(element_names, observation, strict=False)):
            draw_text(image, left, top + 20 * row, f"{str(name).replace('_', ' ')}: {value:+.3g}", MUTED_COLOR)
        return
    *previous_frames, newest_frame = map(Image.fromarray, observation[-4:])
    image.paste(newest_frame.resize((right - left, bottom - top), Image.Resampling.NEAREST), OBSERVATION_BOX)
    draw_text(image, left, bottom + 6, "Previous frames", MUTED_COLOR)
    for index, frame in enumerate(previous_frames):
        image.paste(frame.resize((54, 54), Image.Resampling.BOX), (left + 57 * index, bottom + 26))


def _draw_heatmap(image: Image.Image, alpha: np.ndarray, box: tuple[int, int, int, int]) -> None:
    mask = Image.fromarray(alpha).resize((box[2] - box[0], box[3] - box[1]), Image.Resampling.BILINEAR)
    image.paste("magenta", box, mask)


def _draw_bars(image: Image.Image, action_names: list[str], values: np.ndarray, is_probability: bool) -> None:
    left, top, right, bottom = BARS_BOX
    draw_text(image, left, 8, "Action probabilities" if is_probability else "Q-values, drawn from the minimum")
    # Differences between Q-values are small relative to their magnitude, so their bars do not start at 0.
    lengths = 90 * (values if is_probability else (values - values.min()) / max(np.ptp(values), 0.1))
    actions = np.sort(np.argsort(-values, stable=True)[:MAX_BARS])
    for row, action in enumerate(actions):
        y = top + row * min(26, (bottom - top) // len(actions))
        color = GREEDY_COLOR if action == values.argmax() else BAR_COLOR
        draw_text(image, left, y, action_names[action].removeprefix("MOVE_"), color)
        ImageDraw.Draw(image).rectangle((left + 116, y + 2, left + 118 + lengths[action], y + 13), color)
        draw_text(image, right - 48, y, f"{values[action]:+.3f}"[:6])


def _draw_distribution(image: Image.Image, returns: np.ndarray, probabilities: np.ndarray) -> None:
    """Draw a histogram. A categorical head has one bar per atom."""
    left, top, right, bottom = DISTRIBUTION_BOX
    is_uniform = np.ptp(probabilities) == 0
    heights, edges = np.histogram(returns, QUANTILE_BINS if is_uniform else len(returns), weights=probabilities)
    draw_text(image, left, top - 20, f"Return: {edges[0]:+.2f} to {edges[-1]:+.2f}")
    ImageDraw.Draw(image).rectangle(DISTRIBUTION_BOX, fill=(44, 44, 50))
    xs = np.linspace(left, right, len(edges))
    for index, height in enumerate(heights / heights.max() * (bottom - top - 4)):
        ImageDraw.Draw(image).rectangle((xs[index], bottom - height, xs[index + 1], bottom), GREEDY_COLOR)


def _draw_history(image: Image.Image, values: list[float], label: str, box: tuple[int, int, int, int]) -> None:
    left, top, right, bottom = box
    draw_text(image, left, top - 20, f"{label}, {HISTORY_STEPS} steps: {min(values):+.2f} to {max(values):+.2f}")
    xs = left + np.arange(len(values)) * (right - left) / (HISTORY_STEPS - 1)
    ys = bottom - 4 - (np.array(values) - min(values)) / max(np.ptp(values), 0.01) * (bottom - top - 8)
    ImageDraw.Draw(image).rectangle(box, fill=(44, 44, 50))
    ImageDraw.Draw(image).line(np.column_stack([xs, ys]).ravel().tolist(), GREEDY_COLOR, width=2)
