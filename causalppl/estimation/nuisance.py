"""The models of the treatment and the outcome, each unit's prediction coming from a fit without it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from causalppl.errors import CausalError
from causalppl.stats.basis import Basis, Term, encode
from causalppl.stats.contingency import as_codes, strata
from causalppl.stats.profiles import beyond_reach, tied_together
from causalppl.stats.refinement import refined
from causalppl.stats.regression import Regression, regress
from causalppl.table import Column

_FOLDS = 5
_MOST_INPUTS = 1000
_MOST_CELLS = 64
_ROWS_PER_CELL = 50


class Covariates:
    """Columns as numbers. `names` are those of the leading rows of `x`."""

    def __init__(self, columns: Sequence[Column], rows: int, groups: Column | None = None) -> None:
        extra = [column for column in (groups, _cells(columns, rows)) if column and len(column.states) > 2]
        width = sum(
            column.values[0].size * max(len(column.states) - (len(column.states) == 2), 1) for column in columns
        )
        if width > min(_MOST_INPUTS, rows // 3):
            raise CausalError(
                f"The covariates come to {width:,} numbers and categories. The limit is one for every three rows, of "
                f"which there are {rows:,}, and {_MOST_INPUTS:,} in all. Merge categories, or use more rows."
            )
        self.x, names = encode([*columns, *extra], rows)
        self.names = names[:width]


def _cells(columns: Sequence[Column], rows: int) -> Column | None:
    """The combinations of a few discrete columns as one more, so that no interaction among them is missed."""
    few = min(_MOST_CELLS, rows // _ROWS_PER_CELL)
    if not columns or any(c.values.ndim > 1 or len(np.unique(c.values[:: 1 + rows // 256])) > few for c in columns):
        return None
    codes, count = strata((as_codes(column.values) for column in columns), rows)
    return Column("", codes, tuple(range(count))) if count <= few else None


class Clusters:
    """Covariates that may be codes for more groups than a regression can tell apart."""

    def __init__(self, basis: Basis, names: Sequence[str]) -> None:
        self.codes = {names[j]: codes for j, codes in beyond_reach(basis).items() if j < len(names)}

    def demand_adjusted(self, weights: np.ndarray, outcome: Regression) -> None:
        """Refuse where the weights go with the errors of other rows in the same group, which is bias."""
        for name, codes in self.codes.items():
            if tied_together(codes[outcome.rows], weights[outcome.rows], outcome.fit.residuals):
                raise CausalError(
                    f"Rows that share a value of {name!r} share causes of both treatment and outcome, as if it were a "
                    f"code, and its {codes.max() + 1:,} values are too many to adjust for one by one. Use the rows of "
                    "the commonest values, or adjust for what such rows share."
                )


class Fit(NamedTuple):
    """The built-in regression, which always shapes the weights, and the predictions, which may be a learner's."""

    regression: Regression
    predictions: np.ndarray


@dataclass(frozen=True)
class Learners:
    """scikit-learn estimators, or None for the built-in regression."""

    outcome: Any = None
    treatment: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        for role, learner in (("outcome", self.outcome), ("treatment", self.treatment)):
            usable = hasattr(learner, "fit") and hasattr(learner, "predict") and not isinstance(learner, type)
            if learner is not None and not usable:
                raise CausalError(
                    f"{role}_learner must be a scikit-learn estimator such as RandomForestRegressor(), not {learner!r}."
                )

    def of_treatment(self, basis: Basis, t: np.ndarray, binary: bool = False) -> Fit:
        return self._fits(self.treatment, basis, t, [regress(basis, t, binary=binary)])[0]

    def of_outcome(
        self, basis: Basis, y: np.ndarray, rows: np.ndarray, start: Sequence[Term], covariates: int | None = None
    ) -> list[Fit]:
        """The fit, and then any draft of it. Where the basis has a dose, so many `covariates` come before it.

        Squares are always in: many slight curves, none plain enough to be chosen, can add up to a large bias.
        """
        regression = regress(basis, y, rows, start=[*start, *_squares(basis)], thorough=True)
        count = len(basis.linear) if covariates is None else covariates
        return self._fits(self.outcome, basis, y, refined(basis, regression, y, count, start))

    def of_pair(self, basis: Basis, y: np.ndarray, sides: np.ndarray, start: Sequence[Term]) -> list[Fit]:
        """The same, with one regression for the arms whose `sides` are 1 and -1. It predicts for every row in each.

        The arms have their own slopes. They share their curves unless the data object, which halves what must be found.
        """
        rows, paired = np.flatnonzero(sides), basis.paired(np.where(sides < 0, -1.0, 1.0))
        terms = [*start, *_squares(basis)]
        regression = regress(paired, y[rows], rows, start=terms, sides=sides[rows] > 0, thorough=True)
        regressions = refined(paired, regression, y[rows], len(basis.linear), start)
        if len(basis.linear) and self.outcome is None:
            both = (one.held_out.reshape(2, -1) for one in regressions)
            return list(map(Fit, regressions, (np.where(sides < 0, pair[::-1], pair) for pair in both)))
        arms = [np.flatnonzero(sides == side) for side in (1, -1)]
        if len(basis.linear):
            predictions = np.array([self._cross_fit(self.outcome, basis, y[arm], arm) for arm in arms])
        else:
            predictions = np.array([np.full(len(y), y[arm].mean()) for arm in arms])
        return [Fit(one, predictions) for one in regressions]

    def _fits(self, learner: Any, basis: Basis, y: np.ndarray, regressions: Sequence[Regression]) -> list[Fit]:
        if learner is None or not len(basis.linear):
            return [Fit(one, one.held_out) for one in regressions]
        predictions = self._cross_fit(learner, basis, y, regressions[0].rows)
        return [Fit(one, predictions) for one in regressions]

    def _cross_fit(self, learner: Any, basis: Basis, y: np.ndarray, rows: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        folds = rng.integers(_FOLDS, size=basis.observed)
        order = rng.permutation(len(rows))
        binary = bool(np.isin(y, (0, 1)).all())
        folds[rows[order[np.argsort(y[order], kind="stable")] if binary else order]] = np.arange(len(rows)) % _FOLDS
        x, predictions = basis.linear.T, np.empty(basis.units)
        for fold in range(_FOLDS):
            train, test = folds[rows] != fold, np.resize(folds == fold, basis.units)
            try:
                predictions[test] = self._predict(learner, x[rows[train]], y[train], x[test], binary)
            except CausalError:
                raise
            except ValueError as error:
                raise CausalError(f"{type(learner).__name__} failed: {error} Change the learner.") from error
        if not np.isfinite(predictions).all():
            raise CausalError(f"{type(learner).__name__} predicted numbers that are not finite.")
        return predictions

    def _predict(self, learner: Any, x: np.ndarray, y: np.ndarray, new: np.ndarray, binary: bool) -> np.ndarray:
        from sklearn.base import clone, is_classifier

        model, name = clone(learner, safe=False), type(learner).__name__
        if hasattr(model, "get_params"):
            unset = [key for key, value in model.get_params().items() if key.endswith("random_state") and value is None]
            model.set_params(**dict.fromkeys(unset, self.seed % 2**32))
        if y.min() == y.max():
            return np.full(len(new), y[0])
        if hasattr(model, "predict_proba") or (hasattr(model, "__sklearn_tags__") and is_classifier(model)):
            if not binary:
                raise CausalError(f"{name} is a classifier, but what it must predict is not 0 or 1. Use a regressor.")
            if not hasattr(model, "predict_proba"):
                raise CausalError(f"{name} gives no probabilities. Wrap it in CalibratedClassifierCV.")
            model.fit(x, y.astype(int))
            return model.predict_proba(new)[:, 1]
        # Dividing keeps a response positive, as learners of counts need. Others do best when it is centred too.
        middle = 0 if _learns_counts(model) else y.mean()
        model.fit(x, (y - middle) / y.std())
        return np.ravel(model.predict(new)) * y.std() + middle


def _squares(basis: Basis) -> list[Term]:
    return [Term(values, frozenset([j])) for values, j in zip(basis.squares(), basis.curved.tolist(), strict=True)]


def _learns_counts(model: Any) -> bool:
    """Whether it, or a part of it such as a pipeline's last step, takes no negative response."""
    for part in (model, *(model.get_params().values() if hasattr(model, "get_params") else ())):
        if isinstance(part, str) and part.endswith(("poisson", "gamma", "tweedie")):
            return True
        if hasattr(part, "__sklearn_tags__") and not isinstance(part, type):
            with suppress(AttributeError):
                if part.__sklearn_tags__().target_tags.positive_only:
                    return True
    return False
