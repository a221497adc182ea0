"""Constraints on parameter values."""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class Constraint:
    """A predicate on a parameter value, with its description for error messages."""

    description: str
    is_satisfied_by: Callable[[Any], bool]

    def __or__(self, other: Constraint) -> Constraint:
        return Constraint(
            f"{self.description} or {other.description}",
            lambda value: self.is_satisfied_by(value) or other.is_satisfied_by(value),
        )

    def check_value(self, name: str, value: Any) -> None:
        """Raise a ValueError if ``value`` is invalid for the parameter ``name``."""
        if not self.is_satisfied_by(value):
            raise ValueError(f"{name} must be {self.description}, got {value!r}.")


def make_options(*options: str | None) -> Constraint:
    return Constraint(
        " or ".join(map(repr, options)),
        lambda value: isinstance(value, str | None) and value in options,
    )


def make_instance_constraint(expected_type: Any, description: str) -> Constraint:
    return Constraint(description, lambda value: isinstance(value, expected_type))


def _is_number(value: Any, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def make_integer_range(low: int, high: float = math.inf) -> Constraint:
    return Constraint(
        f"an integer of at least {low}" if high == math.inf else f"an integer from {low} to {high}",
        lambda value: _is_number(value, Integral) and low <= int(value) <= high,
    )


def make_interval(interval: str) -> Constraint:
    """Return the constraint for a real number in ``interval``, such as ``"(0, 1]"``."""
    low, high = map(float, interval[1:-1].split(","))
    closed_endpoints = [low] * interval.startswith("[") + [high] * interval.endswith("]")

    def is_in_interval(value: Any) -> bool:
        return _is_number(value, Real) and (value in closed_endpoints or low < float(value) < high)

    return Constraint(f"a number in {interval}", is_in_interval)


def _is_list(value: Any) -> bool:
    is_collection = isinstance(value, Iterable) and isinstance(value, Sized)
    return is_collection and not isinstance(value, str | Mapping)


def make_list_constraint(item: Constraint) -> Constraint:
    return Constraint(
        f"a non-empty list of {item.description}",
        lambda value: _is_list(value) and len(value) > 0 and all(map(item.is_satisfied_by, value)),
    )


AUTO = make_options("auto")
NONE = make_options(None)
BOOLEAN = make_instance_constraint(bool | np.bool_, "True or False")
POSITIVE = make_interval("(0, inf)")
NON_NEGATIVE = make_interval("[0, inf)")
LIST = Constraint("a list", _is_list)
DICT = make_instance_constraint(Mapping, "a dict")
FINITE = make_interval("(-inf, inf)")


def check_parameters(estimator: object) -> None:
    """Check each parameter in the ``parameter_constraints`` of the estimator's classes."""
    for base in type(estimator).__mro__:
        for name, constraint in vars(base).get("parameter_constraints", {}).items():
            constraint.check_value(name, getattr(estimator, name))
