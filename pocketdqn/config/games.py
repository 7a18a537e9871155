"""Map a game as typed to its canonical name (`SpaceInvaders`) and its ROM or scenario."""

import re

import gymnasium as gym
from ale_py import roms

from pocketdqn.errors import format_nearest

TWO_PLAYERS_ONLY = ("Combat", "Joust", "MazeCraze", "Warlords")
# These do not proceed until FIRE is pressed. `benchmarks/auto_fire.py` generates the list.
WAITS_FOR_FIRE = ("Breakout", "DonkeyKong", "Tennis", "YarsRevenge")
ROMS = {rom.title().replace("_", ""): rom for rom in sorted(roms.get_all_rom_ids())}
ATARI_GAMES = [name for name in ROMS if name not in TWO_PLAYERS_ONLY]
# ViZDoom's single-player scenarios that have few buttons and are playable from pixels.
SCENARIOS = {
    "Doom" + scenario.title().replace("_", ""): scenario
    for scenario in (
        *("basic", "deadly_corridor", "defend_the_center", "defend_the_line", "health_gathering"),
        *("health_gathering_supreme", "my_way_home", "predict_position", "rocket_basic", "simpler_basic", "take_cover"),
    )
}
GAMES = [*ATARI_GAMES, *SCENARIOS]
ATARI_100K_GAMES = (  # Kaiser et al. 2020
    *("Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout", "ChopperCommand"),
    *("CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero", "Jamesbond", "Kangaroo", "Krull"),
    *("KungFuMaster", "MsPacman", "Pong", "PrivateEye", "Qbert", "RoadRunner", "Seaquest", "UpNDown"),
)
SUITES = {"atari100k": ATARI_100K_GAMES}  # names that `study` takes in place of a list of games

GYMNASIUM_ID = re.compile(
    r"(?:ale_py:)?(?:ale/)?(?P<title>.*?)(?:(?P<kind>noframeskip|deterministic)?-v(?P<version>\d+))?", re.S
)
EXTERNAL_GAME = re.compile(r"[A-Za-z_][\w.]*:[\w./-]+|[\w./-]+-v\d+", re.ASCII)
_BY_LETTERS = {name.lower(): name for name in ROMS} | {"montezumasrevenge": "MontezumaRevenge", "upanddown": "UpNDown"}

_BY_DOOM_LETTERS = {name.lower().removeprefix("doom").replace("the", ""): name for name in SCENARIOS}


def _find_scenario(letters: str) -> str | None:
    """Accept `vizdoomdefendcenter`, `doomdefendthecentre` and `defendthecenter` alike."""
    return _BY_DOOM_LETTERS.get(re.sub(r"^(viz)?doom|the", "", letters).replace("centre", "center"))


def normalize_name(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _split_id(text: str) -> re.Match[str]:
    parts = GYMNASIUM_ID.fullmatch(text.strip().lower())
    assert parts, "GYMNASIUM_ID matches any string"
    return parts


def list_gymnasium_ids() -> list[str]:
    """Return the registered ids, apart from those of Atari and Doom."""
    specs = gym.registry.values()
    return [spec.id for spec in specs if not str(spec.entry_point).startswith(("ale_py", "vizdoom"))]


def parse_game(text: str) -> str:
    """Return a name from GAMES, a Gymnasium id or `module:function`. The last two are looked up when they are used."""
    gymnasium_ids = list_gymnasium_ids()
    if text.strip() in gymnasium_ids:
        return text.strip()
    if normalize_name(text) in SUITES:
        raise ValueError(
            f"{text!r} is a suite of games; train it with `study --games {normalize_name(text)} --out DIR`"
        )
    parts = _split_id(text)
    letters = normalize_name(parts["title"])
    name = _BY_LETTERS.get(letters) or _find_scenario(letters)
    if name is None:
        # Without a version, the last one registered wins.
        spellings = {normalize_name(key): id for id in gymnasium_ids for key in (id, re.sub(r"-v\d+$", "", id))}
        if ":" not in text and normalize_name(text) in spellings:
            return spellings[normalize_name(text)]
        if EXTERNAL_GAME.fullmatch(text.strip()):
            return text.strip()
        nearest = format_nearest(letters, GAMES + gymnasium_ids)
        raise ValueError(f"{text!r} is unknown; the nearest are {nearest} (see `games`)")
    if name in TWO_PLAYERS_ONLY:
        raise ValueError(f"{name} needs two players; pick a game from the `games` command")
    if name in ROMS and parts["version"] not in (None, "0", "4", "5"):
        raise ValueError(f"{text!r} has an unknown version; use v0, v4, v5 or just {name}")
    return name


def get_implied_settings(text: str) -> dict[str, float]:
    """Return the settings that a Gymnasium id such as `ALE/Pong-v5` implies. A plain name implies none."""
    parts = _split_id(text)
    if parts["version"] is None or parse_game(text) not in ROMS:
        return {}
    # NoFrameskip delegates frame skipping to the agent, so it gets the default of 4.
    implied = {"sticky": 0.0 if parts["version"] == "4" else 0.25, "frame_skip": 4}
    if parts["kind"] is None and parts["version"] != "5":
        implied["frame_skip_spread"] = 2
    if parts["kind"] == "deterministic" and parse_game(text) == "SpaceInvaders":
        implied["frame_skip"] = 3  # at 4, the blinking lasers are never in a frame
    return implied
