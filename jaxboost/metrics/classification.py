"""Metrics on class labels."""

import dataclasses
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.data.dataset import is_traced
from jaxboost.kernels import Kernels
from jaxboost.loss import BatchLoss, GroupLoss, key_argument, overrides
from jaxboost.losses import Softmax
from jaxboost.losses.ordering import ascending, tied_spans, totals_before
from jaxboost.metrics.base import Link, ReadyMade, Sample, Setting, as_columns

_LEAST_PROBABILITY = float(np.finfo(np.float64).eps)  # where scikit-learn clips


@dataclass(frozen=True, kw_only=True)
class _OfClasses(ReadyMade):
    """`y` is one of: labels 0 and 1, class numbers, rows of class probabilities, or columns of yes-or-no labels."""

    exclusive: bool = field(default=True, repr=False)  # whether each row is in one class; set by `prepared`

    def prepared(self, setting: Setting) -> Self:
        y = self.checked_targets(setting)
        link = self.link or (setting.loss.predict if overrides(setting.loss, "predict") else None)
        shape = jax.ShapeDtypeStruct((setting.n_outputs,) if setting.n_outputs > 1 else (), np.float32)
        n_predicted = jax.eval_shape(lambda raw: self.prediction(link or jnp.asarray, raw), shape).size
        n_columns = int(np.prod(y.shape[1:]))
        if n_columns == 1 < n_predicted:
            self.require(y, np.isin(y, np.arange(n_predicted)), f"class numbers from 0 to {n_predicted - 1}")
        elif n_columns == n_predicted:
            self.require(y, ((y >= 0) & (y <= 1)) | (y != y), "labels 0 and 1, or probabilities")
        else:
            raise self.mismatch(n_predicted, f"a probability for each of y's {n_columns} columns")

        sums_to_one = isinstance(setting.loss, Softmax) or (len(y) > 0 and np.allclose(y.sum(-1), 1, atol=1e-4))
        exclusive = n_predicted > 1 and (n_columns == 1 or sums_to_one)
        implied: Link | None = None
        if link is None and _scores_are_logits(setting, self.target):
            implied = jax.nn.softmax if exclusive else jax.nn.sigmoid
        return dataclasses.replace(self, exclusive=exclusive, link=self.link or implied)

    def labels(self, sample: Sample, n_predicted: int) -> Array:
        """Each row's share in each class, or its yes-or-no labels, (classes, rows). A missing one is NaN."""
        y = as_columns(self.targets(sample.y), sample.weight.dtype)
        return y if len(y) == n_predicted else (y == jnp.arange(n_predicted)[:, None]).astype(y.dtype)


def _scores_are_logits(setting: Setting, target: str | int | None) -> bool:
    """Whether a loss with no inverse link wants a label of 0 to score below zero, where no probability is.

    The log loss on logits does, and squared error does not.
    """
    loss, n_outputs = setting.loss, setting.n_outputs
    if isinstance(loss, GroupLoss | BatchLoss) or is_traced(loss):
        return True
    certain = (np.arange(n_outputs) == 0) * float(n_outputs > 1)  # of the first class, or with one output of label 0

    def ones(values: np.ndarray) -> np.ndarray:
        return np.ones(values.shape[1:], values.dtype)

    labels = setting.y if target is None else setting.y[target]
    label = (certain if labels.ndim > 1 else np.zeros(())).astype(labels.dtype)
    y = jax.tree.map(lambda values: label if values is labels else ones(values), setting.y)

    def at(reach: float) -> Array:
        raw = jnp.asarray(0.5 + (certain - 0.5) * reach).squeeze()
        return jnp.sum(loss(raw, jax.tree.map(jnp.asarray, y), **key_argument(loss, lambda: jax.random.key(0))))

    with jax.core.eval_context():
        is_lower_beyond = at(4) < at(0.9)
        return is_traced(is_lower_beyond) or bool(is_lower_beyond)


@dataclass(frozen=True, kw_only=True)
class Accuracy(_OfClasses):
    """The share of rows whose likeliest class is right, `"accuracy"`. With several labels, all of them must be."""

    name = "accuracy"
    higher_is_better = True

    def by_part(self, read: Array, sample: Sample) -> Array:
        labels = self.labels(sample, read.shape[1])
        if self.exclusive:
            right = jnp.where(jnp.arange(len(labels))[:, None] == read.argmax(1), labels, 0).sum(0)
        else:
            right = jnp.nanprod(jnp.where(read.T > 0.5, labels, 1 - labels), 0)
        return sample.means(right[None])[0]


@dataclass(frozen=True, kw_only=True)
class LogLoss(_OfClasses):
    """The mean negative log probability of the label, `"log_loss"`. For several labels, the mean of theirs."""

    name = "log_loss"
    higher_is_better = False

    def read(self, link: Link, raw: Array) -> Array:
        """The probabilities, and beside them their complements."""
        probability, mirrored = self.prediction(link, raw), self.prediction(link, -raw)
        # A sigmoid's complement is its mirror image, which has the digits that subtracting from 1 loses.
        is_complement = abs(mirrored + probability - 1) <= 2 * jnp.finfo(raw.dtype).eps
        return jnp.stack([probability, jnp.where(is_complement, mirrored, 1 - probability)])

    def by_part(self, read: Array, sample: Sample) -> Array:
        labels = self.labels(sample, read.shape[2])
        yes, no = read[:, 0].T, read[:, 1].T
        if self.exclusive:
            return sample.means((labels * _surprise(yes / yes.sum(0))).sum(0)[None])[0]
        known = ~jnp.isnan(labels)
        labels = jnp.where(known, labels, 0)
        each = jnp.where(known, labels * _surprise(yes) + (1 - labels) * _surprise(no), 0)
        return jnp.nanmean(sample.means(each) / sample.means(known.astype(each.dtype)), 0)


def _surprise(probability: Array) -> Array:
    return -jnp.log(jnp.clip(probability, _LEAST_PROBABILITY, 1))


@dataclass(frozen=True, kw_only=True)
class _OfOrder(_OfClasses):
    """Each class is ranked against the rest. The value is the mean over the classes for which it is defined."""

    higher_is_better = True

    def read(self, link: Link, raw: Array) -> Array:
        return self.ranking_score(link, raw)

    def by_part(self, read: Array, sample: Sample) -> Array:
        def of_class(column: tuple[Array, Array]) -> Array:
            scores, labels = column
            order, keys = ascending(-scores)
            first, end = tied_spans(keys)
            yes, no = jnp.nan_to_num(labels[order]), jnp.nan_to_num(1 - labels[order])
            return sample.each_part(lambda own: self.of_sorted(own * yes, own * no, first, end, sample.kernels), order)

        scores, labels = jax.lax.stop_gradient(read.T), self.labels(sample, read.shape[1])
        if self.exclusive and len(scores) == 2:  # as if there were one output, for the second class
            scores, labels = scores[1:], labels[1:]
        return jnp.nanmean(jax.lax.map(of_class, (scores, labels)), 0)

    def of_sorted(self, yes: Array, no: Array, first: Array, end: Array, kernels: Kernels) -> Array:
        """The value, from each row's weight as a positive and as a negative, with the highest score first.

        A row is tied with those from `first` to just before `end`.
        """
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class AUC(_OfOrder):
    """The area under the ROC curve, `"auc"`. For more classes or labels, the mean of each one's against the rest."""

    name = "auc"

    def of_sorted(self, yes: Array, no: Array, first: Array, end: Array, kernels: Kernels) -> Array:
        ahead = totals_before(no)
        misplaced = yes * (ahead[first] + ahead[end]) / 2
        return 1 - kernels.row_sums(misplaced) / (kernels.row_sums(yes) * ahead[-1])


@dataclass(frozen=True, kw_only=True)
class AveragePrecision(_OfOrder):
    """The mean precision at the positives' scores, `"average_precision"`. For more classes or labels, as in `AUC`."""

    name = "average_precision"

    def of_sorted(self, yes: Array, no: Array, first: Array, end: Array, kernels: Kernels) -> Array:
        precision = totals_before(yes)[end] / totals_before(yes + no)[end]
        return kernels.row_sums(jnp.where(yes > 0, yes * precision, 0)) / kernels.row_sums(yes)
