"""The exceptions that end a command. Each has an exit status and a message for the user."""

import difflib
import importlib
import signal
from collections.abc import Iterable
from typing import Any


class Failure(Exception):
    """A failure with a known cause."""

    status = 1
    resumable = True  # whether `resume` can continue the run


class InputError(Failure):
    """Invalid input, including a corrupt file."""

    status = 2
    resumable = False


class TrainingError(Failure):
    """Training gave no result and would not on a retry: it diverged, or its budget ended before any update."""

    resumable = False


class Stopped(BaseException):
    """A stop signal arrived."""

    resumable = True

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.status = 128 + signal_number


def format_nearest(text: str, choices: Iterable[str]) -> str:
    """Return the (at most three) `choices` most similar to `text`, separated by commas."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(text.lower(), by_lower_case, cutoff=0.6)
    matches = matches or difflib.get_close_matches(text.lower(), by_lower_case, cutoff=0)
    return ", ".join(by_lower_case[match] for match in matches)


def import_extra(module: str, feature: str, extra: str, package: str | None = None) -> Any:
    """Import the optional dependency that `feature` needs, or raise InputError with the install command."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = package or module
        raise InputError(
            f"{feature} needs {package}; install it with `pip install {package}` "
            f"(the `{extra}` extra: `pip install '.[{extra}]'`)."
        ) from None
