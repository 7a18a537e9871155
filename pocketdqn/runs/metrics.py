"""A run's logs. The checkpoint holds the rows, and the CSV files are rewritten from them."""

import csv
import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from pocketdqn.storage.files import write_bytes
from pocketdqn.storage.state import require_keys


class MetricsTable:
    """Rows of numbers. A row may introduce a column; cells without a value are NaN, and empty in the CSV."""

    def __init__(self, *columns: str) -> None:
        self.columns = list(columns)
        self.rows: list[list[float]] = []
        self._initial_width = len(columns)

    def add_row(self, /, **values: float) -> None:
        for name in [name for name in values if name not in self.columns]:
            self.columns.append(name)
            self.rows = [[*row, math.nan] for row in self.rows]
        self.rows.append([values.get(name, math.nan) for name in self.columns])

    def get_column(self, name: str, last: int = 0) -> np.ndarray:
        """Return the column's `last` values, or all of them."""
        index = self.columns.index(name)
        return np.array([row[index] for row in self.rows[-last:]], float)

    def write_csv(self, path: Path) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([self.columns, *(map(_format_cell, row) for row in self.rows)])
        write_bytes(path, text.getvalue().encode())

    def state_dict(self) -> dict[str, Any]:
        rows = np.array(self.rows, float).reshape(-1, len(self.columns))
        return {"rows": rows, "added_columns": self.columns[self._initial_width :]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_keys(type(self).__name__, state, ["rows", "added_columns"])
        self.columns[self._initial_width :] = state["added_columns"]
        self.rows = state["rows"].tolist()


def _format_cell(value: float) -> str:
    if math.isnan(value):
        return ""
    return str(int(value)) if float(value).is_integer() else f"{value:.8g}"
