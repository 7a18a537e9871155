"""A window that shows images in real time, and reads the keyboard."""

import contextlib
import os
import time

from PIL import Image

from pocketdqn.errors import InputError, import_extra
from pocketdqn.system.console import quiet_pygame

HEADLESS_DRIVERS = ("offscreen", "dummy")  # SDL falls back to these when there is no display
QUIT_KEYS = ("escape", "q")


class WindowClosed(Exception):
    """The user closed the window or pressed one of QUIT_KEYS. A Window's `with` block suppresses it."""


class Window(contextlib.AbstractContextManager["Window"]):
    def __init__(self, title: str, headless_hint: str) -> None:
        quiet_pygame()
        self._pygame = import_extra("pygame", "A window", extra="watch", package="pygame-ce")
        driver = None
        with contextlib.suppress(self._pygame.error):
            self._pygame.display.init()
            driver = self._pygame.display.get_driver()
        if driver is None or (driver in HEADLESS_DRIVERS and driver != os.environ.get("SDL_VIDEODRIVER")):
            self._pygame.quit()
            raise InputError(f"There is no display to open a window on; {headless_hint}.")
        self._pygame.display.set_caption(title)
        self.held_keys: set[str] = set()
        self._next_flip_time = 0.0

    def __exit__(self, exception_type: type | None, *_: object) -> bool:
        self._pygame.quit()
        return exception_type is WindowClosed

    def show(self, image: Image.Image, seconds: float) -> None:
        """Wait until the previous image's duration has elapsed, then show `image` for `seconds`."""
        pygame = self._pygame
        surface = pygame.display.get_surface() or pygame.display.set_mode(image.size, pygame.RESIZABLE)
        source = pygame.image.frombytes(image.tobytes(), image.size, "RGB")
        target_rect = source.get_rect().fit(surface.get_rect())
        surface.fill("black")
        surface.blit(pygame.transform.scale(source, target_rect.size), target_rect)
        time.sleep(max(0, self._next_flip_time - time.monotonic()))
        pygame.display.flip()
        self._next_flip_time = max(self._next_flip_time + seconds, time.monotonic())

    def poll_keys(self) -> list[str]:
        """Return the names of the keys pressed since the last call, and update `held_keys`."""
        keys = []
        for event in self._pygame.event.get():
            if event.type == self._pygame.KEYDOWN:
                keys.append(self._pygame.key.name(event.key))
                self.held_keys.add(keys[-1])
            elif event.type == self._pygame.KEYUP:
                self.held_keys.discard(self._pygame.key.name(event.key))
            if event.type == self._pygame.QUIT or self.held_keys.intersection(QUIT_KEYS):
                raise WindowClosed
        return keys
