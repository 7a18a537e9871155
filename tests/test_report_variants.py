"""Reports on a user's own variants: names, custom settings, edited code, metrics and environments."""

import dataclasses
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from report_helpers import UNSAFE_NAME, read_groups, read_score_rows, write_report
from synthetic_runs import create_synthetic_run, create_synthetic_seeds, record_source

import main
from pocketdqn import api
from pocketdqn.report import code_diffs, files, html
from pocketdqn.report.figures import Chart, render_chart


@pytest.fixture(autouse=True)
def charts(monkeypatch):
    """Collect a report's charts by title, instead of rendering them."""
    collected = {}

    def collect_chart(chart):
        collected[chart.title] = chart
        return {"png": b"", "svg": b""}

    monkeypatch.setattr(files, "render_chart", collect_chart)
    return collected


def create_runs(*flag_sets):
    """Create one run per dict, each with its own seed, so that equal agents are pooled."""
    return [create_synthetic_run(f"runs/{seed}", 5, seed=seed, **flags) for seed, flags in enumerate(flag_sets)]


def list_labels(custom_defaults=None):
    """Return each run's label, in the order of creation."""
    groups, _ = read_groups(custom_defaults)
    return [label for _, label in sorted((run.name, group.label) for group in groups for run in group.runs)]


def render_page():
    page_path, _ = write_report()
    return page_path.read_text("utf-8")


def list_figure_names(pattern="*.png"):
    return {path.name for path in Path("runs/report-files").glob(pattern)}


@pytest.mark.parametrize(
    ("flag_sets", "expected"),
    [
        ([{}, {"name": "idea", "n_step": 2}], ["original", "idea"]),
        ([{"name": "idea"}, {"name": "idea"}], ["idea", "idea"]),
        ([{"name": "a"}, {"name": "b"}], ["a", "b"]),
        ([{"name": "a", "n_step": 1}, {"name": "a", "n_step": 2}, {"name": "b"}], ["a, n-step 1", "a, n-step 2", "b"]),
        ([{"name": "a"}, {"name": "a", "network": "dueling", "game": "Pong"}], ["a, original", "a, dueling"]),
        ([{"name": "original"}, {}], ["original (2)", "original"]),
        ([{"custom": {"seed_mix": 1}}, {"custom": {"seed_mix": 2}}], ["original, seed-mix 1", "original, seed-mix 2"]),
        ([{}, {"custom": {"removed": 1}}], ["original", "original, removed 1"]),
        ([{}, {"mode": 0}], ["original", "original"]),
        ([{}, {"init_from": Path("/home/ada/runs/base").absolute()}], ["original", "original, init-from …/runs/base"]),
    ],
)
def test_label_is_shortest_distinction(flag_sets, expected):
    create_runs(*flag_sets)
    assert list_labels() == expected


@pytest.mark.parametrize(
    ("flag_sets", "expected"),
    [
        ([{}, {}], ["original, code 1 (agent.py)", "original, code 2 (agent.py)"]),
        ([{"name": "a"}, {"name": "a"}], ["a, code 1 (agent.py)", "a, code 2 (agent.py)"]),
        ([{}, {"name": "a"}], ["original", "a"]),
    ],
)
def test_label_has_code_version_only_where_needed(flag_sets, expected):
    _, edited = create_runs(*flag_sets)
    record_source(edited, "edited")
    assert list_labels() == expected


def test_run_that_predates_custom_setting_has_its_default():
    create_runs({}, {"custom": {"bonus": 0.0}}, {"custom": {"bonus": 0.5}})
    assert list_labels({"bonus": 0.0}) == ["original, bonus 0.0", "original, bonus 0.0", "original, bonus 0.5"]


def test_report_command_uses_custom_defaults_of_project():
    create_runs({})
    project = dataclasses.replace(main.get_project(), custom_defaults={"bonus_scale": 0.25})
    assert "--bonus-scale <b>0.25</b>" in api.report(project, [Path("runs")]).read_text("utf-8")


def test_page_lists_differing_custom_setting():
    create_runs({"name": "Setting", "custom": {"bonus": 1}}, {"name": "b", "custom": {"bonus": 2}})
    assert '--bonus</th><td data-column="Setting">1</td><td data-column="b">2</td>' in render_page()


def test_other_mode_has_no_normalized_score():
    create_runs({}, {"mode": 4})
    write_report()
    has_score = {task: bool(row["human_normalised"]) for (task, _), row in read_score_rows().items()}
    assert has_score == {"Breakout": True, "Breakout (mode 4)": False}


def test_other_mode_has_no_baselines(charts):
    create_runs({"mode": 4})
    write_report()
    assert charts["Breakout (mode 4), by steps"].baselines == {}


@pytest.fixture
def edited_runs():
    runs = create_runs({"name": "idea"}, {})
    record_source(runs[0], "shared\nloss = '</pre><script>'\n")
    record_source(runs[1], "shared\nloss = 1\n")
    return runs


def test_page_shows_escaped_diff_from_unnamed_agent(edited_runs):
    assert " shared\n<del>-loss = 1</del>\n<ins>+loss = &#39;&lt;/pre&gt;&lt;script&gt;&#39;</ins>" in render_page()


def test_diff_shows_added_file(edited_runs):
    record_source(edited_runs[0], "SCALE = 2\n", "ideas/bonus.py")
    assert "<ins>+SCALE = 2</ins>" in render_page()


def test_page_reports_missing_source_copy(edited_runs):
    (edited_runs[0] / "source/agent.py").unlink()
    assert "agent.py differs, but idea has no copy of it in source/." in render_page()


def test_diff_ignores_file_outside_source_directory(edited_runs):
    record_source(edited_runs[0], "outside = True\n", "../notes.py")
    assert "outside = True" not in render_page()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("line\n" * 1000, "Only the first 400 of 1,005 lines", id="many lines"),
        pytest.param("x" * 1000, f"+{'x' * (code_diffs.MAX_LINE_LENGTH - 1)}…", id="long line"),
        pytest.param("x" * (code_diffs.MAX_SOURCE_BYTES + 1), "exceeds 200,000 bytes", id="large file"),
    ],
)
def test_diff_size_is_bounded(edited_runs, text, expected):
    record_source(edited_runs[0], text)
    assert expected in render_page()


def test_diff_count_is_bounded(edited_runs, monkeypatch):
    monkeypatch.setattr(html, "MAX_DIFFS", 1)
    record_source(create_synthetic_run("runs/third", 5, name="third"), "loss = 3\n")
    assert render_page().count("<pre>") == 1


def test_every_metric_gets_figure_with_unique_name():
    [run] = create_runs({})
    (run / "losses.csv").write_text("step,loss,mean_q,../grad norm,Steps,unused\n1,1,1,1,1,\n")
    write_report()
    expected = {"steps", "minutes", "loss", "mean-q", "grad-norm", "Steps-2"}
    assert list_figure_names("*.svg") == {f"Breakout-{name}.svg" for name in expected}


def test_metric_chart_omits_gaps_and_runs_without_column(charts):
    _, run = create_runs({}, {"name": "idea"})
    (run / "losses.csv").write_text("step,loss,norm\n1,1,\n2,1,7\n")
    write_report()
    series = charts["Breakout, norm"].series
    values = {label: [(x.tolist(), y.tolist()) for x, y in seeds] for label, seeds in series.items()}
    assert values == {"idea": [([2], [7])], "original": []}


@pytest.mark.renders
def test_svg_holds_user_text_as_text():
    series = {f"_{UNSAFE_NAME}": [(np.arange(3.0), np.arange(3.0))]}
    chart = Chart(f"t {UNSAFE_NAME}", "Steps", "$y^$\x01<b>", series, {})
    texts = set(ElementTree.fromstring(render_chart(chart)["svg"]).itertext())
    assert {f"t {UNSAFE_NAME}", "$y^$ <b>", f"_{UNSAFE_NAME}"} <= texts


def test_similar_gymnasium_ids_get_distinct_figures():
    create_runs({"game": "grids:Grid-v0"}, {"game": "grids/Grid-v0"})
    write_report()
    assert list_figure_names("*loss*.png") == {"grids-Grid-v0-loss.png", "grids-Grid-v0-loss-2.png"}


def test_section_id_has_no_special_characters():
    create_runs({"mode": 4})
    assert '<section id="Breakout-mode-4">' in render_page()


def test_report_does_not_import_environment_module(monkeypatch):
    Path("own_grids.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    flags = {"game": "own_grids:Grid-v0", "network": "mlp"}
    create_runs(flags, flags | {"gamma": 0.5, "n_step": 7, "batch_size": 5, "envs": 3})  # the labels need the recipe
    write_report()
    assert "own_grids" not in sys.modules


def test_report_deletes_only_its_own_stale_figures():
    _, kept = create_runs({"game": "grids:Grid-v0"}, {})
    write_report()
    user_names = {"grids-Grid-v0-notes.png", "Pong-loss.png"}
    for name in user_names:
        Path("runs/report-files", name).touch()
    write_report(kept, out=Path("runs"))
    assert list_figure_names("[gP]*") == user_names


def test_report_deletes_stale_figures_without_manifest():
    create_synthetic_seeds("runs", [1])
    Path("runs/report-files").mkdir()
    Path("runs/report-files/Pong-loss.png").touch()
    write_report()
    assert list_figure_names("Pong*") == set()
