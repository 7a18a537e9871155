"""Prepare batches on other cores. The thread that runs a call never changes its result."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from pocketdqn.system.compute import get_cpu_count
from pocketdqn.system.worker import set_batch_scheduling

MAX_PENDING = 8  # bounds the memory of prefetched results
MAX_THREADS = 4  # more threads add nothing at a batch size of 32


def get_thread_count() -> int:
    """Return how many threads may work at once, the caller's included: 1 while torch itself is multithreaded."""
    return min(get_cpu_count(), MAX_THREADS) if torch.get_num_threads() == 1 else 1


def _initialize_thread() -> None:
    torch.set_num_threads(1)  # a per-thread setting
    set_batch_scheduling()


@functools.cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_thread_count() - 1, initializer=_initialize_thread)


def defer[Result](function: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
    """Queue a call for another thread. The returned function gives its result, and runs it if no thread has."""
    call = functools.partial(function, *arguments)
    if get_thread_count() == 1:
        return call
    future = _get_pool().submit(call)
    return lambda: call() if future.cancel() else future.result()


def prefetch[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Return `map(function, items)`. Other threads start at once on all but the first, which is needed first."""
    calls = (defer(function, item) if index else functools.partial(function, item) for index, item in enumerate(items))
    pending = deque(itertools.islice(calls, MAX_PENDING))

    def generate_results() -> Iterator[Result]:
        while pending:
            pending.extend(itertools.islice(calls, 1))
            yield pending.popleft()()

    return generate_results()
