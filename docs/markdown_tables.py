"""Markdown tables, and their replacement in a page. A generated table follows a line `<!-- generated: NAME -->`."""

import re
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parent
GENERATED_TABLE = re.compile(r"(?P<marker><!-- generated: (?P<name>\w+) -->\n)(\|.*\n)*")


def format_table(header: list[str], rows: list[list[str]]) -> str:
    header_line, *lines = (f"| {' | '.join(cell.replace('|', r'\|') for cell in row)} |\n" for row in [header, *rows])
    return header_line + "|---" * len(header) + "|\n" + "".join(lines)


def replace_tables(path: Path, tables: dict[str, str]) -> str:
    return GENERATED_TABLE.sub(lambda match: match["marker"] + tables[match["name"]], path.read_text("utf-8"))


def write_pages(pages: dict[Path, str]) -> None:
    for path, text in pages.items():
        path.write_text(text, "utf-8")
