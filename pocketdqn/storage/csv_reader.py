"""Read a run's CSV logs, as written or as a spreadsheet saved them again."""

import contextlib
import csv
import re
from pathlib import Path

import numpy as np

from pocketdqn.errors import InputError

HINT = "restore the run's own file"
HEADER = re.compile(r'^[\s",;]*(?:\w+[\s",;]+)*step[ "]*(?:[,;\t]|$)', re.IGNORECASE)
NON_FINITE = {"": np.nan, "inf": np.inf, "-inf": -np.inf}  # as a run writes a user's metric
INTEGER_COLUMNS = ("step", "length")
# Matches a cell with only one valid reading, which therefore identifies the file's decimal mark.
UNAMBIGUOUS_DECIMAL = (
    r"[+-]?(?:(?:0|\d{{4,}}|[1-9]\d{{0,2}}(?:{other}\d{{3}})+){mark}\d+|\d*{mark}(?:\d{{1,2}}|\d{{4,}}))(?:e.*)?"
)
DECIMAL_MARKS = {
    ".": re.compile(UNAMBIGUOUS_DECIMAL.format(mark=r"\.", other=","), re.IGNORECASE),
    ",": re.compile(UNAMBIGUOUS_DECIMAL.format(mark=",", other=r"\."), re.IGNORECASE),
}
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:[.,\s']\d{3})+")


def read_metrics(path: Path) -> dict[str, np.ndarray]:
    """Return every numeric column of a losses.csv."""
    return read_columns(path, "step", "loss", include_others=True)


def read_columns(path: Path, *names: str, include_others: bool = False) -> dict[str, np.ndarray]:
    """Return the columns `names`, which include `step`, sorted by step. In other columns, an empty cell is NaN."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8.") from None
    start = next((index for index, line in enumerate(lines) if HEADER.match(line)), None)
    if start is None:
        raise InputError(f"{path} has no header row with a `step` column; {HINT}.")
    try:
        header, *rows = csv.reader(lines[start:], delimiter=max(",;\t", key=lines[start].count), skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV ({error}); {HINT}.") from None
    labels = [cell.strip() for cell in header]
    header = [label.lower() for label in labels]
    for name in names:
        if header.count(name) != 1:
            raise InputError(f"{path} needs one `{name}` column and has {header.count(name)}; {HINT}.")
    width = max(index for index, name in enumerate(header) if name) + 1
    numbered = [(line, row) for line, row in enumerate(rows, start + 2) if any(map(str.strip, row))]
    for line, row in numbered:
        if len(row) < width or any(map(str.strip, row[width:])):
            raise InputError(f"{path}, line {line}, has {len(row)} cells where the header has {width}; {HINT}.")

    cells = [cell for _, row in numbered for cell in row]
    marks = [mark for mark, pattern in DECIMAL_MARKS.items() if any(map(pattern.fullmatch, cells))]
    if len(marks) > 1:
        raise InputError(f"{path} has both decimal points and decimal commas; {HINT}.")
    mark = marks[0] if marks else "." if "," in lines[start] else None
    columns = {}
    for name in names:
        values = []
        index = header.index(name)
        for line, row in numbered:
            try:
                values.append(_parse_cell(row[index].strip(), mark, is_integer=name in INTEGER_COLUMNS))
            except ValueError as error:
                raise InputError(f"{path}, line {line}: the {name} {row[index]!r} {error}; {HINT}.") from None
        columns[name] = np.array(values)
    for index, label in enumerate(labels if include_others else ()):
        if label and label.lower() not in names:
            with contextlib.suppress(ValueError):  # a column of notes
                texts = [row[index].strip() for _, row in numbered]
                columns[label] = np.array([NON_FINITE.get(text) or _parse_cell(text, mark, False) for text in texts])
    order = np.argsort(columns["step"], kind="stable")
    return {name: values[order] for name, values in columns.items()}


def _parse_cell(text: str, mark: str | None, is_integer: bool) -> float:
    if text.isdecimal():
        return float(text)
    digits, separator, fraction = text.replace("\N{MINUS SIGN}", "-").partition(mark or "\n")
    if THOUSANDS.fullmatch(digits):
        if not mark and not is_integer:
            raise ValueError("could be a fraction or thousands")
        digits = re.sub(r"[.,\s']", "", digits)
    plain = f"{digits}.{fraction}" if separator else digits
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", plain, re.IGNORECASE):
        raise ValueError("is not a number")
    if is_integer and float(plain) % 1:
        raise ValueError("is not a whole number")
    return float(plain)
