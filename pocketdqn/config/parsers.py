"""Parsers for typed values. Each takes a string, and raises ValueError with a hint."""

import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

from pocketdqn.errors import format_nearest

NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)([km]?)")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}((,\d{3})+|(\s\d{3})+)(\.\d+)?[km]?")
MULTIPLIERS = {"": 1, "k": 1_000, "m": 1_000_000}


def _parse_decimal(text: str, low: float, high: float) -> Decimal:
    plain = text.strip().lower().replace("_", "")
    if THOUSANDS.fullmatch(plain):
        plain = re.sub(r"[,\s]", "", plain)
    match = NUMBER.fullmatch(plain)
    if not match:
        raise ValueError(f"{text!r} is not a number; write it like 0.25, 250000, 250,000, 250k or 2.5e5")
    value = Decimal(match[1]) * MULTIPLIERS[match[2]]
    if not low <= float(value) <= high:
        raise ValueError(f"{text} is out of range; use a value from {low:,} to {high:,}")
    return value


def make_int_parser(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text.strip()):
            raise ValueError(f"{text} could be a fraction or thousands; write it without the dot")
        value = _parse_decimal(text, low, high)
        if value != int(value):
            raise ValueError(f"{text} is not a whole number")
        return int(value)

    return parse


def make_float_parser(low: float, high: float) -> Callable[[str], float]:
    return lambda text: float(_parse_decimal(text, low, high))


def make_choice_parser(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (name := text.strip().lower()) not in choices:
            nearest = format_nearest(name, choices).split(",")[0]
            raise ValueError(f"{text!r} is unknown; the nearest is {nearest}, out of {', '.join(choices)}")
        return name

    return parse


def parse_bool(text: str) -> bool:
    return make_choice_parser("on", "off", "true", "false", "yes", "no")(text) in ("on", "true", "yes")


def parse_action_names(text: str) -> str:
    names = re.findall(r"\w+", text.upper())
    if names != ["ALL"] and not 2 <= len(names) == len(set(names)):
        raise ValueError("give all, or two or more different actions with commas between, such as NOOP,RIGHT,LEFT")
    return "all" if names == ["ALL"] else ",".join(names)


def parse_label(text: str) -> str:
    if not (label := " ".join(text.split())) or len(label) > 60 or not label.isprintable():
        raise ValueError("a name takes 1 to 60 printable characters")
    return label


def parse_path(text: str) -> Path:
    if not text.strip():
        raise ValueError("the path is empty")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"{text} starts with the home directory of an unknown user") from None
