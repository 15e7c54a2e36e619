"""Work that holds Python's lock, as pydensecrf does, spread over processes."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from support.device import keep_freed_memory


@functools.cache
def _workers(count: int) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")  # forking a process that has threads is unsafe
    return ProcessPoolExecutor(count, context, _start_worker)


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and end when it ends, even if it is killed."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    keep_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def in_processes[T](work: Callable[..., T], jobs: Sequence[tuple[Any, ...]]) -> list[T]:
    """`work(*job)` for each job, on as many cores as PyTorch may use."""
    count = min(torch.get_num_threads(), 8)  # each holds about 280 MB
    if count == 1:
        return [work(*job) for job in jobs]
    chunk = max(1, min(8, len(jobs) // (4 * count)))
    return list(_workers(count).map(work, *zip(*jobs, strict=True), chunksize=chunk))
