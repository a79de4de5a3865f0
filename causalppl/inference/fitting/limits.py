"""Replays of a story for the likelihood, which keep what torch would lose at very large and infinite values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from causalppl.program.recording import Step
from causalppl.program.runtime import core
from causalppl.program.tape.nodes import Node, gather, substitute
from causalppl.program.tape.operations import ELEMENTWISE, name_of
from causalppl.program.tape.precise import PreciseReplay

_STEEP_AT_ZERO = ("sqrt", "pow", "__pow__")


class LimitReplay(PreciseReplay):
    """An operation that meets an infinity passes on no gradient there, in place of NaN.

    That is the limit wherever the result is finite again, as for `sigmoid(b * log(dose))` at a dose of zero.
    """

    def call(self, op: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
        result = op(*args, **kwargs)
        if name_of(op) not in ELEMENTWISE or name_of(op) == "where" or not result.is_floating_point():
            return result
        odd = ~result.isfinite() | ((result == 0) & (name_of(op) in _STEEP_AT_ZERO))
        for part in gather((args, kwargs), Tensor):
            odd = odd | ~part.isfinite()
        args, kwargs = substitute((args, kwargs), Tensor, lambda part: torch.where(odd, 1, part))
        return torch.where(odd, result.detach(), op(*args, **kwargs))


def with_logits(step: Step) -> tuple[list[Node], Callable[[Any], Any]]:
    """The leaves to replay, and what makes the distribution of them: `Bernoulli(sigmoid(z))` is scored from z.

    As a chance, an outlier's is rounded to 0 or 1, and then it would not pull on the fit at all.
    """
    leaves = step.template.leaves
    if isinstance(core(step.site.distribution), torch.distributions.Bernoulli) and len(leaves) == 1:
        [leaf], has_chance = leaves, "probs" in vars(core(step.template.build()))
        while leaf.op is not None and name_of(leaf.op) == "expand":
            leaf = leaf.inputs[0]
        if has_chance and leaf.op is not None and name_of(leaf.op) in ("sigmoid", "special_expit"):
            return leaf.inputs, lambda d: type(core(d))(logits=core(d).probs, validate_args=False)
    return leaves, lambda d: d
