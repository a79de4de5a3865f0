"""A wave in one input that counts in equal steps, such as the week in a number of days."""

from __future__ import annotations

from functools import partial

import numpy as np

from causalppl.stats.basis import Basis, Inputs, Units
from causalppl.stats.screening import PROMISE, Candidate, price

_PADDING = 8  # So that a wave between two of the frequencies loses next to nothing.


def cycles(basis: Basis, rows: np.ndarray, scores: np.ndarray) -> list[Candidate]:
    """The highest peak of each such input's periodogram. The `scores` are residuals of length 1."""
    found = []
    for j, steps in basis.counting.items():
        sums = np.bincount(steps[rows], scores)
        spectrum = np.fft.rfft(sums, size := 2 ** (_PADDING * len(sums)).bit_length())
        best, cost = int(np.abs(spectrum).argmax()), price(len(sums)) + 5
        # Codes that each have an effect of their own raise the whole periodogram, and are no cycle.
        if 2 * abs(spectrum[best]) ** 2 > PROMISE * cost * max(float(sums @ sums), 1):
            wave = partial(_wave, steps, 2 * np.pi * best / size, float(np.angle(spectrum[best])))
            found.append(Candidate(wave, cost, inputs=Inputs([j])))
    return found


def _wave(steps: np.ndarray, frequency: float, phase: float, terms: np.ndarray, units: Units) -> np.ndarray:
    return np.cos(frequency * steps[units] + phase)
