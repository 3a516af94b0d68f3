"""Reading a NumPyro family: which of its arguments are parameters, and the link into each one's range.

NumPyro is imported only inside these functions, which run once a user has named one of its families.
"""

import difflib
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Distribution = Any  # an object with `log_prob`, from any library
Constraint = Any  # one of NumPyro's
Family = str | Callable[..., Distribution]

_MODULE = "numpyro.distributions"
# Where a family takes one of several arguments, the best to boost, and the others.
_ALTERNATIVES = {
    "logits": {"probs"},
    "gate_logits": {"gate"},
    "scale_tril": {"covariance_matrix", "precision_matrix", "scale_matrix", "rate_matrix"},
    "correlation_cholesky": {"correlation_matrix"},
    "correlation": {"weighted_correlation"},
    "covariance_rfft": {"covariance_row"},
}
_USE_A_FUNCTION = "build the distribution in a function: Likelihood(lambda raw: ..., n_outputs=K)"


def numpyro() -> ModuleType:
    """`numpyro.distributions`."""
    try:
        return importlib.import_module(_MODULE)
    except ImportError as error:
        raise ImportError("This Likelihood is one of NumPyro's families. Install numpyro to use it.") from error


def is_numpyros(distribution: Distribution) -> bool:
    return any(base.__module__.startswith(_MODULE) for base in type(distribution).__mro__)


def is_family(given: Family) -> bool:
    """Whether this takes parameters by name, and not a row's scores."""
    return isinstance(given, str | type)


def as_family(given: object) -> Family:
    """NumPyro's own families by name, which a file can hold. A subclass of one, or a user's function, as it is."""
    if isinstance(given, str):
        constructor(given)
        return given
    if not callable(given) or (hasattr(given, "log_prob") and not isinstance(given, type)):
        raise TypeError(
            "Likelihood takes a NumPyro family, such as numpyro.distributions.Beta, or a function from one row's "
            f"scores to a distribution, not {given!r:.80}. Give a family's known parameters in fixed=."
        )
    name = getattr(given, "__name__", "")
    if str(getattr(given, "__module__", "")).startswith(_MODULE) and getattr(numpyro(), name, None) is given:
        return name
    if isinstance(given, type) and not isinstance(getattr(given, "arg_constraints", None), Mapping):
        raise TypeError(f"{name} has no arg_constraints, as NumPyro's families do, so {_USE_A_FUNCTION}.")
    return given


def constructor(family: Family) -> Callable[..., Distribution]:
    if not isinstance(family, str):
        return family
    known = [name for name in numpyro().__all__ if name[0].isupper()]
    if family not in known:
        advice = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(family, known, 1))
        raise ValueError(f"NumPyro has no family {family!r}.{advice}")
    return getattr(numpyro(), family)  # type: ignore[no-any-return]


def family_name(family: Family) -> str:
    return family if isinstance(family, str) else getattr(family, "__name__", type(family).__name__)


def arguments(family: Family) -> dict[str, inspect.Parameter]:
    """What can be passed by name: to a function, after the scores."""
    listed = list(inspect.signature(constructor(family)).parameters.values())[0 if is_family(family) else 1 :]
    named = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return {each.name: each for each in listed if each.kind in named}


class Parameter(NamedTuple):
    """One argument of a family, and the map into its range from numbers that may be anything."""

    name: str
    constraint: Constraint

    @property
    def is_scalar(self) -> bool:
        return not self.constraint.event_dim

    def free_shape(self, size: int | None) -> tuple[int, ...]:
        """The shape before the link, for targets with `size` columns or classes."""
        if self.is_scalar:
            return ()
        assert size is not None
        is_cut_points = self.constraint is numpyro().constraints.ordered_vector
        return tuple(self._link.inverse_shape((size - is_cut_points,) * self.constraint.event_dim))

    def linked(self, free: Array) -> Array:
        if self._is_angle:  # NumPyro's link has two ends, and an angle must be able to go round
            return (free + math.pi) % (2 * math.pi) - math.pi
        return self._link(free)  # type: ignore[no-any-return]

    def unlinked(self, value: ArrayLike) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return np.asarray(value if self._is_angle else self._link.inv(jnp.asarray(value, float)), float)

    @property
    def _is_angle(self) -> bool:
        return self.constraint is numpyro().constraints.circular

    @property
    def _link(self) -> Any:
        return numpyro().biject_to(self.constraint)


@functools.cache
def constraints(family: Family, named: frozenset[str]) -> dict[str, Constraint]:
    """The range of each argument that is in use, if the user has `named` these. Those with no range are left out."""
    listed, make = arguments(family), constructor(family)
    used = [name for name, each in listed.items() if each.default is not None or name in named]
    used += [name for name, others in _ALTERNATIVES.items() if name in listed and not others & named]
    ranges = dict(getattr(make, "arg_constraints", None) or {})

    def read_an_instance(value: Array) -> None:  # a function such as Binomial picks a class, or wraps one in another
        part = make(**dict.fromkeys(used, value))
        while part is not None:
            ranges.update({name: each for name, each in part.arg_constraints.items() if name not in ranges})
            part = getattr(part, "base_dist", None)

    if not isinstance(make, type):
        try:
            jax.eval_shape(read_an_instance, np.zeros(2, np.float32))
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            raise TypeError(f"{family_name(family)} takes more than numbers, so {_USE_A_FUNCTION}.") from error
    return {name: ranges[name] for name in listed if name in used and name in ranges}


def free_parameters(family: Family, known: frozenset[str], learned: frozenset[str]) -> list[Parameter]:
    """The parameters that are left to be fitted, the `learned` ones among them, in the constructor's order."""
    ranges, free = constraints(family, known | learned), []
    for name, argument in arguments(family).items():
        if name in known:
            continue
        if name in ranges and _has_a_link(ranges[name]):
            free.append(Parameter(name, ranges[name]))
        elif argument.default is argument.empty or name in learned:
            raise ValueError(
                f"{family_name(family)}'s {name} cannot be fitted, since NumPyro has no smooth link into its range. "
                f"Give a number for it in fixed=, or {_USE_A_FUNCTION}."
            )
    return free


def is_whole(constraint: Constraint) -> bool:
    """Whether a range holds only whole numbers."""
    return not numpyro().constraints.is_dependent(constraint) and bool(constraint.is_discrete)


def _has_a_link(constraint: Constraint) -> bool:
    try:
        numpyro().biject_to(constraint)
    except NotImplementedError:
        return False
    return True


def with_leading_axis(mapped: Distribution, n_rows: int) -> Distribution:
    """After `jax.vmap`, NumPyro's arrays have an axis of rows, but the shapes that it has noted lack it."""
    if is_numpyros(mapped) and hasattr(mapped, "_batch_shape"):
        mapped._batch_shape = (n_rows, *mapped._batch_shape)
        for part in jax.tree.leaves(vars(mapped), is_leaf=is_numpyros):
            with_leading_axis(part, n_rows)
    return mapped
