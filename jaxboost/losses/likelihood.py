"""Any library's distribution as a loss."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxboost import limits
from jaxboost import loss as fields
from jaxboost.data.dataset import is_traced
from jaxboost.loss import Loss, static, with_fields
from jaxboost.losses import families
from jaxboost.losses.censoring import censored_log_prob
from jaxboost.losses.domain import require_count, unprepared
from jaxboost.losses.families import Distribution, Family, Parameter, family_name, is_family
from jaxboost.losses.observations import Observations, as_taken_by, check_form, check_shape, check_support


class Likelihood(Loss):
    """The negative log-likelihood of a NumPyro family, or of any function from scores to an object with `log_prob`.

    Each of a family's parameters gets an output, with the link that NumPyro has for its range. `predict` is the mean.

    `y` is an array, or for censored targets `(lower, upper)` or `{"time": ..., "event": ...}`. A dict may also hold
    arguments that are known for each row, as in `{"y": successes, "total_count": trials}`.

    Attributes:
        family: A NumPyro family or its name; or a function from one row's scores to its distribution.
        n_outputs: For a function, the number of scores that it takes.
        output_names: For a function, the scores' names. A family's outputs are named after its parameters.
        fixed: Values for some parameters, by name. A function gets them as keywords.
        learned: Parameters that have one fitted value for all rows: their names, or a dict of their first values.
            A function gets them as keywords, with no link.
        size: The number of columns or classes, for a family with vector parameters. By default, the targets'.

    Examples:
        >>> from numpyro.distributions import StudentT
        >>> loss = Likelihood(StudentT, learned=["df"])
        >>> loss.output_names
        ('loc', 'scale')
        >>> loss.distribution(np.array([[10.0, 0.0], [20.0, 0.0]])).batch_shape
        (2,)
    """

    family: Family = static()
    n_outputs: int | None = None
    _: dataclasses.KW_ONLY
    output_names: Sequence[str] | None = static(default=None)
    fixed: Mapping[str, ArrayLike] | None = None
    learned: Sequence[str] | Mapping[str, ArrayLike] = static(default=())
    size: int | None = dataclasses.field(default=None, repr=False)
    per_row: tuple[str, ...] = dataclasses.field(default=(), repr=False, metadata={"static": True})  # keys of y
    unlinked: Mapping[str, Array] | None = fields.learned(default=None)  # the learned ones, before their links

    def __post_init__(self) -> None:
        require_count(self, "n_outputs", 1, optional=True)
        require_count(self, "size", 1, optional=True)
        first = self.learned if isinstance(self.learned, Mapping) else {}
        vars(self).update(
            family=families.as_family(self.family),
            fixed={name: _as_numbers(name, value) for name, value in (self.fixed or {}).items()},
            learned=(self.learned,) if isinstance(self.learned, str) else tuple(self.learned),
        )
        self._check_names()
        if is_family(self.family):
            self._check_ranges({**self._fixed, **first})
        vars(self)["unlinked"] = self._first_values(first)
        if is_family(self.family):
            self._name_outputs()
        elif self.output_names is not None:
            vars(self).update(output_names=tuple(self.output_names), n_outputs=self.n_outputs or len(self.output_names))
        else:
            vars(self)["n_outputs"] = self.n_outputs or 1

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        outputs = {"n_outputs": None, "output_names": None} if is_family(self.family) else {}
        return outputs | {"unlinked": None if "family" in changes else self.unlinked}

    def __call__(self, raw: Array, y: Any) -> Array:
        lower, upper, two_sided, known = Observations.of(y)
        distribution, dtype = self._built(raw, known, checked=False), jnp.result_type(raw, float)
        if upper is None:
            return -jnp.sum(distribution.log_prob(as_taken_by(distribution, lower, dtype)))
        lower, upper = jnp.asarray(lower, dtype), jnp.asarray(upper, dtype)
        return -censored_log_prob(distribution, lower, upper, two_sided=two_sided)

    def predict(self, raw: Array) -> Array:
        """The mean. Classes have their probabilities in its place, and tails too heavy for one have their centre."""
        distribution = self._built(raw, {}, checked=False)
        if any(base.__name__.startswith("Categorical") for base in type(distribution).__mro__):
            return distribution.probs  # type: ignore[no-any-return]
        try:
            mean = distribution.mean() if callable(distribution.mean) else distribution.mean
        except (AttributeError, NotImplementedError) as error:
            raise ValueError(
                f"predict is the mean, which {self._name} does not give. Use "
                "model.loss.distribution(model.predict_raw(X)), or model.predict_raw(X) for the scores."
            ) from error
        if type(distribution).__name__ in ("Cauchy", "StudentT", "MultivariateStudentT"):
            return jnp.where(jnp.isfinite(mean), mean, distribution.loc)
        return mean  # type: ignore[no-any-return]

    def distribution(self, raw: ArrayLike, **known: ArrayLike) -> Distribution:
        """The library's own object, with one distribution for each row of `Model.predict_raw`'s scores.

        Arguments that came with `y` are given by name, with one value for each row or one for all.
        """
        raw = self._scores(raw)
        self._require_arguments(known, "distribution was given")
        arrays = {name: jnp.asarray(values) for name, values in known.items()}
        if is_family(self.family):
            return self._built(raw, arrays, checked=True)
        arrays = {name: each if each.ndim else jnp.full(len(raw), each) for name, each in arrays.items()}
        first_row = self._built(raw[0], {name: each[0] for name, each in arrays.items()}) if len(raw) else None
        if first_row is not None and jax.tree_util.all_leaves([first_row]):  # no pytree, so vmap cannot return it
            return self._built(raw.T, arrays)
        return families.with_leading_axis(jax.vmap(self._built)(raw, arrays), len(raw))

    def parameters(self, raw: ArrayLike) -> dict[str, np.ndarray]:
        """A family's parameters by name, after their links: the fixed and learned ones, and each row's own.

        For a function, only the fixed and learned ones.
        """
        with jax.enable_x64():
            return {name: np.asarray(each) for name, each in self._arguments(self._scores(raw), {}).items()}

    def prepare(self, y: Any) -> Self:
        check_form(self, y)
        seen = Observations.of(y)
        self._require_arguments(seen.known, "y holds")
        per_row, size = tuple(sorted(seen.known)), self.size
        sized = self if per_row == self.per_row else self.replace(per_row=per_row)
        if size is None and is_family(self.family) and not all(each.is_scalar for each in sized._free):
            size = int(seen.lower.shape[-1] if seen.lower.ndim > 1 else max(seen.lower.max() + 1, 2))
            return sized._with_size(size, seen)
        return sized

    def check(self, y: Any) -> None:
        check_form(self, y)
        if is_traced(self):
            return
        loss, seen = self.prepare(y), Observations.of(y)
        with jax.ensure_compile_time_eval(), jax.enable_x64():
            free, unravel = ravel_pytree((jnp.zeros(loss._score_shape), dict(loss.unlinked or {})))

            def build(free: Array, known: Mapping[str, Array]) -> Distribution:
                raw, unlinked = unravel(free)
                return with_fields(loss, {"unlinked": unlinked})._built(raw, known, checked=False)

            first_known = {name: values[0] for name, values in seen.known.items()}
            jax.eval_shape(lambda free: check_shape(self._name, build(free, first_known), seen), free)
            probes = np.outer([1, 0.5, -1], np.linspace(0.3, 0.7, len(free)))
            if not check_support(self, self._name, build, probes, seen) and is_family(self.family):
                raise ValueError(
                    f"The support of {self._name} moves with its parameters, so new rows could fall outside it. Give "
                    f"the one that sets its edge in fixed=; it has {[each.name for each in loss._free]}."
                )

    @property
    def _name(self) -> str:
        return family_name(self.family)

    @property
    def _fixed(self) -> Mapping[str, ArrayLike]:
        return self.fixed or {}

    @property
    def _free(self) -> list[Parameter]:
        known = frozenset([*self._fixed, *self.per_row])
        return families.free_parameters(self.family, known, frozenset(self.learned))

    @property
    def _ranges(self) -> dict[str, families.Constraint]:
        return families.constraints(self.family, frozenset([*self._fixed, *self.per_row, *self.learned]))

    @property
    def _score_shape(self) -> tuple[int, ...]:
        if self.n_outputs is None:
            raise unprepared(self, "size")
        return (self.n_outputs,) if self.n_outputs > 1 else ()

    def _scores(self, raw: ArrayLike) -> Array:
        if np.ndim(raw) == 0 or np.shape(raw)[1:] != self._score_shape:
            wanted = f"(rows, {self.n_outputs})" if self._score_shape else "(rows,)"
            raise ValueError(f"Pass the scores from model.predict_raw(X), {wanted}, not shape {np.shape(raw)}.")
        return jnp.asarray(raw, float)

    def _arguments(self, raw: Array, known: Mapping[str, Array]) -> dict[str, Any]:
        """What the family or the function is called with by name. For a family, `raw` may have a leading axis."""
        unlinked = self.unlinked or {}
        if not is_family(self.family):
            return {**self._fixed, **unlinked, **known}
        raw = jnp.asarray(raw) if self._score_shape else jnp.asarray(raw)[..., None]
        values, first = {}, 0
        for parameter in self._free:
            if parameter.name in self.learned:
                values[parameter.name] = parameter.linked(jnp.asarray(unlinked[parameter.name], raw.dtype))
                continue
            shape = parameter.free_shape(self.size)
            own = raw[..., first : first + math.prod(shape)]
            values[parameter.name] = parameter.linked(own.reshape(*raw.shape[:-1], *shape) if shape else own[..., 0])
            first += math.prod(shape)
        for name, value in {**self._fixed, **known}.items():
            is_whole = name in self._ranges and families.is_whole(self._ranges[name])
            values[name] = jnp.asarray(value).astype(int if is_whole else raw.dtype)
        return values

    def _built(self, raw: Array, known: Mapping[str, Array], *, checked: bool = True) -> Distribution:
        make, listed = families.constructor(self.family), families.arguments(self.family)
        for name in set(self.per_row) - known.keys():
            # With its default of one trial, a count's mean is a share. Any other of a family's would be a wrong value.
            if listed[name].default is listed[name].empty or (is_family(self.family) and name != "total_count"):
                raise ValueError(
                    f"{self._name}'s {name} came with y, so new rows need theirs: use "
                    f"model.loss.distribution(model.predict_raw(X), {name}=...)."
                )
        if not is_family(self.family):
            return make(raw, **self._arguments(raw, known))
        unchecked = {"validate_args": False} if not checked and "validate_args" in listed else {}
        return make(**self._arguments(raw, known), **unchecked)

    def _require_arguments(self, names: Sequence[str] | Mapping[str, object], where: str) -> None:
        listed = [name for name in families.arguments(self.family) if name != "validate_args"]
        if unknown := [name for name in names if name not in listed]:
            raise ValueError(f"{where} {unknown[0]!r}, which {self._name} does not take. It takes {listed}.")

    def _check_names(self) -> None:
        self._require_arguments(self._fixed, "fixed names")
        self._require_arguments(self.learned, "learned names")
        names = [*self._fixed, *self.learned, *self.per_row]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{self._name}'s {repeated[0]} can be only one of fixed, learned and given with y.")

    def _check_ranges(self, values: Mapping[str, ArrayLike]) -> None:
        for name, value in values.items():
            allowed = self._ranges.get(name)
            if allowed is None or is_traced(value) or families.numpyro().constraints.is_dependent(allowed):
                continue
            with jax.ensure_compile_time_eval():
                if np.ndim(value) < allowed.event_dim or not np.all(allowed(np.asarray(value))):
                    raise ValueError(f"{self._name}'s {name} must be in {allowed}, not {value!r}.")

    def _first_values(self, given: Mapping[str, ArrayLike]) -> dict[str, Any]:
        """The learned parameters before their links. One whose size is not yet known is left out."""
        values: dict[str, Any] = {name: each for name, each in (self.unlinked or {}).items() if name in self.learned}
        if not is_family(self.family):
            return dict.fromkeys(self.learned, 0.0) | values | {name: _as_numbers(name, given[name]) for name in given}
        for each in self._free:
            if each.name in given:
                values[each.name] = each.unlinked(given[each.name])
            elif each.name in self.learned and (each.is_scalar or self.size):
                values.setdefault(each.name, np.zeros(each.free_shape(self.size)))
        return values

    def _with_size(self, size: int, seen: Observations) -> Self:
        if seen.lower.ndim == 1 and (size > limits.MAX_OUTPUTS or (seen.lower % 1).any()):
            raise ValueError(f"{self._name} needs y to have several columns, or to hold class numbers from 0 up.")
        return self.replace(size=size)

    def _name_outputs(self) -> None:
        boosted = [each for each in self._free if each.name not in self.learned]
        if not boosted:
            raise ValueError(f"All of {self._name}'s parameters are fixed or learned. Leave one for the trees.")
        if self.size is None and not all(each.is_scalar for each in boosted):
            return
        names: list[str] = []
        for each in boosted:
            count = math.prod(each.free_shape(self.size))
            names += [each.name] if each.is_scalar else [f"{each.name}[{index}]" for index in range(count)]
        if self.n_outputs not in (None, len(names)) or tuple(self.output_names or names) != tuple(names):
            raise ValueError(f"{self._name} has the outputs {names}. Leave out n_outputs and output_names.")
        vars(self).update(n_outputs=len(names), output_names=tuple(names))


def _as_numbers(name: str, value: Any) -> Any:
    if is_traced(value):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"Likelihood's {name} must be a number or an array, not {value!r:.80}.")
    return array.astype(float) if array.ndim else float(array)
