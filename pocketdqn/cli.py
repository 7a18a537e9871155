"""The command line's front end: from arguments to a function of `api`."""

import sys

from pocketdqn import api
from pocketdqn.arguments import parse_arguments, print_games, run_guarded
from pocketdqn.system.signals import StopSignals
from pocketdqn.training.project import Project


def run_command(project: Project, arguments: list[str] | None) -> int:
    """Return the exit status."""

    def dispatch(signals: StopSignals) -> None:
        options = parse_arguments(project, sys.argv[1:] if arguments is None else arguments)
        command = options.pop("command", None) or "train"
        if command == "games":
            print_games()
        elif command in ("train", "resume", "study"):
            getattr(api, command)(project, signals, **options)
        else:
            getattr(api, command)(project, **options)

    return run_guarded(dispatch)
