"""What happens at one variable, written once for the loop and the batched engine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from causalppl.errors import CausalError
from causalppl.program import functions, values
from causalppl.program.batch import Batch, Column, NoiseKey
from causalppl.program.network import Node
from causalppl.program.noise import Coupling, coupling_of, is_discrete
from causalppl.program.runtime import core

#: The log width of the window that a seen continuous value stands for. It cancels between units, except that
#: a unit which explains the value by a point mass outweighs any that explains it by a density.
LOG_WINDOW = -1000.0


def noise_key(name: str, coupling: Coupling, d: Any, explicit: bool = True) -> NoiseKey:
    return name, coupling.kind, tuple(coupling.shape(d) if explicit else coupling.draw_shape(d))


def log_likelihood(coupling: Coupling, d: Any, seen: Tensor) -> Tensor:
    if isinstance(core(d), dist.MaskedMixture | dist.ZeroInflatedDistribution) and not is_discrete(d):
        return _with_point_mass(core(d), seen).sum()
    total = coupling.log_prob(d, seen).double()
    total = total.sum() if total.dim() else total
    return total if is_discrete(d) else total + LOG_WINDOW * seen.numel()


def _with_point_mass(d: Any, seen: Tensor) -> Tensor:
    """Each event's log likelihood, for the families whose own `log_prob` adds a mass to a density."""

    def part(d: Any) -> Tensor:
        each = (
            coupling_of(d).log_prob(d, seen).double() + LOG_WINDOW * (not is_discrete(d)) * core(d).event_shape.numel()
        )
        return each.reshape(*each.shape[: seen.dim() - len(d.event_shape)], -1).sum(-1)

    if isinstance(d, dist.MaskedMixture):
        return torch.where(d.mask, part(d.component1), part(d.component0))
    return torch.where(seen == 0, d.gate.double().log(), torch.log1p(-d.gate.double()) + part(d.base_dist))


def parameter_checks(d: Any) -> Iterator[tuple[str, Any, Tensor]]:
    """Each parameter's description, its constraint, and its value. Matrices are left to their factorisation."""
    state = vars(d)
    try:
        rules = d.arg_constraints
    except NotImplementedError:
        rules = {}
    for name, rule in (_inherited_rules(d.__class__) | rules).items():
        if isinstance(state.get(name), Tensor) and not constraints.is_dependent(rule) and rule.event_dim < 2:
            yield f"the {name} of its {type(d).__name__}", rule, state[name]
    for part in state.values():
        if isinstance(part, Distribution):
            yield from parameter_checks(part)


@cache
def _inherited_rules(family: type) -> dict[str, Any]:
    """A family such as Chi2 keeps its parameters under the names that its parent gives them."""
    declared = (vars(parent).get("arg_constraints") for parent in family.__mro__[:0:-1])
    return {name: rule for rules in declared if isinstance(rules, dict) for name, rule in rules.items()}


def all_true(flags: Tensor) -> bool:
    """As `flags.all()`, which torch computes ten times more slowly."""
    return bool(flags.contiguous().view(torch.uint8).min())


def validity(d: Any) -> Tensor:
    """A number that is NaN if a parameter breaks its constraint. That is several times quicker than flags."""
    parts = [
        value if rule is constraints.real else torch.where(rule.check(value), 0.0, math.nan)
        for _, rule, value in parameter_checks(d)
    ]
    return reduce(torch.add, [part.sum() if part.dim() else part for part in parts]) if parts else torch.zeros(())


def all_valid(validities: Tensor) -> bool:
    return not validities.max().isnan()


def fault_in(d: Any) -> str | None:
    """The first parameter that breaks its constraint, in words."""
    for what, rule, value in parameter_checks(d):
        if not (valid := rule.check(value)).all():
            shown = value.expand(valid.shape + value.shape[value.dim() - rule.event_dim :])[~valid][0]
            return f"{what} is {shown.tolist() if shown.dim() else format(float(shown), 'g')}, outside {rule}"
    return None


def as_drawn(value: Tensor, d: Any) -> Tensor:
    """A value in the type that this distribution gives, which a branch of another family may have changed."""
    return value.long() if isinstance(core(d), torch.distributions.Categorical) else value


def usable_noise(node: Node, noise: Tensor, fresh: Tensor, log_weight: Tensor) -> Tensor:
    """Noise read from evidence. A unit that the evidence rules out keeps any, since it will not count."""
    if noise.sum().isfinite():
        return noise
    possible = (log_weight > -math.inf).reshape(log_weight.shape + (1,) * (noise.dim() - log_weight.dim()))
    noise = torch.where(possible, noise, fresh)
    if noise.isnan().any():
        raise CausalError(
            f"The evidence on {node.name!r} lies too far in the tail of its distribution for its noise to be "
            "recovered. Check the value and its units."
        )
    return noise


def inputs_of(node: Node, columns: Mapping[str, Column]) -> dict[str, Tensor]:
    """The values that a node is computed from. A function also learns which of its optional inputs exist."""
    inputs = {name: column.value for name, column in columns.items()}
    for name, (value, drawn) in columns.items() if node.program else ():
        if (variable := node.inputs[name].variable) and variable.exists_by:
            inputs[functions.exists(name)] = value.new_ones(len(value), dtype=torch.bool) if drawn is None else drawn
    return inputs


def finish(batch: Batch, node: Node) -> None:
    """Apply the rules that concern a node's whole column."""
    value, exists = batch.columns[node]
    if node.variable and node.variable.ragged:
        return
    if not node.natural and node.variable is not None:
        values.check_support(node.variable, value if exists is None else value[exists], "be set to")
        value = values.cast(node.variable, value)
    if node.noise in batch.shared:
        first = batch.first.setdefault(node.noise, node)
        if first is not node and first.natural:
            value = _unchanged(batch, first, node, value)
    batch.columns[node] = Column(value, exists)


def _unchanged(batch: Batch, first: Node, node: Node, value: Tensor) -> Tensor:
    """Where no parent differs from the first world, keep that world's value, untouched by rounding."""
    same = torch.ones(batch.size, dtype=torch.bool, device=value.device)
    for name, source in node.inputs.items():
        if source is not first.inputs[name]:
            now, then = batch.column(source), batch.column(first.inputs[name])
            if now is None or then is None or (source.variable and source.variable.ragged):
                return value
            equal = now.value == then.value
            same &= equal.flatten(1).all(1) if equal.dim() > 1 else equal
            if all_true(~same):
                return value
    return torch.where(same.reshape(-1, *(1,) * (value.dim() - 1)), batch.columns[first].value, value)
