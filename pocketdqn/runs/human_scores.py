"""`human.json`: a human player's episode returns in one game."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Self

from pocketdqn.config.games import GAMES
from pocketdqn.storage.files import CorruptFileError, read_json, write_json

HUMAN_FILE = "human.json"
HUMAN_PROTOCOLS = ("evaluation", "sticky_evaluation")


def is_score_list(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) in (int, float) and math.isfinite(value) for value in values)


@dataclasses.dataclass
class HumanScores:
    name: str
    game: str
    scores: dict[str, Any] = dataclasses.field(default_factory=lambda: {name: [] for name in HUMAN_PROTOCOLS})

    @classmethod
    def read(cls, directory: Path) -> Self:
        stored = read_json(directory / HUMAN_FILE)
        scores = {protocol: stored.get(protocol) for protocol in HUMAN_PROTOCOLS}
        is_named = isinstance(stored.get("name"), str) and stored.get("game") in GAMES
        if not (is_named and all(map(is_score_list, scores.values()))):
            raise CorruptFileError(directory / HUMAN_FILE, "expected a name, a game and two lists of scores")
        return cls(stored["name"], stored["game"], scores)

    def write(self, directory: Path) -> None:
        write_json(directory / HUMAN_FILE, {"name": self.name, "game": self.game} | self.scores)
