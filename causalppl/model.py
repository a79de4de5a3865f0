"""`@scm` and the model that it makes."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, overload

import torch

from causalppl.errors import CausalError
from causalppl.files import PathLike
from causalppl.graph import CausalGraph
from causalppl.graph.arguments import as_names
from causalppl.inference import distribution, effects, queries, stable, targets
from causalppl.inference.choose import Options
from causalppl.inference.fitting import identified, uncertainty  # The rest of it loads on first use.
from causalppl.inference.grid import grid
from causalppl.inference.situation import Situation, statement
from causalppl.program import runtime
from causalppl.program.handlers import as_changes
from causalppl.program.story import Story
from causalppl.results import Curves, Estimate, Mediation, Samples, Table, html

#: A variable's name, a function whose parameters name variables, or a mapping from names to values for an event.
Quantity = str | Callable[..., Any] | Mapping[str, Any]


class SCM:
    """An immutable structural causal model that is still a Pyro program. Make one with `@scm`.

    Queries choose their own method, and repeat. Each takes `method=` to override that choice, `n=` for the
    effective number of units to sample, and `seed=`.
    """

    _situation: Situation

    def __init__(self, situation: Situation) -> None:
        story = situation.story
        about = {key: getattr(story.function, key, None) for key in ("__doc__", "__module__", "__qualname__")}
        vars(self).update(about, _situation=situation, __name__=story.name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("An SCM is immutable. do, condition and bind each return a new one.")

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._situation.story.program)

    def __get__(self, instance: object, owner: type | None = None) -> SCM:
        """A story that is a method gets its object."""
        story = self._situation.story
        is_method = story.lacks and next(iter(self.__signature__.parameters)) == "self"
        return self.bind(instance) if is_method and instance is not None else self

    def __reduce__(self) -> Any:
        """`@scm` has taken the story's name, so pickle must find the story through the model that now has it."""
        module, name, situation = self.__module__, vars(self)["__qualname__"], self._situation
        named = getattr(sys.modules.get(module), name or "", None)
        if named is self:
            return name
        if (fit := situation.story.fit) is not None:
            from causalppl.inference.fitting import fitted

            return _refitted, (SCM(Situation(fit.original)), replace(situation, story=fitted.detached(situation.story)))
        if isinstance(named, SCM) and named._situation.story.function is situation.story.function:
            return _derived, (named, replace(situation, story=replace(situation.story, function=print)))
        return SCM, (situation,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the story once as a Pyro program, with its interventions and evidence."""
        return self._situation.run(args, kwargs)

    def __repr__(self) -> str:
        return f"<SCM {self._situation.describe(self._situation.story.name)}>"

    def _repr_html_(self) -> str:
        story = self._situation.story
        parts = [html.paragraph(self._situation.describe(story.name), "b")]
        parts += [html.paragraph(inspect.cleandoc(self.__doc__).partition("\n\n")[0])] if self.__doc__ else []
        try:
            parts.append(html.picture((graph := self.graph).draw().svg, str(graph)))
        except CausalError as error:
            parts.append(html.paragraph(f"No graph: {error}"))
        return "".join(parts) + (story.fit._repr_html_() if story.fit else "")

    @property
    def graph(self) -> CausalGraph:
        """The causal graph. After `do` or `counterfactual`, it is the cut one."""
        return identified.with_arguments(self._situation)

    @property
    def _holds_all_rows(self) -> bool:
        story = self._situation.story
        if story.fit is not None and story.fit.plated:
            return False
        return any(each.has_data and each.example.numel() > 1 for each in story.structure().variables.values())

    @property
    def states(self) -> Mapping[str, Sequence[str]]:
        """The names of the values 0, 1, ... of discrete variables."""
        return MappingProxyType(self._situation.story.states)

    def bind(self, /, *args: Any, **kwargs: Any) -> SCM:
        """The model with these arguments of the story fixed."""
        return SCM(self._situation.bind(args, kwargs))

    def do(self, mapping: Mapping[str, Any] | None = None, /, **changes: Any) -> SCM:
        """Set variables, cutting them off from their causes.

        A value is a number, state name, tensor, distribution, or a function of other variables. A function that
        names its own variable gets the natural value, as in `do(dose=lambda dose: dose + 1)`.
        """
        return SCM(self._situation.do(as_changes(mapping, changes)))

    def condition(self, mapping: Mapping[str, Any] | None = None, /, **evidence: Any) -> SCM:
        """Keep the units that show this evidence: values, or predicates such as `lambda y: y > 0`."""
        return SCM(self._situation.condition(as_changes(mapping, evidence)))

    def condition_each(self, data: Any) -> SCM:
        """Condition on each row of a table separately. Answers then hold one value per row. Empty cells are unseen."""
        return SCM(self._situation.condition_each(data))

    def counterfactual(self, mapping: Mapping[str, Any] | None = None, /, **changes: Any) -> SCM:
        """Keep the noise of the units described so far, and rerun them with these changes."""
        return SCM(self._situation.counterfactual(as_changes(mapping, changes)))

    def sample(self, n: int, seed: int | None = None, *, method: str | None = None) -> Samples:
        """Draw `n` equally weighted units. Without a seed, this follows `pyro.set_rng_seed`."""
        if n is None:
            raise CausalError("sample needs the number of units to draw.")
        if seed is None:
            with runtime.LOCK:
                seed = int(torch.randint(2**62, (), device="cpu"))
        if self._situation.story.fit is None:
            return queries.sample(self._situation, Options(method, n, seed))
        identified.check(self._situation, self._situation.story.fit.columns)
        return uncertainty.sample(self._situation, Options(method, n, seed))

    def mean(
        self, target: Quantity, *, method: str | None = None, n: int | None = None, seed: int | None = 0
    ) -> Estimate:
        """The expectation of a variable, or of a function such as `lambda x, y: x * y`."""
        return self._mean(targets.quantity(self._situation, target), Options(method, n, seed or 0))

    def prob(
        self,
        event: Callable[..., Any] | Mapping[str, Any],
        *,
        method: str | None = None,
        n: int | None = None,
        seed: int | None = 0,
    ) -> Estimate:
        """The probability of an event: a mapping such as `{"y": 1}`, or a predicate such as `lambda y: y > 0`."""
        return self._mean(targets.event(self._situation, event), Options(method, n, seed or 0))

    def distribution(
        self, name: str, *, method: str | None = None, n: int | None = None, seed: int | None = 0
    ) -> Table:
        """The probability of each state of a discrete variable, by state name where it has names."""
        options = Options(method, n, seed or 0)
        return self._ask(lambda s, o: distribution.distribution(s, name, o), options, [name], is_probability=True)

    def effect(
        self,
        treatment: str,
        outcome: Quantity,
        treated: Any = 1,
        control: Any = 0,
        *,
        method: str | None = None,
        n: int | None = None,
        seed: int | None = 0,
    ) -> Estimate:
        """The mean outcome under `treated` less that under `control`, among the units described so far."""
        target = targets.outcome(self._situation, outcome)
        return self._ask(
            lambda s, options: effects.effect(s, treatment, target, treated, control, options),
            Options(method, n, seed or 0),
            target.reads,
            [treatment],
        )

    def mediation(
        self,
        treatment: str,
        outcome: Quantity,
        via: str | Iterable[str],
        treated: Any = 1,
        control: Any = 0,
        *,
        method: str | None = None,
        n: int | None = None,
        seed: int | None = 0,
    ) -> Mediation:
        """Split an effect into the part that passes through `via` and the rest.

        The direct effect treats while the mediators keep their untreated values. The indirect one is the remainder.
        """
        target = targets.outcome(self._situation, outcome)
        via = as_names(via)
        return self._ask(
            lambda s, options: effects.mediation(s, treatment, target, via, treated, control, options),
            Options(method, n, seed or 0),
            [*target.reads, *via],
            [treatment],
            [treatment, *via],
        )

    def dose_response(
        self,
        treatment: str,
        outcome: Quantity,
        doses: Iterable[Any] | None = None,
        *,
        method: str | None = None,
        n: int | None = None,
        seed: int | None = 0,
    ) -> Curves:
        """The mean outcome at each dose, among the units described so far. `plot()` draws it with its band.

        The doses are by default all of a few states, or nine steps over the middle 95% of the treatment.
        """
        has_evidence = any(layer.evidence for layer in self._situation.layers)
        worlds = {"do": (self.counterfactual if has_evidence else self.do, f"if {treatment} were set to this")}
        options = Options(method, n, seed or 0)
        return self._curves(treatment, outcome, grid(self._situation, treatment, doses), worlds, options)

    def compare(
        self,
        treatment: str,
        outcome: Quantity,
        values: Iterable[Any] | None = None,
        *,
        facts: Mapping[str, Any] | None = None,
        method: str | None = None,
        n: int | None = None,
        seed: int | None = 0,
    ) -> Curves:
        """The mean outcome on seeing, doing and imagining each value of the treatment. `plot()` draws all three.

        Args:
            values: by default as for `dose_response`.
            facts: the evidence that picks the units to imagine. By default, they got the first of the values.
        """
        values = grid(self._situation, treatment, values)
        if treatment in self._situation.layers[-1].changes or treatment in dict(self._situation.layers[-1].evidence):
            raise CausalError(
                f"compare sees and sets {treatment!r} itself, so leave it out of do and condition. "
                "Give the units to imagine as facts=, or use dose_response for the curve of these units."
            )
        facts = as_changes({treatment: values[0]} if facts is None else facts, {})
        units = ", ".join(statement(*fact) for fact in facts.items())
        worlds = {
            "see": (self.condition, f"among those with this {treatment}"),
            "do": (self.do, f"if {treatment} were set to this for all"),
            "imagine": (self.condition(facts).counterfactual, f"had it been this, among those with {units}"),
        }
        return self._curves(treatment, outcome, values, worlds, Options(method, n, seed or 0))

    def stable_prediction(
        self,
        target: str,
        held: Mapping[Any, Any],
        *,
        starred: Any,
        method: str | None = None,
        n: int | None = None,
        seed: int | None = 0,
    ) -> Estimate:
        """The target's mean where unstable edges are `held`, as in `{("w", "x"): 0}`, given that world's values."""
        return self._ask(
            lambda s, options: stable.prediction(s, target, held, starred, options),
            Options(method, n, seed or 0),
            [target],
            [edge if isinstance(edge, str) else edge[0] for edge in held] if isinstance(held, Mapping) else [],
        )

    def necessity(
        self,
        cause: str,
        outcome: Quantity,
        treated: Any = 1,
        control: Any = 0,
        *,
        method: str | None = None,
        n: int | None = None,
        seed: int | None = 0,
    ) -> Estimate:
        """Among units with the cause and the outcome, the share that would lack the outcome without the cause."""
        return self._attribution(True, cause, outcome, treated, control, Options(method, n, seed or 0))

    def sufficiency(
        self,
        cause: str,
        outcome: Quantity,
        treated: Any = 1,
        control: Any = 0,
        *,
        method: str | None = None,
        n: int | None = None,
        seed: int | None = 0,
    ) -> Estimate:
        """Among units with neither the cause nor the outcome, the share that the cause would give the outcome."""
        return self._attribution(False, cause, outcome, treated, control, Options(method, n, seed or 0))

    def fit(
        self,
        data: Any = None,
        *,
        method: str | None = None,
        intervened: Any = None,
        trust_story: bool = False,
        seed: int = 0,
    ) -> SCM:
        """The model with its unknowns learned from a table. Its answers then carry their uncertainty.

        Args:
            data: may be left out for a story whose bound arguments reach `obs=`.
            intervened: the variables that an experiment set, each with True, a column's name or a flag for each row.
            trust_story: answer where only the story's functional form or priors, and not the data, settle the answer.
        """
        from causalppl.inference.fitting import fitted

        return SCM(Situation(fitted.fit(self._unchanged("fit"), data, method, intervened, trust_story, seed)))

    @property
    def parameters(self) -> Mapping[str, Estimate]:
        """What `fit` learned of each unknown. It is empty before that."""
        return self._situation.story.fit or MappingProxyType({})

    def save(self, path: PathLike) -> None:
        """Write the fit as one safetensors file. A crash leaves any older file whole."""
        from causalppl.inference.fitting import saving

        saving.save(self._unchanged("save"), path)

    def restore(self, path: PathLike) -> SCM:
        """The model with a saved fit. A fit of a different story is refused."""
        from causalppl.inference.fitting import saving

        return SCM(Situation(saving.restore(self._unchanged("restore"), path)))

    def _unchanged(self, action: str) -> Story:
        if any(layer.changes or layer.evidence for layer in self._situation.layers):
            hint = " For rows from an experiment, pass intervened= to fit." * (action == "fit")
            raise CausalError(f"Call {action} on the model itself, and do or condition afterwards.{hint}")
        return self._situation.story

    def _ask(
        self,
        query: Callable[[Situation, Options], uncertainty.Result],
        options: Options,
        outcomes: Iterable[str],
        *treatments: Iterable[str],
        is_probability: bool = False,
    ) -> uncertainty.Result:
        """Run a query. After `fit`, each set of treatments must have an identified effect on the outcomes."""
        if self._situation.story.fit is None:
            return query(self._situation, options)
        for names in treatments or [()]:
            identified.check(self._situation, outcomes, names)
        return uncertainty.answer(self._situation, query, options, is_probability)

    def _mean(self, target: targets.Target, options: Options) -> Estimate:
        return self._ask(
            lambda s, options: queries.mean(s, target, options), options, target.reads, is_probability=target.is_event
        )

    def _curves(
        self,
        treatment: str,
        outcome: Quantity,
        values: Sequence[Any],
        worlds: Mapping[str, tuple[Callable[..., SCM], str]],
        options: Options,
    ) -> Curves:
        """`worlds` has, for each curve, how to get the model at a value and what that means."""
        target = targets.outcome(self._situation, outcome)
        curves = {
            kind: _curve({value: world({treatment: value}) for value in values}, treatment, target, options)
            for kind, (world, _) in worlds.items()
        }
        meanings = {kind: meaning for kind, (_, meaning) in worlds.items()}
        return Curves(treatment, target.expected(self._situation), curves, meanings)

    def _attribution(
        self, necessary: bool, cause: str, outcome: Quantity, treated: Any, control: Any, options: Options
    ) -> Estimate:
        reads = targets.quantity(self._situation, outcome).reads
        if self._situation.story.fit is not None:
            identified.check(self._situation.condition({cause: treated}), reads, [cause])
        return self._ask(
            lambda s, o: effects.attribution(s, necessary, cause, outcome, treated, control, o),
            options,
            (),
            is_probability=True,
        )


def _curve(models: Mapping[Any, SCM], treatment: str, target: targets.Target, options: Options) -> dict[Any, Estimate]:
    """The mean in the model for each value of the treatment. Where they have the same units, that is one query."""
    first = next(iter(models.values()))
    if first._situation.layers[-1].evidence:
        return {value: model._mean(target, options) for value, model in models.items()}
    labels = {value: target.expected(model._situation) for value, model in models.items()}
    table = first._ask(
        lambda s, o: queries.curve(s, treatment, labels, target, o),
        options,
        target.reads,
        is_probability=target.is_event,
    )
    return dict(table.estimates)


def _refitted(original: SCM, situation: Situation) -> SCM:
    from causalppl.inference.fitting import fitted

    return SCM(replace(situation, story=fitted.attached(situation.story, original._situation.story)))


def _derived(named: SCM, situation: Situation) -> SCM:
    return SCM(replace(situation, story=replace(situation.story, function=named._situation.story.function)))


@overload
def scm(
    story: Callable[..., Any], /, *, latent: str | Iterable[str] = (), states: Mapping[str, Sequence[str]] | None = None
) -> SCM: ...
@overload
def scm(
    *, latent: str | Iterable[str] = (), states: Mapping[str, Sequence[str]] | None = None
) -> Callable[[Callable[..., Any]], SCM]: ...
def scm(
    story: Callable[..., Any] | None = None,
    /,
    *,
    latent: str | Iterable[str] = (),
    states: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """Make a Pyro program a causal model.

    Args:
        latent: the variables that are not measured.
        states: for a discrete variable, names for its values 0, 1, ...
    """
    if story is None:
        return functools.partial(scm, latent=latent, states=states)
    if not callable(story) or inspect.isgeneratorfunction(story) or inspect.iscoroutinefunction(story):
        raise CausalError(f"scm takes a plain function that calls pyro.sample, not {story!r}.")
    names = {}
    for name, given in as_changes(states, {}).items():
        names[name] = tuple(given) if isinstance(given, Sequence) and not isinstance(given, str) else ()
        if not names[name] or len({state for state in names[name] if isinstance(state, str)}) < len(names[name]):
            raise CausalError(f"The states of {name!r} must be a list of different strings, not {given!r}.")
    if isinstance(story, SCM):
        return SCM(story._situation.annotate(as_names(latent), names))
    return SCM(Situation(Story(story, getattr(story, "__name__", type(story).__name__), names, as_names(latent))))
