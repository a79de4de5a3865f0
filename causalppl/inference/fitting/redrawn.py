"""A fitted story at other values of its unknowns, whose recorded runs are computed again and not recorded again."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from causalppl.inference.situation import Situation
from causalppl.program.cases import Cases
from causalppl.program.recording import Recording
from causalppl.program.tape.nodes import LEARNED, Node, substitute, upstream
from causalppl.program.unknowns import Supplied


def situations(situation: Situation, values: Mapping[str, Tensor]) -> Iterator[Situation]:
    """One for each row of values. Each has the runs that were recorded while the first was in use."""
    story, structure = situation.story, situation.story.structure()
    assert isinstance(story.function, Supplied)
    first: tuple[Supplied, Cases] | None = None
    for row in zip(*values.values(), strict=True):
        function = story.function.with_values(dict(zip(values, row, strict=True)))
        drawn = replace(story, function=function, given=structure)
        cases = Cases(drawn.program, *(_runs(*first, function) if first else ()))
        first = first or (function, cases)
        yield replace(situation, story=drawn, recorded=cases)


def _runs(old: Supplied, cases: Cases, new: Supplied) -> Iterator[Recording]:
    values = {id(unknown.value): new.unknowns[name].value for name, unknown in old.unknowns.items()}
    return (_again(run, values) for run in cases.recordings if run.error is None and not run.tape.learned_left)


def _again(run: Recording, values: Mapping[int, Tensor]) -> Recording:
    """With these values in place of the learned tensors of those ids. No guard reads one, so the run still holds."""
    new: dict[Node, Node] = {}
    leaves = [leaf for step in run.steps.values() for leaf in step.template.leaves]
    with torch.no_grad():
        for old in upstream(leaves, lambda node: bool(node.mask & LEARNED)):
            if old.op is not None:
                args, kwargs = substitute((old.args, old.kwargs), Node, lambda node: new.get(node, node))
                plain, options = substitute((args, kwargs), Node, lambda node: node.value)
                node = new[old] = Node(old.op(*plain, **options).to(old.value.dtype), old.mask, old.op, args, kwargs)
                node.taint, node.fine = old.taint, old.fine
            elif id(old.origin) in values:
                node = new[old] = Node(values[id(old.origin)].detach(), old.mask)
                node.origin = values[id(old.origin)]
    again = copy.copy(run)
    again.steps = {}
    for name, step in run.steps.items():
        template = copy.copy(step.template)
        template.leaves = [new.get(leaf, leaf) for leaf in template.leaves]
        again.steps[name] = replace(step, site=replace(step.site, distribution=template.build()), template=template)
    return again
