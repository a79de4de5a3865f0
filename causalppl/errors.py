"""The errors that causalppl raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class CausalError(Exception):
    """A question that cannot be answered rightly. The message names the cause and the way out."""


class MissingKey(CausalError, KeyError):
    """A name that one of our mappings lacks. It is a `KeyError` too, so that `in` and `get` work."""

    __str__ = CausalError.__str__


class NotIdentifiable(CausalError):
    """The measured variables do not determine the effect, however many units there are.

    Attributes:
        witness: the `Hedge` that proves it, or None if the question itself names a latent variable.
        settled_by: sets of latent variables. Measuring any one set would make the effect identifiable.
    """

    def __init__(self, message: str, witness: Any = None, settled_by: Sequence[frozenset[str]] = ()) -> None:
        super().__init__(message)
        self.witness, self.settled_by = witness, list(settled_by)


@contextmanager
def explaining(where: str, advice: str) -> Iterator[None]:
    """Turn a `ValueError`, such as torch's for a parameter out of range, into a refusal that quotes it."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, CausalError):
            raise
        raise CausalError(f"{where}: {' '.join(str(error).split())[:300]} {advice}") from error


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def unknown(kind: str, name: object, where: str, known: Iterable[str]) -> CausalError:
    """The error for a name that does not exist, with the nearest one that does."""
    names = list(known)
    folded = {candidate.casefold(): candidate for candidate in names}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f"Did you mean {folded[nearest[0]]!r}?" if nearest else f"It has {listing(names) or 'none'}."
    return CausalError(f"No {kind} {name!r} in {where}. {hint}")
