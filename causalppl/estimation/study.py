"""Run the estimator that a design calls for, and put its answers into words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from causalppl.errors import CausalError
from causalppl.estimation import frontdoor, instrument
from causalppl.estimation.arms import TARGETS, Arms
from causalppl.estimation.dependence import copies, shared_noise
from causalppl.estimation.design import Design
from causalppl.estimation.doses import Doses
from causalppl.estimation.effect import Effect
from causalppl.estimation.nuisance import Covariates, Learners
from causalppl.estimation.roles import MOST_ARMS, Treatment, as_treatment
from causalppl.estimation.scores import Comparison, Estimator
from causalppl.table import Column

_LEAST_ROWS = 10
_METHODS = {
    "no effect": "the graph has no causal path",
    "backdoor": "cross-fitted, doubly robust",
    "front-door": "front door through {}",
    "instrument": "instrument {}",
}


@dataclass(frozen=True, eq=False)
class Study:
    """A question, and the complete rows that are to answer it."""

    design: Design
    columns: Mapping[str, Column]
    treatment: Treatment
    y: np.ndarray
    outcome: str
    target: str
    by: tuple[str, ...]
    groups: Column | None
    learners: Learners
    dropped: int

    def effect(self) -> Effect:
        """With several arms, the numbers are arrays, and `contrasts` has each effect."""
        effects = {self.treatment.spelled(one.treated): self._with_groups(one) for one in self.treatment.comparisons}
        first = next(iter(effects.values()))
        if len(effects) == 1:
            return first
        numbers: Any = {
            name: np.array([getattr(effect, name) for effect in effects.values()]).T
            for name in ("value", "stderr", "interval", "crude")
        }
        label = f"{self.target.upper()} of {self.treatment.name} on {self.outcome}"
        estimand = "; ".join(effect.estimand for effect in effects.values())
        general: Any = {"overlap": None, "balance": {}, "sensitivity": None, "groups": {}, "contrasts": effects}
        numbers["interval"] = tuple(numbers["interval"])
        return replace(first, label=label, estimand=estimand, **numbers, **general)

    def _with_groups(self, comparison: Comparison) -> Effect:
        whole, groups = self._effect(comparison, np.ones(len(self.y), dtype=bool), ""), {}
        for code, key in enumerate(self.groups.states if self.groups else ()):
            values = key if len(self.by) > 1 else (key,)
            where = ", ".join(f"{name}={value}" for name, value in zip(self.by, values, strict=True))
            assert self.groups
            try:
                groups[key] = self._effect(comparison, self.groups.values == code, f" where {where}")
            except CausalError as error:
                error.args = (f"In the subgroup {where}: {error}",)
                raise
        return replace(whole, groups=groups)

    def _effect(self, comparison: Comparison, group: np.ndarray, where: str) -> Effect:
        if (rows := int(group.sum())) < _LEAST_ROWS:
            raise CausalError(f"There are only {rows} rows, and an estimate needs at least {_LEAST_ROWS}.")
        design, exact, inflation = self.design, self.design.method == "no effect", 1.0
        found: dict[str, Any] = {"value": 0.0, "stderr": 0.0, "interval": (0.0, 0.0)}
        if not exact:
            counts, answer = self._copies, self._estimator(comparison, group)
            if counts is not None:
                inflation = float(counts[group].mean())
            elif answer.noise is not None:
                inflation = shared_noise(answer.noise[group], self.treatment.values[group], self.y[group])
            answer = answer if inflation == 1 else answer.widened(inflation**0.5)
            found = {name: getattr(answer, name) for name in ("overlap", "balance", "sensitivity", "first_stage")}
            found |= {"value": answer.score.value, "stderr": answer.score.stderr}
            found["interval"] = answer.interval or answer.score.interval
        with np.errstate(invalid="ignore"):
            crude = self.treatment.crude(self.y, comparison, group)
        return Effect(
            label=self._label(comparison) + where,
            exact=exact,
            method=_METHODS[design.method].format(design.instrument or ", ".join(design.mediators)),
            assumptions=self._assumptions(inflation > 1),
            estimand=self._estimand(comparison),
            crude=crude,
            adjusted=design.covariates,
            rows=rows,
            dropped=0 if where else self.dropped,
            **found,
        )

    @cached_property
    def _copies(self) -> np.ndarray | None:
        if self.design.method == "no effect":
            return None
        return copies(self.y, (self.columns[name].values for name in self.design.variables), self.treatment.values)

    @cached_property
    def _estimator(self) -> Estimator:
        design, treatment = self.design, self.treatment
        if design.instrument:
            if len(treatment.levels) > 2 and not all(isinstance(level, int | float) for level in treatment.levels):
                raise CausalError(f"One instrument cannot tell apart the effects of {treatment.name!r}'s categories.")
            scale = np.array(treatment.levels if len(treatment.levels) > 2 else (0, 1), dtype=float)
            doses = scale[treatment.values] if treatment.levels else treatment.values
            ratio = self._ratio(self.columns[design.instrument], doses)
            return lambda pair, group: ratio(Comparison(*scale[np.array(pair)]) if treatment.levels else pair, group)
        plain = self._given(treatment, design.covariates)
        if not design.mediators:
            return plain.estimator(self.y, self.target) if isinstance(plain, Arms) else plain.estimator(self.y)
        mediated: Any = self._given(treatment, design.covariates + design.mediators)
        if isinstance(plain, Arms):
            return frontdoor.through_arms(plain, mediated, self.y, self.target)
        return frontdoor.through_doses(plain, mediated, self.y)

    def _ratio(self, column: Column, doses: np.ndarray) -> Estimator:
        names = self.design.covariates

        def predicted() -> Estimator:
            plain, full = self._covariates(names), self._covariates((*names, column.name))
            return instrument.predicted(column.name, plain, full, doses, self.y, self.learners)

        if len(column.states) > MOST_ARMS:
            return predicted()
        tool = as_treatment(column)
        exposure = self._given(tool, names)
        if isinstance(exposure, Doses):
            return instrument.unless_weak(instrument.numeric(exposure, doses, self.y), predicted)
        on_outcome, on_treatment = (exposure.estimator(response, self.target) for response in (self.y, doses))
        return instrument.ratio(tool.name, on_outcome, on_treatment, tool.comparisons)

    def _covariates(self, names: tuple[str, ...]) -> Covariates:
        return Covariates([self.columns[name] for name in names], len(self.y), self.groups)

    def _given(self, treatment: Treatment, names: tuple[str, ...]) -> Arms | Doses:
        return treatment.given(self._covariates(names), self.learners)

    def _label(self, comparison: Comparison) -> str:
        name = self.treatment.name
        kind = "Effect" if self.design.instrument else "ATO" if self.target == "overlap" else self.target.upper()
        if comparison.treated is None:
            return f"{kind} per unit of {name} on {self.outcome}"
        treated, control = map(self.treatment.spelled, comparison)
        arms = "" if (treated, control) == (1, 0) and len(self.treatment.levels) == 2 else f"={treated} vs {control}"
        return f"{kind} of {name}{arms} on {self.outcome}"

    def _estimand(self, comparison: Comparison) -> str:
        design, t, y = self.design, self.treatment.name, self.outcome.removeprefix("P(").removesuffix(")")
        y = y if self.outcome.startswith("P(") else self.outcome
        arms = [f"{t}={self.treatment.spelled(value)}" for value in comparison]
        held = "".join(f", {name}" for name in design.covariates)
        if design.method == "no effect":
            return f"E[{y} | do({t})] = E[{y}]"
        if z := design.instrument:
            return f"E[ΔE[{y} | {z}{held}]] / E[ΔE[{t} | {z}{held}]], where Δ is the change with {z}"
        m = ", ".join(design.mediators)
        if comparison.treated is None:
            return f"E[∂E[{y} | {t}{held}]/∂{t}" + f" - ∂E[{y} | {t}, {m}{held}]/∂{t}" * bool(m) + "]"
        among = {"att": f" | {arms[0]}", "atc": f" | {arms[1]}"}.get(self.target, "")
        if m:
            return f"E[Σ_{{{m}}} E[{y} | {t}, {m}{held}] (P({m} | {arms[0]}{held}) - P({m} | {arms[1]}{held})){among}]"
        weighted = f", weighted toward {TARGETS['overlap']}" * (self.target == "overlap")
        return f"E[E[{y} | {arms[0]}{held}] - E[{y} | {arms[1]}{held}]{among}]{weighted}"

    def _assumptions(self, widened: bool) -> tuple[str, ...]:
        link = "neighbouring rows share some noise" if self._copies is None else "equal rows are copies of one unit"
        assumptions = ["the graph is right", "the rows are independent" + f", except that {link}" * widened]
        if self.design.instrument and len(self.treatment.levels) == 2:
            assumptions.append(
                "the effect is the same for all units, or else that the instrument moves none the opposite way, in "
                "which case this is the effect on those whom it moves"
            )
        elif self.design.instrument:
            assumptions.append("the effect is linear and the same for all units")
        return (*assumptions, *["the rows with empty cells are like the others"] * bool(self.dropped))
