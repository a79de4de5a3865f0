"""Catch randomness that does not come from `pyro.sample`, and work that is handed to other threads."""

from __future__ import annotations

import os
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

from causalppl.errors import CausalError

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
ENTROPY, THREADS = "entropy", "threads"


def states(generators: Iterable[Any]) -> list[object]:
    """Values that change when one of the generators, or Python's or numpy's global one, is used."""
    return [random.getstate(), _numpy(np.random.get_state(legacy=False)), *map(_state, generators)]


def _state(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _numpy(generator.get_state(legacy=False))
    return _numpy(generator.bit_generator.state)


def _numpy(state: Any) -> object:
    if isinstance(state, dict):
        return tuple(map(_numpy, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


@contextmanager
def watching() -> Iterator[set[str]]:
    """Collects ENTROPY if the block seeds a generator from the system, and THREADS if it starts work elsewhere."""
    seen: set[str] = set()

    def note(frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_call" and callee is os.urandom:
            seen.add(ENTROPY)
        elif event == "call" and frame.f_code.co_name in ("start", "submit"):
            pooled = frame.f_globals.get("__name__", "").startswith("concurrent.futures")
            if pooled or frame.f_code is threading.Thread.start.__code__:
                seen.add(THREADS)

    if sys.getprofile() is not None:  # A profiler cannot be put back once it has been displaced.
        yield seen
        return
    sys.setprofile(note)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def stray_randomness(where: str) -> CausalError:
    return CausalError(
        f"{where} changes between runs although every variable is the same. It draws random numbers outside "
        "pyro.sample (torch.randn, numpy.random, random, dropout, a layer built inside the story, a site hidden by "
        "poutine.block) or keeps state from run to run. Make each random value a variable, and put modules in "
        "eval() mode. Make seeded constants outside the story, or with numpy.random.default_rng(seed)."
    )
