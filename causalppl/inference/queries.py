"""The basic queries: means and samples."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from causalppl.inference import choose
from causalppl.inference.choose import Answer, Options
from causalppl.inference.plan import Plan, Quantity
from causalppl.inference.situation import Situation
from causalppl.inference.targets import Target
from causalppl.results import Estimate, Samples, Table


def as_estimate(situation: Situation, label: str, answer: Answer, numbers: np.ndarray) -> Estimate:
    value, stderr, low, high = (
        part if situation.rows else part[0] if part.ndim > 1 else float(part[0]) for part in numbers
    )
    return Estimate(label, value, stderr, (low, high), answer.method == "exact", answer.method, answer.assumptions)


def mean(situation: Situation, target: Target, options: Options) -> Estimate:
    answer = choose.expectations(situation, lambda plan: [[(1, target.node(plan, plan.world))]], options)
    return as_estimate(situation, target.expected(situation), answer, answer.numbers[0])


def curve(situation: Situation, treatment: str, labels: Mapping[Any, str], target: Target, options: Options) -> Table:
    """The mean at each value of the treatment that has a label. The situation's last world must have no evidence.

    The values share the run of the story, the evidence, the noise, and whatever the treatment does not change.
    """
    estimates: dict[Any, Estimate] = {}

    def ask(plan: Plan) -> list[Quantity]:
        nodes = (target.node(plan, plan.changed({treatment: value})) for value in labels if value not in estimates)
        first = next(nodes)
        return [[(1, node)] for node in (first, *islice(nodes, plan.worlds_that_fit(first) - 1))]

    while len(estimates) < len(labels):
        answer = choose.expectations(situation, ask, options, apart=True)
        for value, numbers in zip(list(labels)[len(estimates) :], answer.numbers, strict=False):
            estimates[value] = as_estimate(situation, labels[value], answer, numbers)
    return Table(estimates)


def sample(situation: Situation, options: Options, names: list[str] | None = None) -> Samples:
    def named(plan: Plan) -> list[str]:
        return names or [name for name in plan.structure.names if not plan.structure.variables[name].ragged]

    def ask(plan: Plan) -> list[Quantity]:
        return [[(1, plan.network.node(plan.world, name))] for name in named(plan)]

    plans = choose.plans(situation, ask, options)
    names = named(plans[0])
    if any(layer.evidence for layer in situation.layers):
        choose.refuse_data(situation, plans[0].structure)
    parts, methods = zip(*(choose.units(plan, options) for plan in plans), strict=True)
    columns = parts[0]
    if len(plans) > 1:
        order = torch.from_numpy(np.argsort(np.concatenate([plan.rows for plan in plans])))
        columns = [torch.cat(column)[order] for column in zip(*parts, strict=True)]
    tensors = {name: c.transpose(0, 1) if situation.rows else c[0] for name, c in zip(names, columns, strict=True)}
    method = max(methods, key=choose.METHODS.index)
    return Samples(tensors, situation.story.states, method, choose.assumptions(plans, jointly=True))
