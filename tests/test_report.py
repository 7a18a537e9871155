import copy
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_directory, read_json, skip_unless_installed
from PIL import Image
from playwright.sync_api import sync_playwright
from report_helpers import UNSAFE_NAME, get_report_messages, read_groups, read_score_rows, write_report
from synthetic_runs import (
    count_no_parameters,
    create_synthetic_run,
    create_synthetic_seeds,
    make_evaluation,
    make_gif,
    record_source,
    update_summary,
)

import main
from pocketdqn.config.additions import describe_additions
from pocketdqn.config.resolve import resolve_config
from pocketdqn.errors import InputError
from pocketdqn.report import html
from pocketdqn.report.figures import resample_series
from pocketdqn.report.groups import make_groups
from pocketdqn.report.records import RunRecord, read_results
from pocketdqn.runs.directory import PUBLISHED_MARKER
from pocketdqn.runs.human_scores import HumanScores
from pocketdqn.storage.csv_reader import read_columns
from pocketdqn.storage.files import write_json
from pocketdqn.visualization.video import truncate_gif


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """A rendered report. Module-scoped fixtures run before `isolate_test` stubs `savefig`."""
    root = tmp_path_factory.mktemp("report")
    create_synthetic_seeds(root, [90, 100, 110], network="dueling", learning_rate=0.0003)
    create_synthetic_seeds(root, [30, 32, 34], network="standard")
    create_synthetic_seeds(root, [18, 19, 20], game="Pong", network="dueling", sticky=-15)
    create_synthetic_seeds(root, [10, 20, 15], game="Pong", network="standard")
    record_source(create_synthetic_run(root / "unsafe-name", 5, name=UNSAFE_NAME), f"{UNSAFE_NAME * 4}\n", "idea.py")
    (root / "human").mkdir()
    HumanScores(UNSAFE_NAME, "Breakout", {"evaluation": [10, 21], "sticky_evaluation": []}).write(root / "human")
    assert main.main(["report", str(root)]) == 0
    return root


def test_csv_has_means_intervals_and_normalized_scores(report_directory):
    rows = read_score_rows(report_directory)
    margin = 4.302653 * 10 / np.sqrt(3)
    columns = ("evaluation", "evaluation_low", "evaluation_high", "human_normalised")
    actual = [float(rows["Breakout", "dueling"][column]) for column in columns]
    assert actual == pytest.approx([100, 100 - margin, 100 + margin, (100 - 1.7) / (30.5 - 1.7)])
    assert rows["Pong", "dueling"]["sticky"] == "-15"


def test_csv_has_iqm_across_games(report_directory):
    row = read_score_rows(report_directory)["All games (IQM)", "dueling"]
    middle_scores = [(19 + 20.7) / 35.3, (20 + 20.7) / 35.3, (90 - 1.7) / 28.8, (100 - 1.7) / 28.8]
    assert float(row["human_normalised"]) == pytest.approx(np.mean(middle_scores))


def test_csv_escapes_formula_in_names(report_directory):
    rows = read_score_rows(report_directory)
    assert rows["Breakout", f"'{UNSAFE_NAME}"]["evaluation_low"] == ""
    assert rows["Breakout", f"'{UNSAFE_NAME} (a person, 2 games)"]["evaluation"] == "15.5"


@pytest.mark.parametrize("expected", ["| Breakout | dueling | 100.0 (75.2 to 124.8) |", r'=cmd\|"\<script\>'])
def test_markdown_has_escaped_rows(report_directory, expected):
    assert expected in (report_directory / "report-files/scores.md").read_text("utf-8")


def test_report_renders_four_figures_per_game_and_two_profiles(report_directory):
    paths = list((report_directory / "report-files").glob("*.png"))
    assert len(paths) == 10
    for path in paths:
        assert np.asarray(Image.open(path)).std() > 5


def test_report_saves_each_figure_as_svg(report_directory):
    for path in (report_directory / "report-files").glob("*.png"):
        assert b"</svg>" in path.with_suffix(".svg").read_bytes()


@pytest.fixture(scope="module", params=[1280, 360])
def browser_page(request, report_directory, tmp_path_factory):
    """Yield a copy of report.html, without its sibling files, in Chromium, and the requests and dialogs it caused."""
    path = Path(shutil.copy(report_directory / "report.html", tmp_path_factory.mktemp("page")))
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": request.param, "height": 800})
        events = []

        def record_dialog(dialog):
            events.append("dialog")
            dialog.dismiss()

        page.on("request", lambda page_request: events.append(page_request.url))
        page.on("dialog", record_dialog)
        page.goto(path.as_uri())
        yield page, events


@skip_unless_installed("chromium")
def test_page_is_self_contained(browser_page):
    page, events = browser_page
    assert events == [page.url]
    assert not page.locator("script").count()
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == 10 + 5
    assert page.locator("img").count() == 10 + 5


@skip_unless_installed("chromium")
def test_page_layout_fits_viewport(browser_page):
    page, _ = browser_page
    first, second = (page.locator("#Pong figure").nth(index).bounding_box() for index in (0, 1))
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert first["y"] == second["y"]


@skip_unless_installed("chromium")
def test_tables_need_no_horizontal_scrolling(browser_page):
    page, _ = browser_page
    overflows = page.locator(".scrollable, pre").evaluate_all("boxes => boxes.map(b => b.scrollWidth - b.clientWidth)")
    assert set(overflows) == {0}


@skip_unless_installed("chromium")
@pytest.mark.parametrize(
    "expected",
    [
        "13 runs, made with pocketdqn",
        "Breakout: dueling beats standard: 100.0 against 32.0",
        "Pong: Three seeds cannot tell dueling and standard apart",
        "Pong: dueling collapses under sticky actions on 3 of 3 seeds, from 19.0 to -15.0, so it has memorised",
        UNSAFE_NAME,
    ],
)
def test_page_shows_verdicts_and_names(browser_page, expected):
    page, _ = browser_page
    assert expected in page.inner_text("body")


@pytest.mark.parametrize(("flag", "is_shared"), [("--learning-rate", False), ("--gamma", True), ("--frame-skip", True)])
def test_page_lists_setting_as_differing_or_shared(report_directory, flag, is_shared):
    page = (report_directory / "report.html").read_text("utf-8")
    section = page.partition('<section id="Breakout">')[2].partition("</section>")[0]
    assert (f"{flag}</th>" in section, f"<li>{flag} <b>" in section) == (not is_shared, is_shared)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([90, 100, 110], "The difference is 68.0 (95% interval 44.4 to 91.6)."),
        ([23, 33, 43], "apart: 33.0 against 32.0. The difference is 1.0 (95% interval -22.6 to 24.6)."),
        ([90, 110], "The difference is 68.0. A verdict requires at least three seeds of each."),
    ],
)
def test_comparison_gives_difference_with_interval(scores, expected):
    create_synthetic_seeds("runs", scores, network="dueling")
    create_synthetic_seeds("runs", [30, 32, 34], network="standard")
    assert get_report_messages().endswith(expected)


def test_one_seed_sweep_is_ranked_in_one_sentence():
    for name, score in {"a": 10, "b": 30, "c": 20}.items():
        create_synthetic_seeds("runs", [score], name=name)
    expected = "With one seed each, this order may be chance (a verdict requires three): b (30.0); c (20.0); a (10.0)."
    assert get_report_messages() == expected


def test_agents_with_enough_seeds_are_compared_beside_ranking():
    for name, scores in {"a": [10, 11, 12], "b": [30, 31, 32], "c": [99]}.items():
        create_synthetic_seeds("runs", scores, name=name)
    openings = [message[:23] for message in get_report_messages().splitlines()]
    assert openings == ["With as few as one seed", "b beats a: 31.0 against"]


@pytest.mark.parametrize("scores", [[1], [1, 2]])
def test_verdict_requires_min_seeds(scores):
    create_synthetic_seeds("runs", [400, 401, 402], network="dueling")
    create_synthetic_seeds("runs", scores, network="standard")
    messages = get_report_messages()
    assert "cannot tell dueling and standard apart" in messages
    assert "beats" not in messages


@pytest.fixture
def duplicated_runs():
    for network, score in (("dueling", 400), ("standard", 1)):
        original = create_synthetic_run(f"runs/{network}", score, network=network)
        for suffix in ("-2", "-3", "/at-5-steps"):
            shutil.copytree(original, f"{original}{suffix}")


def test_make_groups_excludes_duplicate_seeds(duplicated_runs):
    messages = get_report_messages()
    assert "One seed cannot tell" in messages
    assert messages.count("repeats seed 0") == 4


def test_read_results_deduplicates_paths(duplicated_runs):
    runs, _ = read_results([Path("runs"), Path("runs/../runs/dueling")])
    assert len(runs) == 6


def test_make_groups_separates_runs_by_settings():
    create_synthetic_seeds("runs", [50, 51, 52], n_step=1)
    create_synthetic_seeds("runs", [10, 11, 12], n_step=3)
    assert get_report_messages().startswith("original, n-step 1 beats original, n-step 3")


def test_make_groups_separates_runs_by_code():
    create_synthetic_seeds("runs", [50, 51, 52], n_step=1)
    config_path = create_synthetic_seeds("runs", [10, 11, 12], n_step=3)[0] / "config.json"
    stored = read_json(config_path)
    config_path.write_text(json.dumps(stored | {"sources": stored["sources"] | {"agent.py": "edited"}}))
    messages = get_report_messages()
    assert "beats" not in messages
    assert "different versions of agent.py" in messages


def test_labels_omit_recipe_values_when_many_settings_vary():
    flags_by_label = {
        "original": {},
        "original, n-step 5": {"n_step": 5},  # the recipe's value for DoomBasic, but not for Pong
        "original, background 0": {"background": 0},
        "original, late-epsilon unset": {"epsilon_end": 0.01},  # the recipe's value, but it unsets late_epsilon
        "original, recency 1.0, gamma 0.9": {"gamma": 0.9, "recency": 1},
    }
    expected = {"doom": "original", "tiles": "tiles"}
    for index, (label, flags) in enumerate(flags_by_label.items()):
        create_synthetic_run(f"runs/pong-{index}", 0, game="Pong", **{"background": 87} | flags)
        expected[f"pong-{index}"] = label
    create_synthetic_run("runs/doom", 0, game="DoomBasic", n_step=5, background=0)
    create_synthetic_run("runs/tiles", 0, agent="tiles")
    groups, warnings = read_groups()
    assert not warnings
    assert {group.runs[0].name: group.label for group in groups} == expected


@pytest.mark.parametrize("seed", range(5))
def test_groups_correspond_one_to_one_to_configs(seed):
    rng = np.random.default_rng(seed)
    template = RunRecord(create_synthetic_run("run", 0))
    options = {"n_step": (1, 8), "background": (0, 87), "epsilon_end": (0.01,), "minutes": (5,), "double": (False,)}
    runs = [copy.copy(template) for _ in range(60)]
    for index, run in enumerate(runs):
        flags = {name: rng.choice(options[name]) for name in list(options)[: seed + 1] if rng.random() < 0.5}
        constants = {"game": rng.choice(["Pong", "Qbert"]), "network": "original", "recipe": "fast"}
        run.config = resolve_config(constants, flags | {"seed": index}, count_no_parameters)
        run.settings = run.config.flatten()
    groups, _ = make_groups(runs, count_no_parameters)
    configs = [{run.config.replace(seed=0) for run in group.runs} for group in groups]
    assert set(map(len, configs)) == {1}
    assert len(set.union(*configs)) == len(groups)


def test_verdict_has_no_winner_for_unequal_budgets():
    create_synthetic_seeds("runs", [50, 51, 52], network="dueling", steps=900_000)
    create_synthetic_seeds("runs", [10, 11, 12], network="standard")
    messages = get_report_messages()
    assert "beats" not in messages
    assert "(51.0 against 11.0), but after 900,000 steps against 100,000" in messages
    assert "different numbers of steps, so they are not comparable" in messages


def test_report_excludes_unfinished_runs_from_scores(run_cli):
    create_synthetic_seeds("runs", [50, 51, 52], network="dueling")
    unfinished = create_synthetic_seeds("runs", [10, 11, 12, 999], network="standard")[3]
    (unfinished / "summary.json").unlink()
    without_episodes = create_synthetic_run("runs/without-episodes", 0, agent="tiles")
    (without_episodes / "summary.json").unlink()
    (without_episodes / "episodes.csv").unlink()
    output = run_cli("report", "runs").out
    assert "51.0 against 11.0" in output
    assert f": {unfinished.name} is unfinished" in output


def test_report_creates_output_directory(run_cli, no_charts):
    run_cli("report", create_synthetic_run("run", 5), "--out", "nested/page.html")
    assert Path("nested/page-files/scores.md").exists()


@pytest.mark.parametrize(("score", "sticky", "is_collapse"), [(19, -10, True), (19, 6, False), (-19, -21, False)])
def test_collapse_verdict_requires_large_drop_from_large_lead(score, sticky, is_collapse):
    create_synthetic_run("runs/pong", score, sticky, game="Pong")
    assert ("memorised" in get_report_messages()) == is_collapse


def test_resample_series_interpolates_over_common_range():
    short = np.arange(10, 1000.0)
    long = np.arange(0, 2000.0)
    x, y = resample_series([(short, 2 * short), (long, 5 - long), (np.empty(0), np.empty(0))])
    assert (x[0], x[-1]) == (10, 999)
    np.testing.assert_allclose(y[:, 2:-2], [2 * x[2:-2], 5 - x[2:-2]], atol=1e-6)


def test_truncate_gif_keeps_gif_within_limit():
    gif = make_gif(600)
    assert truncate_gif(gif, len(gif)) == gif


@pytest.mark.parametrize(("fraction", "expected_counts"), [(0, [1]), (0.5, range(51, 150))])
def test_truncate_gif_cuts_at_frame_boundary(fraction, expected_counts):
    gif = make_gif(600)
    assert Image.open(io.BytesIO(truncate_gif(gif, int(fraction * len(gif))))).n_frames in expected_counts


def test_caption_marks_truncated_gif(monkeypatch, no_charts):
    monkeypatch.setattr(html, "MAX_GIF_BYTES", 1)
    page_path, _ = write_report(create_synthetic_run("run", 7))
    assert "the start of an episode with return 7" in page_path.read_text()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["run", "--out", "other.html"], "never overwritten"),
        (["run", "--out", "run/summary.json"], ".html"),
        (["run", "missing"], "does not exist"),
        (["empty"], "holds no runs"),
    ],
)
def test_report_rejects_invalid_arguments_without_writing(run_cli, arguments, expected_message):
    create_synthetic_run("run", 5)
    Path("other.html").write_text("<p>not a report")
    Path("empty").mkdir()
    contents = read_directory(".")
    assert expected_message in run_cli("report", *arguments, status=2).err
    assert read_directory(".") == contents


def test_report_rejects_non_numeric_scores(run_cli):
    update_summary(create_synthetic_run("run", 5), evaluation={"scores": ["x"]})
    assert "summary.json" in run_cli("report", "run", status=2).err


def test_idle_episodes_count_as_random_play_in_normalized_scores(no_charts):
    tennis = create_synthetic_run("runs/tennis", 0, game="Tennis")
    update_summary(tennis, evaluation=make_evaluation([-1, -8.3], 2, [0]))
    update_summary(create_synthetic_run("runs/pong", 0, game="Pong"), evaluation=make_evaluation([14.6]))
    write_report()
    rows = read_score_rows()
    assert float(rows["Tennis", "original"]["evaluation"]) == pytest.approx(-4.65)
    assert float(rows["Tennis", "original"]["human_normalised"]) == pytest.approx(0.5)
    assert float(rows["All games (IQM)", "original"]["human_normalised"]) == pytest.approx(0.75)


def test_truncated_counts_appear_in_every_report_output(no_charts):
    evaluations = {"evaluation": make_evaluation([5, 5, 5], 2), "sticky_evaluation": make_evaluation([4, 4, 4], 1)}
    update_summary(create_synthetic_run("runs/breakout", 0), **evaluations)
    page_path, messages = write_report()
    markdown = Path("runs/report-files/scores.md").read_text().replace("\\", "")
    for text in (page_path.read_text().partition("<table>")[2], markdown, "\n".join(messages)):
        assert "5.0 [2 of 3 truncated]" in text
        assert "4.0 [1 of 3 truncated]" in text
    assert list(read_score_rows()["Breakout", "original"].items())[-3:] == [
        ("evaluation_truncated", "2"),
        ("sticky_truncated", "1"),
        ("epsilon_truncated", ""),
    ]


def test_zero_truncated_count_is_not_shown(no_charts):
    update_summary(create_synthetic_run("runs/breakout", 0), evaluation=make_evaluation([5, 5]))
    page_path, messages = write_report()
    assert messages == []
    assert "truncated]" not in page_path.read_text()


def test_idle_agent_neither_wins_nor_collapses():
    create_synthetic_seeds("runs", [-10, -11, -12], game="Tennis", network="dueling")
    for run in create_synthetic_seeds("runs", [-1, -1, -1], game="Tennis", network="standard", sticky=-23):
        update_summary(run, evaluation=make_evaluation([-1, -1, -1], 3, range(3)))
    messages = get_report_messages()
    assert "dueling beats standard: -11.0 against -23.8 [9 of 9 truncated]" in messages
    assert "memorised" not in messages


@pytest.mark.parametrize(("frame_count", "truncated"), [(108_000, True), (107_999, False)])
def test_run_without_counts_is_not_normalized_if_median_episode_was_truncated(no_charts, frame_count, truncated):
    tennis = create_synthetic_run("runs/tennis", -1, game="Tennis")
    write_json(tennis / "evaluation_moves.json", {"actions": [0] * frame_count})
    create_synthetic_run("runs/pong", 5, game="Pong")
    create_synthetic_run("runs/breakout", 5)
    _, messages = write_report()
    rows = read_score_rows()
    assert (rows["Tennis", "original"]["human_normalised"] == "") == truncated
    assert (("All games (IQM)", "original") not in rows) == truncated
    assert ("[at least 1 truncated]" in rows["Tennis", "original"]["each_seed"]) == truncated
    assert ("reached the frame limit" in "".join(messages)) == truncated


@pytest.mark.parametrize(("count", "indices"), [("1", []), (3, []), (1, [2]), (1, [-1]), (1, [0.0])])
def test_read_results_rejects_invalid_truncation_fields(count, indices):
    update_summary(create_synthetic_run("run", 0), evaluation=make_evaluation([1, 2], count, indices))
    with pytest.raises(InputError, match="truncated_episodes or idle_episodes"):
        read_results([Path("run")])


def test_report_shows_epsilon_score(no_charts):
    run = create_synthetic_run("runs/breakout", 9, recipe="nature2015")
    update_summary(run, epsilon_evaluation=make_evaluation([6, 8]))
    page_path, _ = write_report()
    [row] = read_score_rows().values()
    assert ">7.0 at epsilon 0.05</td>" in page_path.read_text()
    assert "| 7.0 at epsilon 0.05 |" in Path("runs/report-files/scores.md").read_text()
    assert list(row.items())[14:16] == [("each_seed", "seed 0: 9.0"), ("epsilon", "7")]


def test_page_and_return_figures_list_additions(monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    runs = [create_synthetic_run(f"runs/{name}", 9, recipe=name, network="original") for name in ("fast", "nature2015")]
    page_path, _ = write_report()
    page_text = page_path.read_text().replace("&#39;", "'")
    steps_note, minutes_note, *_ = (" ".join(figure.texts[0].get_text().split()) for figure in dict.fromkeys(figures))
    for run in map(RunRecord, runs):
        for text in (page_text, steps_note, minutes_note):
            assert f"original, {run.config.recipe}: {describe_additions(run.config)}" in text


@pytest.fixture
def published_directory(no_charts):
    create_synthetic_run("reference/fast/run", 5)
    Path("reference", PUBLISHED_MARKER).touch()
    return Path("reference").absolute()


@pytest.mark.parametrize("path", ["reference", "reference/fast", "reference/fast/run"])
def test_report_on_published_runs_writes_to_working_directory(published_directory, path):
    contents = read_directory(published_directory)
    page_path, _ = write_report(path)
    assert page_path == Path("report.html")
    assert read_directory(published_directory) == contents


def test_report_inside_published_directory_requires_out(published_directory, monkeypatch):
    monkeypatch.chdir(published_directory / "fast")
    with pytest.raises(InputError, match="--out"):
        write_report("run")
    page_path, _ = write_report("run", out=Path())
    assert page_path.is_file()


ORIGINAL_CSV = "step,seconds,score,length,epsilon\n800,1.5,-21,800,0.9\n12000,1234.25,1250,1500,0.01\n"
SPREADSHEET_CSVS = {
    "Excel": "\ufeff" + ORIGINAL_CSV.replace("\n", "\r\n") + ",,,,\r\n",
    "CR line endings": ORIGINAL_CSV.replace("\n", "\r"),
    "European": ORIGINAL_CSV.replace(",", ";").replace(".", ","),
    "European with thousands": "sep=;\nstep;seconds;score;epsilon\n800;1,50;-21;0,9\n12.000;1.234,25;1.250;0,01\n",
    "quoted decimal commas": 'step,seconds,score\n800,"1,5",-21\n12000,"1234,25",1250\n',
    "thousands": '"step","seconds","score"\n"800","1.50","-21"\n"12,000","1,234.25","1,250"\n',
    "tabs": ORIGINAL_CSV.replace(",", "\t"),
    "rearranged": "My run,,,\n\nScore, Step ,notes,Seconds,\n1250.0,1.20E+04,best,1234.25,\n\n-21,800,,1.5,\n",
}
INVALID_CSVS = {
    "line 2: the seconds '01-May'": ORIGINAL_CSV.replace("1.5", "01-May"),
    "line 3: the score '' is not": ORIGINAL_CSV.replace("1250", ""),
    "line 4: the step 'Total'": ORIGINAL_CSV + "Total,1,1,1,1\n",
    "line 3: the score 'nan'": ORIGINAL_CSV.replace("1250", "nan"),
    "line 2, has 7 cells": "step,seconds,score,length,epsilon\n800,1,5,-21,800,0,9\n",
    "fraction or thousands": "step;seconds;score\n800;2;1.250\n",
    "both decimal": "step;seconds;score\n800;1,5;2.5\n",
    "one `score` column": ORIGINAL_CSV.replace("score", "points"),
    "no header": "",
}


@pytest.mark.parametrize("dialect", SPREADSHEET_CSVS)
def test_read_columns_accepts_spreadsheet_dialects(dialect):
    Path("episodes.csv").write_bytes(SPREADSHEET_CSVS[dialect].encode())
    columns = read_columns(Path("episodes.csv"), "step", "seconds", "score")
    assert [column.tolist() for column in columns.values()] == [[800, 12000], [1.5, 1234.25], [-21, 1250]]


@pytest.mark.parametrize("expected_message", INVALID_CSVS)
def test_read_columns_rejects_invalid_csv(expected_message):
    Path("episodes.csv").write_bytes(INVALID_CSVS[expected_message].encode())
    with pytest.raises(InputError, match=expected_message):
        read_columns(Path("episodes.csv"), "step", "seconds", "score")


def test_read_columns_rejects_utf16():
    Path("episodes.csv").write_bytes(ORIGINAL_CSV.encode("utf-16"))
    with pytest.raises(InputError, match="not UTF-8"):
        read_columns(Path("episodes.csv"), "step", "seconds", "score")
