"""The log-likelihood of a target that is known only to lie in an interval, from any `cdf` and `log_prob`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxboost.compiler.jaxprs import bind, interpret
from jaxboost.losses.families import Distribution, is_numpyros, numpyro

# A difference of two `cdf`s is used down to the first many roundings. By the second, an estimate has taken over.
_WELL_RESOLVED, _UNRESOLVED = 2.0**11, 2.0**7
_LEAST_DECAY = 1e-3  # of the log density over an interval; less counts as flat


def censored_log_prob(distribution: Distribution, lower: Array, upper: Array, *, two_sided: bool) -> Array:
    """The log of the probability of `lower < y <= upper`, or `log_prob` where the two are equal.

    Unless `two_sided`, `upper` is either `lower` or infinite. Every formula is evaluated for every row, so a row that
    does not use one gives it a harmless point, at which no NaN can reach the gradient.
    """
    support = distribution.support if is_numpyros(distribution) else None
    is_discrete = bool(getattr(support, "is_discrete", False))
    least, greatest = getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)
    is_exact = lower == upper
    has_lower = ~is_exact & (lower >= least if is_discrete else lower > least)
    has_upper = ~is_exact & (upper < greatest) & two_sided
    harmless = jnp.asarray(0.5 if support is None else support.feasible_like(lower), lower.dtype)
    point = jnp.where(has_lower, lower, jnp.where(has_upper, upper, harmless))
    exact = distribution.log_prob(jnp.where(is_exact, lower, harmless))

    start, end = jnp.where(has_lower, lower, point), jnp.where(has_upper, upper, point)
    if is_discrete:
        start, end = jnp.floor(start), jnp.floor(end)
    cdfs = jax.vmap(functools.partial(_cdf, distribution))(jnp.stack([start, end] if two_sided else [start]))
    below = jnp.where(has_lower, cdfs[0], 0)
    mass = jnp.where(has_upper, cdfs[-1], 1) - below

    rounding = float(jnp.finfo(lower.dtype).eps)
    log_mass = jnp.log(jnp.maximum(mass, _UNRESOLVED * rounding))
    share = jnp.clip((math.log(_WELL_RESOLVED * rounding) - log_mass) / math.log(_WELL_RESOLVED / _UNRESOLVED), 0, 1)
    goes_up = has_lower & (~has_upper | (below > 0.5))
    near, far = jnp.where(goes_up, start, end), jnp.where(goes_up, end, start)
    if support is None:  # 0 may be the edge of the support, where the density has no slope
        near = jnp.where((near == 0) & (share == 0), harmless, near)
    estimate = _tail_sum if is_discrete else _tail_integral
    tail = estimate(distribution, support, near, far, jnp.where(goes_up, 1, -1), has_lower & has_upper)
    interval = jnp.where(share > 0, share * tail + (1 - share) * log_mass, log_mass)
    return jnp.where(is_exact, exact, jnp.where(has_lower | has_upper, interval, 0))


def _tail_integral(
    distribution: Distribution, support: Any, near: Array, far: Array, side: Array, is_bounded: Array
) -> Array:
    """The log mass from the end that is `near` the bulk, if the density decays exponentially from there.

    Distance is measured with the support stretched over the whole line, which makes that exact for power laws too.
    """
    stretch = numpyro().biject_to(support) if support is not None else None

    def log_density(place: Array) -> Array:
        if stretch is None:
            return distribution.log_prob(place)  # type: ignore[no-any-return]
        value = stretch(place)
        return distribution.log_prob(value) + stretch.log_abs_det_jacobian(place, value)  # type: ignore[no-any-return]

    if stretch is not None:
        near, far = stretch.inv(near), stretch.inv(far)
    height, slope = jax.jvp(log_density, (near,), (side.astype(near.dtype),))
    width = jnp.where(is_bounded, jnp.maximum(abs(far - near), jnp.finfo(near.dtype).eps * abs(near)), 1)
    decay = jnp.maximum(-slope * width, jnp.where(is_bounded, _LEAST_DECAY, jnp.finfo(near.dtype).tiny ** 0.4))
    return height + jnp.log(width) - jnp.log(decay) + jnp.where(is_bounded, jnp.log(-jnp.expm1(-decay)), 0)


def _tail_sum(
    distribution: Distribution, support: Any, near: Array, far: Array, side: Array, is_bounded: Array
) -> Array:
    """`_tail_integral` for whole numbers: a geometric series."""
    first = near + (side > 0)  # the lower end is not included
    height, inner_height = jax.vmap(distribution.log_prob)(jnp.stack([first, first - side]))
    decay = jnp.maximum(inner_height - height, _LEAST_DECAY)
    rest = jnp.where(is_bounded, jnp.log(-jnp.expm1(-decay * jnp.maximum(abs(far - near), 1))), 0)
    return height - jnp.log(-jnp.expm1(-decay)) + rest  # type: ignore[no-any-return]


def _cdf(distribution: Distribution, value: Array) -> Array:
    """`cdf`, with derivatives by the distribution's parameters that exist and are finite.

    Libraries' formulas have none at a few points, such as the edge of the support or the centre of Student's t.
    """
    traced = jax.make_jaxpr(lambda value: distribution.cdf(value))(value)

    def evaluate(value: Array, held: list[Array]) -> Array:
        closed = ClosedJaxpr(traced.jaxpr, held)
        return interpret(closed, [value], _with_all_derivatives, lambda constant: constant)[0]

    def with_finite_slopes(point: tuple[Array, list[Array]], tangent: tuple[Any, list[Any]]) -> tuple[Array, Array]:
        value, held = point
        moving = {index: each for index, each in enumerate(tangent[1]) if not isinstance(each, SymbolicZero)}

        def by_moving(moved: dict[int, Array]) -> Array:
            return evaluate(value, [moved.get(index, each) for index, each in enumerate(held)])

        result, slopes = jax.value_and_grad(by_moving)({index: held[index] for index in moving})
        changes = (jnp.sum(jnp.where(jnp.isfinite(slopes[k]), slopes[k], 0) * moving[k]) for k in moving)
        return result, sum(changes, jnp.zeros_like(result))

    cdf = jax.custom_jvp(evaluate)
    cdf.defjvp(with_finite_slopes, symbolic_zeros=True)
    return cdf(value, list(traced.consts))


def _with_all_derivatives(equation: JaxprEqn, *inputs: Array) -> list[Array]:
    """JAX's incomplete beta function has none by its shapes, which Beta, Student's t and others need."""
    if equation.primitive.name == "regularized_incomplete_beta":
        return [_incomplete_beta(*jnp.broadcast_arrays(*inputs))]
    return bind(equation, *inputs)


@jax.custom_jvp
def _incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    return jax.lax.betainc(a, b, x)


@_incomplete_beta.defjvp
def _incomplete_beta_jvp(point: tuple[Array, ...], tangent: tuple[Array, ...]) -> tuple[Array, Array]:
    a, b, x = point
    # A shape moves the function over a distance of itself or, if it is large, of about its root.
    da, db = (jnp.finfo(x.dtype).eps ** 0.2 * jnp.minimum(shape, jnp.sqrt(shape)) for shape in (a, b))
    many_a, many_b = jnp.stack([a, a + da, a - da, a, a]), jnp.stack([b, b, b, b + db, b - db])
    values, by_x = jax.jvp(lambda x: jax.lax.betainc(many_a, many_b, jnp.stack([x] * 5)), (x,), (tangent[2],))
    by_a, by_b = (values[1] - values[2]) / (2 * da), (values[3] - values[4]) / (2 * db)
    return values[0], by_a * tangent[0] + by_b * tangent[1] + by_x[0]
