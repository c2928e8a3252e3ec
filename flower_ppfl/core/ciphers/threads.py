"""Running a job's pieces on the cores that the node has."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Progress = Callable[[float], None] | None
_Result = TypeVar("_Result")

# Pieces hold the interpreter's lock between their calls into C, so more threads only queue for it.
_MAX_THREADS = 8


def thread_count() -> int:
    """Count the usable cores. Ray tells each simulated node its share in OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores or 1, int(share) if share.isdecimal() else _MAX_THREADS, _MAX_THREADS))


def split(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def run_pieces(
    work: Callable[[range], _Result], count: int, size: int, progress: Progress = None
) -> list[_Result]:
    """Call ``work`` on each run of ``size`` out of ``range(count)``; return results in order."""
    pieces = split(range(count), size)
    threads = min(thread_count(), len(pieces))
    results = []
    pool = ThreadPoolExecutor(max(threads, 1))
    try:
        for result in pool.map(work, pieces) if threads > 1 else map(work, pieces):
            results.append(result)
            if progress:
                progress(len(results) / len(pieces))
    finally:
        pool.shutdown(cancel_futures=True)
    return results
