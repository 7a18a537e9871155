"""`watch` and `play`, with video files and with real windows on a virtual display."""

import dataclasses
import itertools
import os
import subprocess
import time
from pathlib import Path
from unittest import mock

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from helpers import SMOKE_TEST_ARGS, read_directory, read_json, skip_unless_installed, wait_until, write_replay_gif
from PIL import Image, ImageGrab, ImageSequence

import main
from pocketdqn.config.groups import EnvConfig
from pocketdqn.envs.atari import load_emulator
from pocketdqn.envs.registry import get_env_family
from pocketdqn.evaluation.episode import EnvSpec, EpisodeSpec, EvaluationEpisode
from pocketdqn.interactive import dashboard, watch
from pocketdqn.interactive.play import select_action
from pocketdqn.trunk import list_trunks

needs_display = skip_unless_installed("Xvfb", "xdotool")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    view = {"game": "Breakout", "follow": "sideways", "follow_grey": 110, "actions": "NOOP,RIGHT,LEFT"}
    with mock.patch("matplotlib.figure.Figure.savefig"):
        return main.lab.train(envs=2, steps=600, warmup_steps=200, evaluation_games=1, out=directory, **view)


class Desktop:
    def __init__(self, display):
        self.environment = os.environ | {"DISPLAY": display, "SDL_VIDEODRIVER": "x11"}

    def run_xdotool(self, *arguments):
        subprocess.run(["xdotool", *arguments], env=self.environment, check=True)

    def focus_window(self):
        wait_until(lambda: self.capture_screen().any(), timeout=40)
        self.run_xdotool("mousemove", "450", "350")  # without a window manager, keyboard focus follows the pointer

    def capture_screen(self):
        return np.asarray(ImageGrab.grab(xdisplay=self.environment["DISPLAY"]))

    def press_and_capture(self, key):
        """Press `key`, and return the screen once it has changed and then become static."""
        previous_screen = self.capture_screen()
        self.run_xdotool("key", key)
        wait_until(lambda: not np.array_equal(previous_screen, self.capture_screen()), timeout=20)
        wait_until(self.is_static, timeout=20)
        return self.capture_screen()

    def is_static(self):
        previous_screen = self.capture_screen()
        time.sleep(0.5)
        return np.array_equal(previous_screen, self.capture_screen())


@pytest.fixture
def desktop():
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset", "-screen", "0", "900x700x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        yield Desktop(f":{server.stdout.readline().strip()}")
        server.terminate()


def match_color(image, color):
    return (np.asarray(image)[..., :3] == color).all(axis=-1)


def read_durations(path):
    with Image.open(path) as gif:
        return [image.info["duration"] for image in ImageSequence.Iterator(gif)]


def advance_to_step(policy, step, seed=0, sticky=0):
    return next(itertools.islice(watch.generate_views(policy, seed, sticky), step, None))


def assert_matches_emulator(view):
    """Compare the pixels that are equal in the last two frames, on which flicker removal has no effect."""
    env = view.episode.raw_env
    unchanged = np.equal(*env.screens)
    assert np.array_equal(view.screen[unchanged], env.emulator.getScreenRGB()[unchanged])


def test_watch_reproduces_evaluation_episode(run):
    for view in watch.generate_views(run.player(), seed=0, sticky=0):
        assert_matches_emulator(view)
    assert list(view.episode.raw_env.action_history) == read_json(run.path, "evaluation_moves.json")["actions"]


def test_dashboard_shows_screen(run):
    policy = run.player()
    view = advance_to_step(policy, 20)
    image = dashboard.draw_dashboard(policy, view)
    assert np.array_equal(np.asarray(image.crop(dashboard.SCREEN_BOX))[::2, ::2], view.screen)


def test_dashboard_shows_recentered_network_input(run):
    policy = run.player()
    view = advance_to_step(policy, 20)
    image = dashboard.draw_dashboard(policy, view)
    expected = policy.network.trunk[0].recenter(torch.tensor(view.episode.observation[None]))
    assert np.array_equal(np.asarray(image.crop(dashboard.OBSERVATION_BOX))[::2, ::2, 0], expected[0, -1])


def test_dashboard_draws_one_bar_per_policy_action(run):
    policy = run.player()
    view = advance_to_step(policy, 0)._replace(action_values=np.float32([1.0, 1.5, 3.0]))
    bars = dashboard.draw_dashboard(policy, view).crop((dashboard.BARS_BOX[0] + 116, *dashboard.BARS_BOX[1:]))
    assert policy.action_names == ["NOOP", "RIGHT", "LEFT"]
    assert match_color(bars, dashboard.BAR_COLOR).sum(axis=1)[8:104:26].tolist() == [3, 25, 0, 0]
    assert match_color(bars, dashboard.GREEDY_COLOR).sum(axis=1)[8:104:26].tolist() == [0, 0, 93, 0]


def test_saliency_matches_finite_differences(run, real_states):
    policy = run.player()
    state = real_states["Breakout"][3]
    saliency = policy.compute_saliency(state)
    row, column = np.unravel_index(saliency.argmax(), saliency.shape)
    perturbations = np.zeros((4, *state.shape), np.float32)
    perturbations[range(4), range(4), row, column] = 0.5
    for trunk in list_trunks(policy.network):
        trunk.use_sparse_kernels = False
    upper_values = policy.network(torch.from_numpy(state + perturbations)).detach().numpy().max(axis=1)
    lower_values = policy.network(torch.from_numpy(state - perturbations)).detach().numpy().max(axis=1)
    assert saliency.max() == pytest.approx(np.abs(upper_values - lower_values).sum(), rel=0.1)


def test_watch_saves_gif_in_real_time(run_cli, run):
    run_cli("watch", run.path, "--save", "a.GIF", "--steps", 30)
    assert len(read_durations("a.GIF")) == 30
    assert sum(read_durations("a.GIF")) == 2000
    assert Image.open("a.GIF").size == dashboard.IMAGE_SIZE


def test_watch_saves_mp4_in_real_time(run_cli, run):
    assert not run_cli("watch", run.path, "--save", "b: c.mp4", "--steps", 30, "--saliency").err
    assert imageio_ffmpeg.count_frames_and_secs(Path("b: c.mp4").absolute()) == pytest.approx((30, 2), abs=0.1)


@pytest.mark.parametrize("filename", ["a.gif", "a.mp4"])
def test_watch_writes_only_the_video(run_cli, run, filename):
    files_before = read_directory(run.path)
    run_cli("watch", run.path, "--save", filename, "--steps", 2)
    assert read_directory(run.path) == files_before
    assert os.listdir() == [filename]


@pytest.mark.parametrize(
    ("flags", "refused_flag"),
    [(("--agent", "reinforce"), "--saliency"), (("--game", "DoomBasic", "--network", "batchnorm"), "--sticky")],
)
def test_watch_supports_linear_agent_and_doom(run_cli, flags, refused_flag):
    run_cli(*SMOKE_TEST_ARGS, *flags, "--steps", 240, "--out", "run")
    run_cli("watch", "run", "--save", "a.gif", "--steps", 5)
    assert Image.open("a.gif").n_frames == 5
    assert run_cli("watch", "run", "--saliency", "--sticky", 0.25, status=2).err.startswith(refused_flag)


@pytest.mark.parametrize("filename", ["a.gif", "a.mp4"])
def test_watch_replaces_its_own_video(run_cli, run, filename):
    run_cli("watch", run.path, "--save", filename, "--steps", 2)
    first_size = Path(filename).stat().st_size
    run_cli("watch", run.path, "--save", filename, "--steps", 10)
    assert Path(filename).stat().st_size > first_size


@pytest.mark.parametrize("filename", ["a.gif", "a.mp4"])
@pytest.mark.parametrize("content", [b"", b"GIF89a" * 100], ids=["empty", "data"])
def test_watch_refuses_other_existing_file(run_cli, run, filename, content):
    Path(filename).write_bytes(content)
    assert "not written by `watch`" in run_cli("watch", run.path, "--save", filename, status=2).err
    assert Path(filename).read_bytes() == content


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("filename", ["a.gif", "a.mp4"])
@pytest.mark.parametrize("step_count", [2, 60])
def test_watch_reports_full_disk(run_cli, run, filename, step_count):
    Path(f"{filename}.partial").symlink_to("/dev/full")
    assert "No space left" in run_cli("watch", run.path, "--save", filename, "--steps", step_count, status=1).err
    assert not os.listdir()


@pytest.mark.parametrize(("frame_skip", "expected_image_count"), [(1, 6), (6, 12)])
def test_watch_uses_agent_frame_skip_in_real_time(run, frame_skip, expected_image_count):
    policy = run.player()
    policy.env_spec = dataclasses.replace(policy.env_spec, config=EnvConfig(frame_skip=frame_skip))
    frame_counts = [len(advance_to_step(policy, step).episode.raw_env.action_history) for step in (0, 11)]
    watch.watch_policy(policy, Path("a.gif"), sticky=0, steps=12)
    assert frame_counts[1] - frame_counts[0] == 11 * frame_skip
    assert len(read_durations("a.gif")) == expected_image_count
    assert sum(read_durations("a.gif")) == 200 * frame_skip


def test_watch_renders_sticky_episode_from_its_power_on_state():
    policy = mock.Mock(env_spec=EnvSpec("Assault"), act=lambda _: [0], values=lambda _: np.zeros((1, 7)))
    assert_matches_emulator(advance_to_step(policy, 100, seed=1, sticky=0.25))


@pytest.mark.parametrize(("game", "flicker_period"), [("Asteroids", 2), ("Pacman", 4)])
@pytest.mark.parametrize("output", ["dashboard", "gif"])
def test_flickering_sprites_are_visible(game, flicker_period, output):
    actions = bytes(600)
    emulator = load_emulator(game, 0, EnvConfig())
    frames = []
    for action in actions:
        emulator.act(action)
        frames.append(emulator.getScreenRGB())
    if output == "dashboard":
        episode = EvaluationEpisode(EnvSpec(game), EpisodeSpec(0, 0))
        episode.raw_env.action_history = actions
        screen = episode.render_rgb()
    else:
        with open("a.gif", "wb") as file:
            write_replay_gif(file, game, 0, actions)
        with Image.open("a.gif") as gif:
            gif.seek(gif.n_frames - 1)
            screen = np.asarray(gif.convert("RGB"))[::2, ::2]
    background = np.median(screen, axis=(0, 1))
    foreground = ~match_color(frames[-flicker_period:], background)
    assert foreground.any(axis=0).sum() > foreground[-1].sum()
    assert np.array_equal(~match_color(screen, background), foreground.any(axis=0))


@pytest.mark.parametrize(("game", "expected_fps"), [("Pacman", 50), ("AirRaid", 50), ("JourneyEscape", 60)])
def test_video_frame_rate_matches_display_format(game, expected_fps):
    with open("a.gif", "wb") as file:
        write_replay_gif(file, game, 0, bytes(30))
    assert sum(read_durations("a.gif")) == 30_000 / expected_fps
    assert EvaluationEpisode(EnvSpec(game), EpisodeSpec(0, 0)).renderer.frames_per_second == expected_fps


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["watch", "RUN", "--save", "a.avi"], ".gif or .mp4"),
        (["watch", "RUN", "--save", "no/a.gif"], "existing directory"),
        (["play", "--name", " "], "name"),
        (["play", "--out", "RUN"], "holds files other than"),
        (["play", "--evaluation-games", "0"], "1 or more"),
        (["play", "--game", "DoomBasic", "--sticky"], "only for Atari"),
    ],
)
def test_invalid_arguments_exit_2(run_cli, run, arguments, expected_message):
    arguments = [run.path if argument == "RUN" else argument for argument in arguments]
    assert expected_message in run_cli(*arguments, status=2).err
    assert not os.listdir()


def test_missing_display_exits_2_with_one_line(run, start_process):
    headless = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and "SDL" not in name}
    for process in [start_process("watch", run.path, env=headless), start_process("play", env=headless)]:
        (line,) = process.communicate(timeout=60)[1].splitlines()
        assert process.returncode == 2
        assert "no display" in line
        assert "--save" in line
    assert not os.listdir()


@needs_display
def test_watch_window_responds_to_keys(run, desktop, start_process):
    process = start_process("watch", run.path, env=desktop.environment)
    desktop.focus_window()
    assert not desktop.is_static()
    paused_screen = desktop.press_and_capture("space")
    assert match_color(paused_screen, dashboard.GREEDY_COLOR).any()
    stepped_screen = desktop.press_and_capture("Right")
    saliency_screen = desktop.press_and_capture("s")
    assert (saliency_screen[..., 2].astype(int) - stepped_screen[..., 2]).max() > 50
    assert np.array_equal(desktop.press_and_capture("s"), stepped_screen)
    desktop.run_xdotool("key", "space")
    wait_until(lambda: not desktop.is_static(), timeout=20)
    desktop.run_xdotool("key", "Escape")
    assert process.communicate(timeout=20)[1] == ""
    assert process.returncode == 0


@needs_display
def test_human_score_appears_in_report(run, desktop, start_process, run_cli):
    process = start_process("play", "--game", "breakout", "--name", "Ada L.", env=desktop.environment)
    desktop.focus_window()
    assert desktop.is_static()  # until Enter is pressed

    def find_paddle_x():
        return np.flatnonzero(match_color(desktop.capture_screen(), (200, 72, 72))[-150:].any(axis=0)).min()

    initial_x = find_paddle_x()
    desktop.run_xdotool("keydown", "Left", "key", "Return")
    wait_until(lambda: find_paddle_x() < initial_x - 150, timeout=20)
    scores_path = Path("results/breakout-human-ada-l/human.json")
    wait_until(scores_path.exists)
    desktop.run_xdotool("keyup", "Left", "key", "Return", "sleep", "0.3", "key", "Escape")  # quits in mid-episode
    out, err = process.communicate(timeout=20)
    (score,) = read_json(scores_path)["evaluation"]
    assert process.returncode == 0
    assert err == ""
    assert f"You scored {score}" in out
    run_cli("report", "results", run.path)
    assert f"Ada L. (a person, 1 game) | {score}.0" in Path("report-files/scores.md").read_text()


@pytest.mark.parametrize(
    ("game", "keys", "expected_action"),
    [
        ("Boxing", "", "NOOP"),
        ("Boxing", "up left space", "UPLEFTFIRE"),
        ("Breakout", "left space", "LEFT"),
        ("Breakout", "up x", "NOOP"),
        ("Pong", "up space", "RIGHTFIRE"),
        ("DoomBasic", "left", "MOVE_LEFT"),
        ("DoomBasic", "left space", "ATTACK"),
        ("DoomBasic", "up", None),
    ],
)
def test_select_action_maps_keys_to_available_action(game, keys, expected_action):
    names = ["MOVE_LEFT", "MOVE_RIGHT", "ATTACK"]
    if game != "DoomBasic":
        names = get_env_family(game).make_env(0, EnvConfig()).action_names
    assert select_action(game, set(keys.split()), names) == (expected_action and names.index(expected_action))
