"""--compile: in a training step, the functions marked `fusable` go through torch.compile.

A narrow U-Net gives a GPU little arithmetic for the memory that it moves, so most of a step is
spent in small kernels. Fused, they read and write each map far fewer times.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_on = False


@contextmanager
def compiling(on: bool) -> Iterator[None]:
    """Around a training step. Scoring stays outside, as each new depth would compile afresh."""
    global _on
    _on = on
    try:
        yield
    finally:
        _on = False


def fusable[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """The function as it is written, but within `compiling`."""

    @functools.cache
    def compiled() -> Callable[P, T]:
        # Each size and batch has its own graph, and --grow makes more than the default of 8.
        fused = torch.compile(function, dynamic=False)
        torch._dynamo.config.recompile_limit = 64
        return fused

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        return (compiled() if _on else function)(*arguments, **named)

    return call
