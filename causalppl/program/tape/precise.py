"""Replay a tape in double precision, with other values for what is learned, so that it can be differentiated
and so that chances near 1 keep their digits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from causalppl.program.tape import operations
from causalppl.program.tape.nodes import FINE, LEARNED, Node, substitute, upstream

#: A story that detaches a value, or rounds it to single precision, still depends on it.
_INSTEAD = {Tensor.detach: Tensor.clone, torch.detach: Tensor.clone, Tensor.float: Tensor.double}


def precise(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def as_written(tensor: Tensor) -> Tensor:
    """As `precise`, but a number just below 1 becomes the shortest decimal that rounds to it, as 0.999999 does."""
    result = precise(tensor)
    if tensor.dtype == torch.float32 and (near := (tensor > 1 - FINE) & (tensor < 1)).any():
        for digits in (7, 6, 5, 4):
            decimal = tensor.double().round(decimals=digits)
            result = torch.where(near & (decimal.float() == tensor), decimal, result)
    return result


def _takes_default_type(step: Node) -> bool:
    """Whether only Python numbers make the result a float, as in `torch.where(test, 0.9, 0.1)`."""
    floats = step.value.is_floating_point() and not any(source.value.is_floating_point() for source in step.inputs)
    return floats and operations.name_of(step.op) in operations.ELEMENTWISE


class PreciseReplay:
    """As `Replay`. `learned` gives the value to use in place of a learned tensor, and `constant` that of another."""

    def __init__(
        self,
        outputs: Sequence[Node],
        live: int,
        learned: Callable[[Tensor], Tensor],
        constant: Callable[[Tensor], Tensor] = precise,
    ) -> None:
        self._outputs, self._learned, self._constant = outputs, learned, constant
        self._steps = list(upstream(outputs, lambda node: node.fine or bool(node.mask & (live | LEARNED))))
        self._untyped = {step for step in self._steps if step.op and _takes_default_type(step)}
        self.names = [node.name for node in self._steps if node.name is not None]

    def call(self, op: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
        return op(*args, **kwargs)

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        values: dict[Node, Tensor] = {}

        def value(part: Any) -> Any:
            if isinstance(part, torch.dtype):
                return torch.float64 if part.is_floating_point else part
            return values[part] if part in values else self._constant(part.value.detach())

        for step in self._steps:
            if step.name is not None:
                result = inputs[step.name]
            elif step.op is None:
                result = step.value if step.origin is None else self._learned(step.origin)
            else:
                args, kwargs = substitute((step.args, step.kwargs), (Node, torch.dtype), value)
                if step in self._untyped:
                    args = substitute(args, float, partial(torch.tensor, dtype=torch.float64, device=step.value.device))
                result = self.call(_INSTEAD.get(step.op, step.op), args, kwargs)
            values[step] = result.to(value(step.value.dtype))
        return list(map(value, self._outputs))
