"""`Loss.replace` gives what the constructor would, and arguments' names are read for a swap."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost import losses
from jaxboost.loss import as_loss
from tests.forests import WRAPPERS


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (losses.Quantile, {"level": 0.9}),
        (losses.Quantiles, {"levels": [0.2, 0.8]}),
        (losses.Huber, {"delta": 2.0}),
        (losses.Huber, {"delta": None}),
        (losses.Huber, {"delta": 2.0, "adaptive": True}),
        (losses.Huber, {"quantile": 0.8}),
        (losses.Tukey, {"scale": 3.0}),
        (losses.Ordinal, {"n_classes": 5}),
        (losses.Ordinal, {"spacing": np.zeros(3)}),
        (losses.Ordinal, {}),
    ],
)
def test_replace_agrees_with_the_constructor(kind, changes):
    replaced, constructed = jax.tree.map(np.asarray, (kind().replace(**changes), kind(**changes)))
    np.testing.assert_equal(vars(replaced), vars(constructed))


@pytest.mark.parametrize("name", [name for name in losses.__all__ if name not in WRAPPERS])
def test_replace_refuses_what_the_constructor_refuses(name):
    def outcome(make, changes):
        try:
            make(**changes)
        except (TypeError, ValueError) as error:
            return str(error)

    kind = getattr(losses, name)
    for field in dataclasses.fields(kind):
        for value in -1, 0.5, 5, math.nan, "text":
            assert outcome(kind().replace, {field.name: value}) == outcome(kind, {field.name: value})


def test_a_traced_scale_is_a_fixed_one():
    def value(delta):
        loss = losses.Huber().replace(delta=delta)
        assert not loss.adaptive
        return loss(0.0, 10.0)

    np.testing.assert_allclose(jax.vmap(value)(jnp.array([1.0, 2.0])), [9.5, 18.0])


class Converting(jb.Loss):
    """Its __post_init__ can take neither a tracer nor its own results."""

    scale: float = 2.0
    power: float = 2.0
    half_power: float = dataclasses.field(init=False)

    def __post_init__(self):
        if self.scale <= 0 or self.power <= 0:
            raise ValueError("not positive")
        vars(self).update(scale=math.log(self.scale), half_power=self.power / 2)


def test_other_fields_are_not_converted_twice():
    assert vars(Converting().replace(power=3.0)) == vars(Converting(power=3.0))
    assert vars(Converting().replace(scale=3.0)) == vars(Converting(scale=3.0))
    assert Converting(0.5).replace(power=3.0).scale == math.log(0.5)
    with pytest.raises(ValueError, match="not positive"):
        Converting().replace(power=-1.0)


def test_traced_values_are_not_checked():
    assert jax.jit(lambda power: Converting().replace(power=power).power)(3.0) == 3
    assert jax.jit(lambda loss: loss.replace(power=3.0).power)(Converting()) == 3


@pytest.mark.parametrize(
    ("arguments", "swapped"),
    [
        *((pair, False) for pair in ["raw, logits", "z, logits", "logits, teacher_logits", "raw, pred", "y, t"]),
        *((pair, False) for pair in ["student, predictions", "y_hat, y_pred", "y, y_target", "logits, labels"]),
        *((pair, True) for pair in ["y, raw", "y_true, y_pred", "labels, logits", "true_labels, logits", "y, logits"]),
        *((pair, True) for pair in ["gt, pred", "target, f", "y_true, f", "obs, y_hat", "teacher, student"]),
    ],
)
def test_swapped_arguments_are_told_from_a_target_that_is_a_score(arguments, swapped):
    function = eval(f"lambda {arguments}: 0")
    if swapped:
        with pytest.raises(TypeError, match="score first"):
            as_loss(function)
    else:
        assert as_loss(function).function is function
