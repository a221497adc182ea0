"""The columns of X that are added to the raw prediction, and are not split on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.data.dataset import Dataset
from sgbt.data.input_data import get_column_index
from sgbt.data.table import Column, Rows, Table
from sgbt.losses import Loss

# The square of this value is finite in float64.
_MAX_OFFSET = 1e150


@dataclass(frozen=True, slots=True)
class OffsetTerm:
    """Adds the values of ``column`` or, for an exposure, their logarithms."""

    column: int
    is_exposure: bool

    @property
    def parameter(self) -> str:
        return "exposure_feature" if self.is_exposure else "offset_feature"

    def transform_values(self, values: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(values, dtype=float) if self.is_exposure else values.astype(float)

    def find_invalid_values(self, values: Array) -> Array:
        return ~(np.abs(self.transform_values(values)) <= _MAX_OFFSET)


@dataclass(frozen=True, slots=True)
class Offset:
    """The sum of ``terms`` minus ``center``, which keeps the trees' sum near 0 in any units."""

    terms: tuple[OffsetTerm, ...] = ()
    center: float = 0.0

    @property
    def columns(self) -> list[int]:
        return [term.column for term in self.terms]

    def compute_values(self, table: Table, rows: Rows) -> Array | None:
        """Return the offset of ``rows``, or None without terms. Raise on an invalid value."""
        if not self.terms:
            return None
        total = np.array(-self.center)
        for term in self.terms:
            values = table.get_column(term.column, rows)
            if (is_invalid := term.find_invalid_values(values)).any():
                index = int(is_invalid.argmax())
                expected = "positive and finite" if term.is_exposure else "finite"
                raise ValueError(
                    f"{term.parameter} (column {term.column}) must be {expected}, but row "
                    f"{np.arange(len(table))[rows][index]} is {values[index]:g}. Correct that row, "
                    "or remove it."
                )
            total = total + term.transform_values(values)
        return total

    def attach_values(self, data: Dataset) -> Dataset:
        return replace(data, offset=self.compute_values(data.table, data.rows))

    def hide_columns(self, columns: Sequence[Column]) -> tuple[Column, ...]:
        """Return ``columns`` as trees see them."""
        hidden = self.columns
        return tuple(Column("empty") if i in hidden else item for i, item in enumerate(columns))

    def fit_center(self, loss: Loss, summarize: Callable[[int], tuple[Array, Array]]) -> Offset:
        """Return a centred copy. ``summarize`` returns values and weights for a column index."""
        center = 0.0
        for term in self.terms:
            values, weights = summarize(term.column)
            center += loss.locate_offset(term.transform_values(values), weights)
        return replace(self, center=center)

    def center_on_rows(self, loss: Loss, data: Dataset) -> Offset:
        values = replace(self, center=0.0).compute_values(data.table, data.rows)
        center = 0.0 if values is None else loss.locate_offset(values, data.get_weights())
        return replace(self, center=center)


def find_offset_terms(
    exposure_feature: Any, offset_feature: Any, names: Sequence[str], n_columns: int
) -> tuple[OffsetTerm, ...]:
    parameters = {"exposure_feature": exposure_feature, "offset_feature": offset_feature}
    return tuple(
        OffsetTerm(get_column_index(column, names, n_columns, name), name == "exposure_feature")
        for name, column in parameters.items()
        if column is not None
    )


def check_offset_terms(
    terms: tuple[OffsetTerm, ...], columns: Sequence[Column], loss: Loss, initial: Offset | None
) -> None:
    """Raise a ValueError unless ``terms`` suit the fit. ``initial`` is that of a warm start."""
    link, offset = loss.get_link(), Offset(terms)
    if initial is not None and initial.terms != terms:
        expected = ", ".join(f"{term.parameter}={term.column}" for term in initial.terms)
        raise ValueError(
            f"warm_start=True continues a model with {expected or 'no exposure or offset'}. "
            "Restore exposure_feature and offset_feature, or set warm_start=False."
        )
    if len(set(offset.columns)) < len(terms):
        raise ValueError(f"exposure_feature and offset_feature are both column {terms[0].column}.")
    for term in terms:
        if (kind := columns[term.column].kind) != "number":
            raise ValueError(
                f"{term.parameter} must be a column of numbers, but column {term.column} is of the "
                f"kind {kind!r}. Convert it, for example from a duration to years."
            )
        if link.name == "softmax":
            raise ValueError(
                f"{term.parameter} has no effect with more than two classes, because it would add "
                "the same value to every class."
            )
        if term.is_exposure and (link.name == "identity" or link.unit != 1):
            raise ValueError(
                f"exposure_feature needs a loss with a log link, such as 'poisson' or 'tweedie', "
                f"or the log loss of two classes, got {loss}. Use offset_feature to add a column."
            )
