"""Assemble a report, and write its HTML page."""

import base64
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from pocketdqn.errors import InputError
from pocketdqn.report import tables
from pocketdqn.report.aggregates import Comparison, iterate_iqm_rows, make_comparisons
from pocketdqn.report.code_diffs import MAX_DIFFS, list_code_pairs, make_code_diff
from pocketdqn.report.comparisons import compare_groups, iterate_warnings
from pocketdqn.report.files import make_unique_slugs, write_files
from pocketdqn.report.groups import make_groups
from pocketdqn.report.iterables import group_by
from pocketdqn.report.records import read_results
from pocketdqn.report.sections import Section
from pocketdqn.runs.directory import PUBLISHED_MARKER
from pocketdqn.storage.files import write_bytes

GENERATOR_TAG = b'<meta name="generator" content="pocketdqn">'
MAX_GIF_BYTES = 15_000_000  # total over a page's GIFs


def _select_output_directory(paths: list[Path]) -> Path:
    """Return the only input directory, or else the working directory, but never one under a .published marker."""
    inputs = paths if len(paths) == 1 and paths[0].is_dir() else []
    for directory in (*inputs, Path()):
        resolved = directory.resolve()
        if not any((parent / PUBLISHED_MARKER).exists() for parent in (resolved, *resolved.parents)):
            return directory
    raise InputError("The working directory is inside the published runs; give --out a path for the report.")


def select_page_path(paths: list[Path], out: Path | None) -> Path:
    """Return the HTML page's path. Raise InputError if writing it would overwrite a file that is not a report."""
    out = out or _select_output_directory(paths)
    page_path = out / "report.html" if out.is_dir() or not out.suffix else out
    if page_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {page_path} is not an HTML file name; end it with .html.")
    if page_path.is_file() and page_path.stat().st_size and GENERATOR_TAG not in page_path.read_bytes():
        raise InputError(f"{page_path} is not a pocketdqn report, and is never overwritten; choose another --out.")
    return page_path


def _encode_tables(sections: list[Section], comparisons: list[Comparison]) -> dict[str, bytes]:
    rows = [*(row for section in sections for row in section.rows), *iterate_iqm_rows(comparisons)]
    files = {"scores.csv": tables.encode_csv([row.get_csv_cells() for row in rows])}
    files["scores.md"] = tables.encode_markdown(rows)
    if cells := [aggregate.get_csv_cells() for comparison in comparisons for aggregate in comparison.aggregates]:
        files["aggregates.csv"] = tables.encode_csv(cells)
    return files


def _write_figures_and_tables(
    directory: Path, sections: list[Section], comparisons: list[Comparison]
) -> dict[str, list[tuple[str, bytes]]]:
    """Return the (title, PNG) pairs of each task, and of each comparison by its title."""
    entries = [(item.title, item.file_stem, item.make_profile_chart()) for item in comparisons]
    for section in sections:
        entries += [(section.task, f"{section.task}-{name}", chart) for name, chart in section.iterate_charts()]
    stems = make_unique_slugs(stem for _, stem, _ in entries)
    charts = {stem: chart for stem, (_, _, chart) in zip(stems, entries, strict=True)}
    contents = write_files(directory, charts, _encode_tables(sections, comparisons))
    images = defaultdict(list)
    for stem, (key, _, chart) in zip(stems, entries, strict=True):
        images[key].append((chart.title, contents[f"{stem}.png"]))
    return images


def _render_page(**context: Any) -> bytes:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return templates.get_template("page.html").render(tables=tables, **context).encode(errors="replace")


def write_report(
    paths: list[Path], out: Path | None, count_parameters: Callable[[str], int], custom_defaults: Mapping[str, Any]
) -> tuple[Path, list[str]]:
    """Write the report on the results under `paths`. Return the page's path, and the messages to print."""
    page_path = select_page_path(paths, out)
    runs, humans = read_results(paths, custom_defaults)
    groups, warnings = make_groups(runs, count_parameters)
    rows = group_by([*map(tables.make_group_row, groups), *map(tables.make_human_row, humans)], lambda row: row.game)
    sections = [Section(task, [group for group in groups if group.task == task], rows[task]) for task in sorted(rows)]
    warnings += [f"{section.task}: {text}" for section in sections for text in iterate_warnings(section.groups)]
    verdicts = [f"{section.task}: {text}" for section in sections for text in compare_groups(section.groups)]
    comparisons = make_comparisons(groups)
    code_pairs = list_code_pairs(groups)
    page = _render_page(
        sections=sections,
        section_ids=make_unique_slugs(section.task for section in sections),
        verdicts=verdicts,
        warnings=warnings,
        comparisons=comparisons,
        images=_write_figures_and_tables(page_path.with_name(f"{page_path.stem}-files"), sections, comparisons),
        code_diffs=[make_code_diff(*pair) for pair in code_pairs[:MAX_DIFFS]],
        omitted_diff_count=len(code_pairs[MAX_DIFFS:]),
        max_gif_bytes=MAX_GIF_BYTES // max(1, len(groups)),
    )
    write_bytes(page_path, page)
    return page_path, verdicts + warnings + [text for item in comparisons for text in item.iterate_messages()]
