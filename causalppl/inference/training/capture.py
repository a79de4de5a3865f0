"""Capture work on the current card as a CUDA graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from causalppl.program.collector import uncollected


def captured(work: Callable[[], None]) -> Callable[[], None]:
    """A function that replays the work. Libraries must set themselves up first, and on another stream."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):  # Also around the capture, which does not leave its stream if it fails.
            with torch.inference_mode():
                work()
                work()
                with _no_waiting():  # A capture that fails can leave torch's generator unusable, so find out first.
                    work()
            # Torch's own stream for captures belongs to the first card that made one. The capture begins outside
            # inference mode, since the generator keeps tensors that it makes then.
            capture = torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local")
            # Freeing an older graph during a capture would spoil it.
            with uncollected(), capture, torch.inference_mode():
                work()
    finally:
        torch.cuda.current_stream().wait_stream(side)
    return graph.replay


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Make a kernel that waits for the card raise a RuntimeError."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
