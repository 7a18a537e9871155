"""Write and inspect a report on the directory `runs`."""

import csv
from pathlib import Path

from synthetic_runs import count_no_parameters

from pocketdqn.report import html
from pocketdqn.report.comparisons import compare_groups, iterate_warnings
from pocketdqn.report.groups import make_groups
from pocketdqn.report.records import read_results

# Has characters that are special in spreadsheets, Markdown, HTML and matplotlib's mathtext.
UNSAFE_NAME = '=cmd|"<script>alert(1)</script>$x^$ _é'


def read_groups(custom_defaults=None):
    runs, _ = read_results([Path("runs")], custom_defaults)
    return make_groups(runs, count_no_parameters)


def get_report_messages():
    groups, warnings = read_groups()
    return "\n".join([*compare_groups(groups), *warnings, *iterate_warnings(groups)])


def write_report(path="runs", out=None):
    return html.write_report([Path(path)], out, count_no_parameters, {})


def read_score_rows(root="runs"):
    """Return the rows of scores.csv by (game, agent)."""
    with Path(root, "report-files/scores.csv").open(encoding="utf-8-sig") as file:
        return {(row["game"], row["agent"]): row for row in csv.DictReader(file)}
