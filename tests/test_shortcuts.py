"""`--help` and `games` without torch, compared with the whole program."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, make_default_config

from pocketdqn.shortcuts import read_static_project


def edit_main(old, new):
    source = (ROOT / "main.py").read_text()
    assert old in source
    path = Path("main.py")
    path.write_text(source.replace(old, new))
    return path


@pytest.mark.parametrize(
    ("arguments", "expected"), [("games", "Zaxxon"), ("--help", "--n-step"), ("study -h", "--seeds")]
)
def test_shortcut_does_not_import_torch(arguments, expected):
    command = [sys.executable, "-X", "importtime", ROOT / "main.py", *arguments.split()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in process.stdout
    assert "numpy" in process.stderr
    assert "torch" not in process.stderr


@pytest.mark.parametrize("game", ["Pong", "Seaquest", "DoomBasic"])
def test_static_values_match_resolved_config(game):
    values = read_static_project(edit_main('GAME = "Pong"', f'GAME = "{game}"')).values
    for name, expected in make_default_config(game=game).flatten().items():
        assert values[name] == expected or values[name].startswith(f"{expected} to ")


def test_static_project_has_custom_settings():
    project = read_static_project(edit_main("CUSTOM_SETTINGS = {}", 'CUSTOM_SETTINGS = {"bonus": 0.5}'))
    assert "bonus" in project.settings
    assert project.values["bonus"] == 0.5


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('GAME = "Pong"', 'GAME = "Po" + "ng"'),
        ('GAME = "Pong"', 'GAME = "Brekout"'),
        ('GAME = "Pong"', 'GAME = "CartPole-v1"'),
        ("OVERRIDES = {}", 'OVERRIDES = {"n_step": 2}'),
        ("OVERRIDES = {}", 'OVERRIDES = {}\nOVERRIDES["n_step"] = 2'),
    ],
)
def test_static_project_defers_to_whole_program(old, new):
    assert read_static_project(edit_main(old, new)) is None
