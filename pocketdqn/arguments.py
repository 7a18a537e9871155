"""The command line: a flag for each setting, and an exit status for each outcome. This must not import torch."""

import argparse
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Protocol

from rich.columns import Columns
from rich.console import Console

from pocketdqn import __version__
from pocketdqn.config import parsers
from pocketdqn.config.custom import suggest_flag
from pocketdqn.config.games import GAMES
from pocketdqn.config.groups import SETTINGS, STICKY_PROBABILITY, Setting, format_flag
from pocketdqn.errors import Failure, InputError, Stopped
from pocketdqn.system.console import guard_output
from pocketdqn.system.signals import StopSignals

COMMANDS = {
    "evaluate": "evaluate a run's model again, without changing any file",
    "resume": "continue a run; a larger --steps extends a finished one",
    "watch": "show a run's agent playing, with its input and Q-values",
    "play": "play with the keyboard, under the evaluation protocol",
    "study": "train every combination of the given values, then report on them",
    "report": "compare runs in one HTML page",
    "export": "write a run's network to a .pt2 or .onnx file that runs without pocketdqn",
    "games": "list the games",
}
NAME_SETTINGS = {"game", "network", "agent", "recipe"}  # `study` also takes these in the plural, and comma-separated
CONFIG_HELP = "read settings from a TOML file or a run's config.json; flags override them"
FLAG_ALIASES = {"trace_decay": ["--lambda"]}


class SettingSource(Protocol):
    """What the parser needs of a `Project`."""

    @property
    def is_installed(self) -> bool: ...

    @property
    def settings(self) -> dict[str, Setting]: ...

    def get_values(self, flags: Mapping[str, Any]) -> dict[str, Any]: ...


def print_games() -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(Columns(GAMES, column_first=True) if console.is_terminal else "\n".join(GAMES))


def run_guarded(command: Callable[[StopSignals], object]) -> int:
    """Run `command`, print the cause of any known failure, and return the exit status."""
    try:
        with StopSignals().install() as signals:
            command(signals)
    except (Failure, Stopped) as error:
        with guard_output():
            print(error, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return error.status
    except OSError as error:
        with guard_output():
            print(f"{error.filename or 'System error'}: {error.strerror or error}.", file=sys.stderr)
        return 1
    return 0


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        options |= {"argument_default": argparse.SUPPRESS, "allow_abbrev": False, "suggest_on_error": True}
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown arguments here, where the flags of the subcommand are known."""
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("-"):
            suggestion = suggest_flag(unknown[0].split("=")[0], self._option_string_actions)
            self.error(f"{unknown[0]!r} is not a flag here; {suggestion}")
        if unknown:
            self.error(f"{unknown[0]!r} is not a flag here; put quotes around a value with spaces")
        return namespace, unknown


def parse_arguments(project: SettingSource, arguments: list[str]) -> dict[str, Any]:
    """Return the options by name, with `command` unless the command is to train."""
    program = "pocketdqn" if project.is_installed else "python main.py"
    parser = _ArgumentParser(prog=program, usage="%(prog)s [flags]\n       %(prog)s COMMAND ...")
    parser.description = "Without a command: train an agent, evaluate it, and write a run directory."
    has_command = bool(arguments) and not arguments[0].startswith("-")
    flags = [argument for argument in arguments if argument not in ("-h", "--help")]
    if has_command or flags != arguments:
        commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", prog=program)
        for command, help in COMMANDS.items():
            _add_command_arguments(commands.add_parser(command, help=help, description=help), command, project.settings)
    if has_command:
        arguments = [arguments[0].lower(), *arguments[1:]]
    else:
        values = {}
        if flags != arguments:
            options = parse_arguments(project, flags)
            values = project.get_values({name: options[name] for name in options if name != "out"})
        parser.epilog = "Brackets hold the values that this command would use; docs/recipes.md has every recipe's."
        parser.add_argument("--out", type=_make_type(parsers.parse_path), help="run directory (default: in results/)")
        parser.add_argument("--config", metavar="FILE", type=_make_type(parsers.parse_path), help=CONFIG_HELP)
        parser.add_argument("--version", action="version", version=f"pocketdqn {__version__}")
        _add_setting_groups(
            parser,
            project.settings,
            lambda group, name, setting: _add_setting(group, name, value=values.get(name), setting=setting),
        )
    options = vars(parser.parse_args(arguments))
    for name in NAME_SETTINGS & options.keys() if options.get("command") == "study" else ():
        options[name] = [part for text in options[name] for part in text.split(",") if part.strip()] or [""]
    return options


def _add_command_arguments(parser: argparse.ArgumentParser, command: str, settings: dict[str, Setting]) -> None:
    add = parser.add_argument
    add_path = functools.partial(add, type=_make_type(parsers.parse_path))
    if command in ("evaluate", "resume", "watch", "export"):
        add_path("run", metavar="RUN", help="a run directory, or its model.pt")
    if command in ("watch", "play"):
        help = f"probability per frame that the previous action repeats; {STICKY_PROBABILITY} without a value"
        add(
            "--sticky",
            nargs="?",
            const=STICKY_PROBABILITY,
            type=_make_type(SETTINGS["sticky"].parse),
            metavar="X",
            help=help,
        )
    match command:
        case "evaluate":
            for name in ("evaluation_games", "evaluation_epsilon", "seed", "device"):
                _add_setting(parser, name)
        case "resume":
            _add_setting(parser, "steps")
        case "watch":
            add_path("--save", metavar="FILE", help="write one episode to a .gif or .mp4 instead of opening a window")
            add("--saliency", action="store_true", help="highlight the pixels to which the top Q-value is sensitive")
            _add_setting(parser, "steps", "stop after this many steps")
            _add_setting(parser, "seed", "selects the episode, which starts with 1 + seed % 30 no-op frames", 0)
        case "export":
            add_path("--out", metavar="FILE", required=True, help="a new .pt2 or .onnx file")
        case "play":
            _add_setting(parser, "game")
            _add_setting(parser, "evaluation_games", "stop after this many episodes")
            add("--name", type=_make_type(parsers.parse_label), help="your name in the report [you]")
            add_path("--out", help="directory for your scores (default: results/<game>-human-<name>)")
        case "report":
            add_path("directories", metavar="DIR", nargs="+", help="run directories, or directories that hold them")
            add_path("--out", metavar="FILE", help="default: report.html, in DIR if that is single and unpublished")
        case "study":
            parser.epilog = "Every setting takes several values, such as `--n-step 1 3 5` or `--double on off`."
            parser.epilog += " `--games atari100k` selects the 26 games of that benchmark."
            add_path("--out", metavar="DIR", required=True, help="directory for the runs and the report")
            add("--seeds", metavar="K", type=_make_type(parsers.make_int_parser(1, 1000)), help="from --seed or 0 [3]")
            add("--ray", metavar="ADDRESS", help="train on this Ray cluster, such as ray://host:10001")
            add_path("--config", metavar="FILE", help=CONFIG_HELP)
            _add_setting_groups(parser, settings, _add_setting_list)


def _add_setting_groups(
    parser: argparse.ArgumentParser, settings: dict[str, Setting], add_setting: Callable[..., None]
) -> None:
    get_group = functools.cache(lambda name: parser.add_argument_group(name or "agent"))
    for name, setting in settings.items():
        add_setting(get_group(setting.group), name, setting)


def _add_setting(parser: Any, name: str, help: str = "", value: Any = None, setting: Setting | None = None) -> None:
    setting = setting or SETTINGS[name]
    flags = [format_flag(name), *FLAG_ALIASES.get(name, ())]
    help = (help or setting.help).replace("%", "%%")
    if value is not None:
        help += f" [{value:,.10g}]" if type(value) in (int, float) else f" [{value}]".replace("%", "%%")
    if setting.parse is parsers.parse_bool:
        parser.add_argument(*flags, action=argparse.BooleanOptionalAction, help=help)
    else:
        parser.add_argument(*flags, type=_make_setting_type(name, setting), metavar="X", help=help)


def _add_setting_list(parser: Any, name: str, setting: Setting) -> None:
    flags = [format_flag(name), *FLAG_ALIASES.get(name, ())]
    add = functools.partial(parser.add_argument, *flags, help=setting.help)
    if name in NAME_SETTINGS:
        add(f"--{name}s", nargs="+", metavar="X")
    elif setting.parse is parsers.parse_bool:
        add(nargs="*", type=_make_setting_type(name, setting), metavar="on|off", action=_StoreOrTrue)
        parser.add_argument(format_flag(f"no_{name}"), dest=name, action="store_const", const=[False])
    else:
        add(nargs="+", type=_make_setting_type(name, setting), metavar="X")


class _StoreOrTrue(argparse.Action):
    def __call__(self, _parser: Any, namespace: Any, values: Any, _flag: Any = None) -> None:
        setattr(namespace, self.dest, values or [True])


def _make_setting_type(name: str, setting: Setting) -> Callable[[str], Any]:
    """A game stays as typed, since a Gymnasium id implies other settings."""
    if name == "game":
        return str
    return _make_type(lambda text: None if setting.optional and text == "None" else setting.parse(text))


def _make_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse_argument(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_argument
