"""A loss, with the derivatives that trees are grown on."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.compiler.programs import from_host
from jaxboost.data.dataset import Dataset
from jaxboost.inspection.splits import shortened
from jaxboost.loss import BatchLoss, GroupLoss, Loss, as_loss, loss_name, overrides
from jaxboost.model.model import Model
from jaxboost.objective.check.explorer import Explorer, scores_near
from jaxboost.objective.outputs import output_count, output_names, output_position
from jaxboost.plot.style import PLAIN, legend, new_axes, output_label

_POINTS = 600  # an even count steps over the minimum, where a kink would show as a spike


def loss(
    loss: Any,
    y: Any = 0.0,
    *,
    between: tuple[float, float] | None = None,
    raw: Any = None,
    output: int | str = 0,
    ax: Any = None,
) -> Any:
    """One row's loss, gradient and curvature against its score, side by side.

    A loss's own `curvature`, which training uses in place of the second derivative, is dashed.

    Args:
        loss: A function or a `Loss`; a model, for its fitted loss; or several, as a list or a dict by name.
        y: One row's target.
        between: The least and greatest score. By default they lie around the first loss's minimum.
        raw: For a loss with several outputs, the scores to hold the others at: by default a model's start, or zeros.
        output: The output to vary, by name or position.
        ax: Three axes to draw on.
    """
    refuse_if_forked("plot.loss")
    several = loss.values() if isinstance(loss, Mapping) else loss if isinstance(loss, list | tuple) else [loss]
    losses = [_with_scores(getattr(each, "model_", each), raw) for each in several]
    names = list(loss) if isinstance(loss, Mapping) else [loss_name(each) for each, _ in losses]
    varied = [output_position(output, output_names(each), len(held)) for each, held in losses]
    with jax.enable_x64():
        y = jax.tree.map(jnp.asarray, y, is_leaf=lambda node: isinstance(node, list))
        functions = [_along(each, y, held, k) for (each, held), k in zip(losses, varied, strict=True)]
        scores = np.linspace(*(_around_minimum(functions[0][0], y) if between is None else between), _POINTS)
        curves = []
        for value, own in functions:
            shown = [value, jax.grad(value), jax.grad(jax.grad(value)), *([own] if own else [])]
            curves.append(
                np.asarray(jax.jit(jax.vmap(lambda t, shown=shown: jnp.stack([f(t) for f in shown])))(scores)).T
            )

    axes, lines = new_axes(10, 3.1, 3) if ax is None else ax, []
    for value, gradient, second, *given in curves:
        lines += axes[0].plot(scores, value)
        colour = lines[-1].get_color()
        axes[1].plot(scores, gradient, color=colour)
        axes[2].plot(scores, second, color=colour)
        if given and not np.allclose(given[0], second):
            axes[2].plot(scores, given[0], "--", color=colour)
    label = output_label(output_names(losses[0][0]), varied[0])
    for each, title in zip(axes, ("loss", "gradient", "curvature"), strict=True):
        each.set_title(title)
        each.set_xlabel("raw score" + f" of {label}" * (len(losses[0][1]) > 1), **PLAIN)
        each.grid(alpha=0.25)
    for each in axes[1:]:
        each.axhline(0, color="grey", linewidth=0.8, zorder=1)
    legend(axes[0], lines, list(map(shortened, names)))
    return axes


def _with_scores(given: Any, raw: Any) -> tuple[Loss, np.ndarray]:
    """A loss, and one score for each of its outputs."""
    loss = given.loss if isinstance(given, Model) else as_loss(given)
    if isinstance(loss, GroupLoss | BatchLoss):
        raise TypeError(f"{loss_name(loss)} is a loss on many rows at once, so it has no curve for one row.")
    default = given.start if isinstance(given, Model) else np.zeros(output_count(loss) or 1)
    return loss, np.array(default if raw is None else raw, float).ravel()


def _along(loss: Loss, y: Any, held: np.ndarray, output: int) -> tuple[Callable[[Array], Array], Any]:
    """The loss, and its own curvature if it has one, as functions of one output's score."""

    def scores(score: Array) -> Array:
        return score if len(held) == 1 else jnp.asarray(held).at[output].set(score)

    def value(score: Array) -> Array:
        result = jnp.asarray(loss(scores(score), y), float)
        if result.size != 1:
            raise ValueError(f"y must be one row's target, but the loss came out with shape {result.shape}.")
        return result.reshape(())

    def curvature(score: Array) -> Array:
        given = jnp.asarray(loss.curvature(scores(score), y), float)
        return jnp.broadcast_to(jnp.diagonal(given) if given.ndim == 2 else given, held.shape)[output]

    return value, curvature if overrides(loss, "curvature") else None


def _around_minimum(value: Callable[[Array], Array], y: Any) -> tuple[float, float]:
    """Scores around the loss's minimum, or around zero if it keeps falling to one side."""
    # The search takes hints from the targets, so it is given them, though `value` has them already.
    data = Dataset(np.zeros((1, 1)), tuple(np.asarray(field, float).reshape(1, -1) for field in jax.tree.leaves(y)))
    with from_host():
        start = Explorer(as_loss(lambda raw, _: value(raw)), data, 1).find_start()
        has_minimum = not (start.held.any() or start.is_unbounded)
        centre = scores_near(start, np.zeros((1, 1))).item() if has_minimum else 0.0
    reach = max(4, abs(centre) / 2)
    nearby = np.linspace(centre - reach, centre + reach, 20_001)
    values = np.asarray(jax.jit(jax.vmap(value))(nearby))
    rises = values - values[len(values) // 2]
    if has_minimum and (shown := nearby[rises <= 3 * np.fmin(rises[0], rises[-1])]).size > 1:
        return shown[0], shown[-1]  # leaves out a wall that would dwarf the rest
    return centre - reach, centre + reach
