"""Choose a formula for P(outcome | do(treatment), given): the textbook ones first, then the ID and IDC algorithms."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import replace

from causalppl.errors import CausalError, NotIdentifiable, listing
from causalppl.graph.adjustment import Adjustment
from causalppl.graph.dag import Dag
from causalppl.graph.frontdoor import FrontDoor
from causalppl.graph.identification.algebra import Algebra
from causalppl.graph.identification.estimand import Estimand
from causalppl.graph.identification.expression import Expression, Probability, Product, Sum
from causalppl.graph.identification.kernels import effect_formula
from causalppl.graph.identification.printing import Text
from causalppl.graph.identification.projection import Projection
from causalppl.graph.identification.witness import refuse_hedge
from causalppl.graph.marks import Marks
from causalppl.graph.subsets import fewest

_FRONT_DOORS = 8  # How many minimal front-door sets compete on size.
_PRUNING = 1_000_000  # Tries times nodes.
_SMALL = 12  # Up to this many variables, the formula that uses them all competes too.

Formula = tuple[Expression, str]


def identifiable(dag: Dag, latent: Set[str], treatment: Set[str], outcome: Set[str], given: Set[str]) -> bool:
    return Projection(dag, latent).obstacle(*_unconditional(dag, treatment, outcome, given)) is None


class NoOverlap(CausalError):
    """The formulas found condition on values that a deterministic variable rules out."""


def identify(dag: Dag, marks: Marks, treatment: Set[str], outcome: Set[str], given: Set[str]) -> Estimand:
    """A formula that conditions on a variable beside all that fix it is undefined, so look for one without it."""
    estimand = _identify(dag, marks, treatment, outcome, given)
    while tied := _tied(dag, marks, estimand):
        marks = replace(marks, latent=marks.latent | tied)
        if not (
            tied.isdisjoint(treatment | outcome | given) and identifiable(dag, marks.latent, treatment, outcome, given)
        ):
            raise NoOverlap(
                f"Positivity fails: {listing(sorted(tied))} is deterministic, and the formula {estimand} needs it to "
                "vary apart from its causes. No other formula was found. Give it noise, if it has any."
            )
        estimand = _identify(dag, marks, treatment, outcome, given)
    return estimand


def _tied(dag: Dag, marks: Marks, estimand: Estimand) -> set[str]:
    """The variables that a term is conditioned on together with what fixes them."""
    terms = estimand.expression.terms() if marks.deterministic else ()
    tied = {name for term in terms for name in marks.fixed_by(dag, term.given).intersection(term.given)}
    # Adjustment gives no weight to impossible combinations of the covariates.
    return tied.intersection(estimand.treatment) if estimand.method in ("backdoor", "no effect") else tied


def _identify(dag: Dag, marks: Marks, treatment: Set[str], outcome: Set[str], given: Set[str]) -> Estimand:
    y, x, z, selected = (tuple(dag.ordered(group)) for group in (outcome, treatment, given, marks.selected))
    question = Text().question(y, x, z)
    if hidden := marks.latent & (treatment | outcome | given):
        raise NotIdentifiable(
            f"{question} cannot be had from data, because {listing(sorted(hidden))} is latent. "
            "Every variable in the question must be measured."
        )
    formula = _adjustment(dag, marks, _acting(dag, treatment, outcome | given), outcome, given)
    if formula is None:
        causes, effects = _unconditional(dag, treatment, outcome, given)
        projection = Projection(dag, marks.latent)
        refuse_hedge(question, projection, causes, effects, advise=not marks.selected)
        formulas = (
            _finish(Algebra(dag), joint, outcome, effects - outcome, treatment | given)
            for joint in _candidates(projection, causes, effects)
        )
        formula = min(formulas, key=lambda formula: formula[0].size)
        # The formula is about everyone. It carries over if selection changes none of its terms.
        if marks.selected and not all(_unmoved(dag, term, marks.selected) for term in formula[0].terms()):
            marks.refuse_selection(f"the formulas found for {question}")
    return Estimand(*formula, y, x, z, selected, frozenset(dag.parents))


def _acting(dag: Dag, treatment: Set[str], outcome: Set[str]) -> set[str]:
    """The treatments that reach the outcome. Rule 3 of the do-calculus drops the others."""
    causes = dag.ancestors(outcome, avoid=treatment)
    return {name for name in treatment if not causes.isdisjoint(dag.children[name])}


def _unconditional(dag: Dag, treatment: Set[str], outcome: Set[str], given: Set[str]) -> tuple[Set[str], Set[str]]:
    """IDC: what to set and what to get the joint distribution of.

    By rule 2, seeing a variable equals setting it unless an open path from the outcome points into it.
    """
    seen: Set[str] = frozenset()
    if given:
        cut = dag.cut(treatment)
        side, _ = cut.spread(outcome, cut.ancestors(outcome | given), treatment | given)
        seen = {name for name in given if not side.isdisjoint(cut.parents[name])}
    return _acting(dag, treatment | (given - seen), outcome | seen), outcome | seen


def _adjustment(dag: Dag, marks: Marks, treatment: Set[str], outcome: Set[str], given: Set[str]) -> Formula | None:
    algebra = Algebra(dag)
    if not treatment:
        if marks.selected and not dag.separated(outcome, marks.selected, given):
            return None
        return algebra.probability(outcome, given), "no effect"
    question = Adjustment(dag, marks, treatment, outcome, required=given)
    if not question.exists() or (given and (marks.selected or not dag.descendants(treatment).isdisjoint(given))):
        return None
    members = question.cheapest({}) - given
    kept = dag.blanket(outcome, treatment | members | given) & given if given else given
    response = Probability(tuple(dag.ordered(outcome)), (*dag.ordered(treatment), *dag.ordered(members | kept)))
    if not members:
        return response, "backdoor"
    return Sum(tuple(dag.ordered(members)), Product((response, algebra.probability(members, given)))), "backdoor"


def _front_door(dag: Dag, latent: frozenset[str], treatment: Set[str], outcome: Set[str]) -> Formula | None:
    if not (found := FrontDoor(dag, Marks(latent), treatment, outcome).sets(minimal=True)[:_FRONT_DOORS]):
        return None
    x, m, y = (tuple(dag.ordered(group)) for group in (treatment, min(found, key=len), outcome))
    onward = Sum(x, Product((Probability(y, x + m), Probability(x))))
    return Sum(m, Product((Probability(m, x), onward))), "front-door"


def _candidates(projection: Projection, treatment: Set[str], outcome: Set[str]) -> Iterator[Formula]:
    dag, latent = projection.dag, frozenset(projection.hidden)
    if textbook := _adjustment(dag, Marks(latent), treatment, outcome, frozenset()) or _front_door(
        dag, latent, treatment, outcome
    ):
        yield textbook
        return
    # A variable that can be treated as latent need not appear (Tikka and Karvanen 2018).
    ancestors = dag.ancestors(outcome)
    others = ancestors - latent - treatment - outcome

    def using(needed: Set[str]) -> Projection:
        return Projection(dag, latent | (others - needed))

    needed = fewest(
        dag.ordered(others), lambda some: not using(some).obstacle(treatment, outcome), _PRUNING / len(ancestors)
    )
    yield effect_formula(using(needed), treatment, outcome), "ID"
    if len(needed) < len(others) <= _SMALL:
        yield effect_formula(projection, treatment, outcome), "ID"


def _finish(algebra: Algebra, joint: Formula, outcome: Set[str], seen: Set[str], fixed: Set[str]) -> Formula:
    """Condition on what stays seen, and average over variables that the formula mentions but does not depend on."""
    expression, method = joint
    if seen:
        expression, method = algebra.ratio(expression, algebra.sum(outcome, expression)), "IDC"
    if idle := expression.free - outcome - fixed:
        expression = algebra.sum(idle, algebra.product([expression, algebra.probability(idle)]))
    return expression, method


def _unmoved(dag: Dag, term: Probability, selected: Set[str]) -> bool:
    return selected.isdisjoint(term.free) and dag.separated(term.of, selected, term.given)
