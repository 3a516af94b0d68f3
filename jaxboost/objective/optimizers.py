"""Running a user's optax optimizer."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")
Optimizer = Any  # an optax.GradientTransformation; optax is imported only when one is used
Slope = Callable[[T], tuple[Array, T]]  # from a point, a function's value and its gradient


def optimizer_step(
    optimizer: Optimizer, slope: Slope[T], point: T, state: Any, known: tuple[Array, T] | None = None
) -> tuple[T, Any, Array]:
    """The next point, the optimizer's next state, and the value at this point. `slope` there may be `known`."""
    import optax

    def value_fn(point: T) -> Array:
        """For line searches, which differentiate it. The loss itself may have no derivative in reverse mode."""
        fixed = jax.lax.stop_gradient(point)
        value, gradient = slope(fixed)
        return value + optax.tree.vdot(gradient, optax.tree.sub(point, fixed))

    value, gradient = known or slope(point)
    extras = {"value": value, "grad": gradient, "value_fn": value_fn}
    updates, state = optax.with_extra_args_support(optimizer).update(gradient, state, point, **extras)
    return optax.apply_updates(point, updates), state, value


def _require_usable(optimizer: Optimizer, like: Array) -> None:
    def one_step(point: Array) -> Any:
        return optimizer_step(optimizer, jax.value_and_grad(jnp.sum), point, optimizer.init(point))

    try:
        jax.eval_shape(one_step, like)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            "The optimizer needs more than the loss's value and gradient at an array of leaf values, as optax's "
            f"lookahead, sam and sophia do. Use another, such as optax.adam or optax.lbfgs. It said: {error}"
        ) from error


def _recalled(slope: Slope[Array], point: Array, state: Any) -> tuple[Array, Array] | None:
    """The `slope` at `point`, if the optimizer ends in a line search, as L-BFGS does, which has already found it."""
    import optax

    search = state[-1] if type(state) is tuple and state else None
    if not isinstance(search, optax.ScaleByZoomLinesearchState):
        return None
    return jax.lax.cond(jnp.isfinite(search.value), lambda _: (search.value, search.grad), slope, point)


def minimise(slope: Slope[Array], point: Array, optimizer: Optimizer, steps: int) -> Array:
    """The best point that `optimizer` visits in `steps` steps."""

    def advance(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
        point, state, best, least = carry
        following, state, value = optimizer_step(optimizer, slope, point, state, _recalled(slope, point, state))
        return (following, state, jnp.where(value < least, point, best), jnp.where(value < least, value, least)), None

    _require_usable(optimizer, point)
    start = point, optimizer.init(point), point, jnp.array(jnp.inf, point.dtype)
    return jax.lax.scan(advance, start, length=steps + 1)[0][2]
