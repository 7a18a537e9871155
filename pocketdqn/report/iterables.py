"""Helpers for partitioning runs, groups and rows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def is_varied(values: Iterable[Hashable]) -> bool:
    return len(set(values)) > 1
