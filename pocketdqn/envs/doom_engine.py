"""The ViZDoom engine: a subprocess that must not outlive its owner or leave files behind."""

import contextlib
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pocketdqn.errors import Failure, InputError, import_extra
from pocketdqn.system.signals import isolate_children

TICS_PER_SECOND = 35
MAX_EPISODE_TICS = 30 * 60 * TICS_PER_SECOND  # for scenarios that have no time limit
LAUNCH_SCRIPT = Path(__file__).with_suffix(".sh")


def _import_vizdoom() -> Any:
    if os.name != "posix":
        raise InputError("Doom needs Linux or macOS; on Windows, use WSL.")
    return import_extra("vizdoom", "Doom", extra="doom")


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise ViZDoom's exceptions, which have no common base class, as `Failure`."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("vizdoom"):
            raise
        raise Failure(f"The Doom engine failed: {error}") from None


class DoomEngine:
    """`game` is a headless `vizdoom.DoomGame`. It exits when closed or collected, or when this process dies."""

    @_translate_errors()
    def __init__(self, scenario: str, screen_format: str, resolution: str) -> None:
        vizdoom = _import_vizdoom()
        self.game = game = vizdoom.DoomGame()
        game.load_config(str(Path(vizdoom.scenarios_path, f"{scenario}.cfg")))
        game.set_episode_timeout(game.get_episode_timeout() or MAX_EPISODE_TICS)
        game.set_window_visible(False)
        game.set_screen_format(getattr(vizdoom.ScreenFormat, screen_format))
        game.set_screen_resolution(getattr(vizdoom.ScreenResolution, f"RES_{resolution}"))
        # Decals and particles ignore the seed, which would make replays differ.
        game.set_render_decals(False)
        game.set_render_particles(False)
        self.button_vectors = np.eye(game.get_available_buttons_size()).tolist()  # an action is one button
        self.button_names = [button.name for button in game.get_available_buttons()]

        pipe_reader, pipe_writer = os.pipe()
        self.close = weakref.finalize(self, _stop_engine, game, pipe_writer)
        os.set_inheritable(pipe_reader, True)
        temp_dir = tempfile.mkdtemp(prefix="pocketdqn-doom-")
        os.environ.update(
            POCKETDQN_ENGINE=vizdoom.exe_path, POCKETDQN_TEMP_DIR=temp_dir, POCKETDQN_PIPE=str(pipe_reader)
        )
        # The engine inherits the blocked stop signals, so it keeps running while a stopped run saves its state.
        with isolate_children(), contextlib.ExitStack() as stack:
            stack.callback(os.close, pipe_reader)
            stack.callback(shutil.rmtree, temp_dir, ignore_errors=True)
            # Run a copy: the installed script may lack the executable bit or have CRLF line endings.
            script = Path(temp_dir, LAUNCH_SCRIPT.name)
            script.write_text(LAUNCH_SCRIPT.read_text())
            script.chmod(0o700)
            game.set_vizdoom_path(str(script))
            game.init()
            for shared in Path("/dev/shm").glob(f"ViZDoom*{game.get_instance_id()}"):
                shared.unlink()  # both processes have it mapped, so it is freed when they exit

    @_translate_errors()
    def start_episode(self, seed: int) -> None:
        self.game.set_seed(seed)
        self.game.new_episode()

    @_translate_errors()
    def apply_action(self, action: int, tics: int = 1) -> float:
        """Hold `action` for `tics` and return the reward."""
        return self.game.make_action(self.button_vectors[action], tics)

    def read_palette(self) -> np.ndarray:
        """Return the (256, 3) palette of DOOM_256_COLORS8 from the WAD file."""
        wad = Path(self.game.get_doom_game_path()).read_bytes()
        lump_count, start = struct.unpack_from("<ii", wad, 4)
        offsets = {
            name: offset for offset, _, name in struct.iter_unpack("<ii8s", wad[start : start + 16 * lump_count])
        }
        return np.frombuffer(wad, np.uint8, 256 * 3, offsets[b"PLAYPAL\0"]).reshape(256, 3).copy()


def _stop_engine(game: Any, pipe_writer: int) -> None:
    game.close()
    os.close(pipe_writer)
