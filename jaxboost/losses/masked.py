"""A loss for targets with several columns, some of whose entries are missing."""

import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.data.dataset import is_traced
from jaxboost.loss import BatchLoss, GroupLoss, Loss, LossLike, as_loss, key_argument, loss_name, overrides
from jaxboost.objective.outputs import output_count, output_names
from jaxboost.objective.targets import RefusedTargets

_ROWS_TRIED = 4


class Masked(Loss):
    """A loss on each column of a 2-D `y`, summed over the entries that are not NaN.

    Each column has its own copy of the loss, with its own outputs and its own adapted and learned fields. A fitted
    `Masked` holds those copies in `loss`.

    Attributes:
        loss: A loss or a function for one column's score and target, or a list of one for each column.

    Examples:
        >>> from jaxboost.losses import Squared
        >>> y = np.array([[1.0, np.nan], [3.0, 4.0]])
        >>> float(Masked(Squared()).prepare(y)(jnp.zeros(2), y[0]))
        0.5
    """

    loss: LossLike | Sequence[LossLike]
    stand_ins: Any = None  # for each column, a target that its loss accepts

    takes_missing_targets = True

    def __post_init__(self) -> None:
        several = isinstance(self.loss, list | tuple)
        vars(self)["loss"] = tuple(map(as_loss, self.loss)) if several else as_loss(self.loss)  # type: ignore[arg-type]
        for each in self._losses:
            if isinstance(each, GroupLoss | BatchLoss | Masked):
                raise TypeError(f"Masked takes a loss on one row's entry, which {loss_name(each)} is not.")

    @property
    def n_outputs(self) -> int | None:
        return sum(self._widths) if isinstance(self.loss, tuple) else None

    @property
    def output_names(self) -> tuple[str, ...] | None:
        """Each loss's names with its column's number, if any of them has names."""
        names = [output_names(each) for each in self._losses]
        if not isinstance(self.loss, tuple) or not any(names):
            return None
        plain = [("y",) if width == 1 else tuple(f"y{k}" for k in range(width)) for width in self._widths]
        return tuple(f"{name}[{column}]" for column, own in enumerate(names) for name in own or plain[column])

    def __call__(self, raw: Array, y: Array, **key: Array) -> Array:
        def one(loss: Loss, raw: Array, y: Array, seen: Array, column: Array) -> Array:
            own_key = key_argument(loss, lambda: jax.random.fold_in(key["key"], column))
            value = loss(jnp.where(seen, raw, jax.lax.stop_gradient(raw)), y, **own_key)
            return jnp.where(seen, jnp.reshape(value, ()), 0)

        return _end_to_end(self._by_column(one, self._split(raw), *self._filled(y), self._numbers)).sum()

    def predict(self, raw: Array) -> Any:
        """The columns' predictions as one array, or a tuple of them if they differ in shape."""
        each = self._by_column(lambda loss, raw: loss.predict(raw), self._split(raw))
        if not isinstance(each, _Apart):
            return each
        return _stacked(each) if _are_alike(each) else tuple(each)

    def curvature(self, raw: Array, y: Array, **key: Array) -> Array:
        def one(loss: Loss, raw: Array, y: Array, seen: Array, column: Array) -> Array:
            own_key = key_argument(loss, lambda: jax.random.fold_in(key["key"], column), "curvature")
            given = jnp.asarray(loss.curvature(raw, y, **own_key))
            return jnp.where(seen, jnp.broadcast_to(jnp.diagonal(given) if given.ndim == 2 else given, raw.shape), 0)

        each = self._by_column(one, self._split(raw), *self._filled(y), self._numbers)
        return _end_to_end(each).reshape(raw.shape)

    def start(self, y: Array, weight: Array) -> Array:
        def one(loss: Loss, y: Array, seen: Array) -> Array:
            return jnp.broadcast_to(loss.start(y, weight * seen), (output_count(loss) or 1,))

        return _end_to_end(self._by_column(one, *self._filled(y)))

    def adapt(self, raw: Array, y: Array, weight: Array, round: Array, key: Array) -> Self:  # type: ignore[override]
        def one(loss: Loss, raw: Array, y: Array, seen: Array, column: Array) -> Loss:
            offered = {"round": round, "key": jax.random.fold_in(key, column)}
            asked = offered.keys() & inspect.signature(loss.adapt).parameters.keys()
            return loss.adapt(raw, y, weight * seen, **{name: offered[name] for name in asked})

        adapted = self._by_column(one, self._split(raw, n_rows=len(weight)), *self._filled(y), self._numbers)
        if not isinstance(adapted, _Apart):
            adapted = [jax.tree.map(operator.itemgetter(column), adapted) for column in range(len(self._losses))]
        return self.replace(loss=tuple(adapted))

    def prepare(self, y: Any) -> Self:
        columns = self._columns(y)
        losses = self.loss if isinstance(self.loss, tuple) else (self._for_one_column(y),) * len(columns)
        prepared = []
        for index, (loss, column) in enumerate(zip(losses, columns, strict=True)):
            if np.isnan(column).all():
                raise ValueError(f"Column {index} of y is NaN in every training row, so nothing can be learned of it.")
            prepared.append(_on_seen_entries(loss.prepare, column, index))
        return self.replace(loss=prepared, stand_ins=np.array([column[~np.isnan(column)][0] for column in columns]))

    def check(self, y: Any) -> None:
        for index, (loss, column) in enumerate(zip(itertools.cycle(self._losses), self._columns(y), strict=False)):
            _on_seen_entries(loss.check, column, index)

    def _overrides(self, method: str) -> bool:
        needed = {"start": all, "curvature": all, "adapt": any, "predict": any}.get(method)
        return needed(overrides(each, method) for each in self._losses) if needed else super()._overrides(method)

    def _takes_key(self, method: str = "__call__") -> bool:
        return any(each._takes_key(method) for each in self._losses)

    @property
    def _losses(self) -> tuple[Loss, ...]:
        return self.loss if isinstance(self.loss, tuple) else (self.loss,)  # type: ignore[return-value]

    @property
    def _widths(self) -> list[int]:
        return [output_count(each) or 1 for each in self._losses]

    @property
    def _numbers(self) -> Array:
        return jnp.arange(len(self._losses))

    def _split(self, raw: Array, n_rows: int | None = None) -> Array | list[Array]:
        """Each column's scores, from one row's or from all rows'."""
        if self.stand_ins is None:
            raise ValueError("Masked has not seen its targets, as it cannot if they are traced. Pass loss.prepare(y).")
        leading, widths = () if n_rows is None else (n_rows,), self._widths
        if len(set(widths)) == 1:
            by_column = jnp.reshape(raw, (*leading, len(widths), *widths[: widths[0] > 1]))
            return jnp.moveaxis(by_column, len(leading), 0)
        pieces = jnp.split(raw, np.cumsum(widths)[:-1], axis=-1)
        return [each[..., 0] if each.shape[-1] == 1 else each for each in pieces]

    def _filled(self, y: Array) -> tuple[Array, Array]:
        """Each column's targets with a stand-in for each NaN, and which are real."""
        seen = ~jnp.isnan(y)
        return jnp.where(seen, y, jnp.asarray(self.stand_ins).astype(jnp.result_type(y))).T, seen.T

    def _by_column(self, function: Callable[..., Any], *arguments: Array | list[Array]) -> Any:
        """`function` of each column's loss and arguments. Copies of one loss are traced once, and come out stacked."""
        if _are_alike(self._losses):
            return jax.vmap(function)(_stacked(self._losses), *arguments)
        return _Apart(function(loss, *(each[k] for each in arguments)) for k, loss in enumerate(self._losses))

    def _columns(self, y: Any) -> np.ndarray:
        if isinstance(y, dict | tuple) or np.ndim(y) != 2:
            raise ValueError("Masked needs y to be one array of shape (rows, columns).")
        if isinstance(self.loss, tuple) and len(self.loss) != y.shape[1]:
            raise ValueError(f"Masked has losses for {len(self.loss)} columns, but y has {y.shape[1]}.")
        return np.asarray(y).T

    def _for_one_column(self, y: np.ndarray) -> Loss:
        """The one loss that was given. If it was written for a whole row, it must be the same as a sum of its parts."""
        (loss,) = self._losses
        if is_traced(loss) or loss._takes_key() or y.shape[1] == 1:
            return loss
        rows = np.where(np.isnan(y), np.fmax.reduce(y), y)
        narrow = _prepared_or_none(loss, rows[:, 0])
        if narrow is None or output_count(loss) == 1:
            return loss
        if output_count(narrow) in (None, 1):
            is_for_a_row = not _treats_columns_alike(narrow, rows[:_ROWS_TRIED])
        else:
            is_for_a_row = output_count(narrow) == y.shape[1] and _takes_whole_rows(loss, rows)
        if not is_for_a_row:
            return loss
        raise ValueError(
            f"Masked applies {loss_name(loss)} to each column by itself, but it is written for a whole row. Give it a "
            "loss on one column, with no n_outputs for the others, or a list of one for each column."
        )


class _Apart(list[Any]):
    """A result for each column, where those may not stack."""


def _end_to_end(results: Array | _Apart) -> Array:
    return jnp.concatenate([jnp.ravel(each) for each in results]) if isinstance(results, _Apart) else results.ravel()


def _on_seen_entries(method: Callable[[np.ndarray], Any], column: np.ndarray, index: int) -> Any:
    rows = np.flatnonzero(~np.isnan(column))
    try:
        return method(column[rows])
    except RefusedTargets as error:
        raise RefusedTargets(f"Column {index} of y: {error}", int(rows[error.row])) from None


def _prepared_or_none(loss: Loss, y: np.ndarray) -> Loss | None:
    try:
        prepared = loss.prepare(y)
        prepared.check(y)
    except ValueError:
        return None
    return prepared


def _takes_whole_rows(loss: Loss, rows: np.ndarray) -> bool:
    """Whether a loss with as many outputs as there are columns gives one number for them all."""
    row = np.zeros(rows.shape[1], np.float32)
    try:
        return _prepared_or_none(loss, rows) is not None and jax.eval_shape(lambda row: loss(row, row), row).size == 1
    except (TypeError, ValueError):
        return False


def _treats_columns_alike(loss: Loss, rows: np.ndarray) -> bool:
    """Whether the loss of a whole row, if it takes one, is the sum or the mean of its entries'."""
    with jax.ensure_compile_time_eval(), jax.enable_x64():
        scores = jnp.asarray(np.linspace(0.2, 0.8, rows.size).reshape(rows.shape))
        try:
            parts = jax.vmap(jax.vmap(loss))(scores, rows)
        except (IndexError, TypeError, ValueError):  # it needs an axis; or it has a fault, which `fit` will explain
            parts = None
        try:
            whole = jax.vmap(loss)(scores, rows).reshape(len(rows), -1).sum(1)
        except (IndexError, TypeError, ValueError):
            return True
        if parts is None or parts.size != rows.size:
            return False
        if is_traced((whole, parts)):
            return True
        total = np.asarray(parts).reshape(rows.shape).sum(1)
        return any(np.allclose(whole, total / count, 1e-4, 0, equal_nan=True) for count in (1, rows.shape[1]))


def _are_alike(trees: Sequence[Any]) -> bool:
    forms = [(jax.tree.structure(tree), list(map(jnp.shape, jax.tree.leaves(tree)))) for tree in trees]
    return all(form == forms[0] for form in forms)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
