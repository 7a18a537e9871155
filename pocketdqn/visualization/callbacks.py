"""Write plots and videos so that a rendering error never costs a run its training or scores."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Concatenate

from pocketdqn.errors import Failure
from pocketdqn.storage.files import atomic_write
from pocketdqn.training.callbacks import REFRESH_SECONDS
from pocketdqn.training.state import Callback, Timer, TrainingState
from pocketdqn.visualization import plots
from pocketdqn.visualization.video import NotRenderable

log = logging.getLogger(__name__)


class ImageWriter:
    def __init__(self) -> None:
        self.errors: dict[Path, str] = {}

    def write(self, render: Callable[Concatenate[IO[bytes], ...], None], path: Path, *arguments: Any) -> None:
        """Call `render(file, *arguments)`. An error is logged, and kept for `raise_errors`."""
        try:
            with atomic_write(path) as file:
                render(file, *arguments)
            self.errors.pop(path, None)
        except NotRenderable:
            log.info(f"There is no {path.name}, since the environment cannot render in the mode rgb_array.")
        except Exception as error:
            message = str(error) if isinstance(error, Failure) else f"Cannot render {path}: {error!r}."
            if path not in self.errors:
                log.warning(f"{message} Continuing without it.")
            self.errors[path] = message

    def raise_errors(self) -> None:
        if self.errors:
            raise Failure(f"{next(iter(self.errors.values()))} The model and its scores are saved.")


@dataclasses.dataclass
class PlotCallback(Callback):
    run_path: Path
    images: ImageWriter
    timer: Timer = dataclasses.field(default_factory=lambda: Timer(REFRESH_SECONDS))

    def on_round_end(self, state: TrainingState) -> None:
        if self.timer.poll():
            self.on_training_end(state)

    def on_training_end(self, state: TrainingState) -> None:
        self.images.write(plots.plot_rewards, self.run_path / "rewards.png", state)
        self.images.write(plots.plot_losses, self.run_path / "loss.png", state)
