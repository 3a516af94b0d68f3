"""Negative log-likelihoods whose outputs are a whole distribution for each row."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # its submodules load on first use
from jax import Array
from jax.scipy.special import betaln
from numpy.typing import ArrayLike

from jaxboost.loss import Loss, learned
from jaxboost.losses.domain import require_count, require_field, require_positive, require_targets, target_array
from jaxboost.losses.statistics import NEGLIGIBLE, spread, weighted_mean, weighted_quantile

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_MOST_DEGREES = 1000.0  # on Normal noise the degrees of freedom would grow without end
_EM_STEPS = 10


class Distribution(Loss):
    """A loss whose `predict` is the mean. Its other methods take the scores from `Model.predict_raw`, in NumPy.

    Attributes:
        min_scale: Added to every scale, so that tied targets cannot make the likelihood infinite. By default, a
            ten-thousandth of the targets' spread.

    Examples:
        >>> raw = np.array([[10.0, np.log(2.0)]])
        >>> Normal().quantile(raw, [0.025, 0.975]).round(2)
        array([[ 6.08, 13.92]])
    """

    min_scale: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        require_positive(self, "min_scale")

    def check(self, y: Any) -> None:
        target_array(self, y)

    def prepare(self, y: Any) -> Self:
        self.check(y)
        return self if self.min_scale is not None else self.replace(min_scale=NEGLIGIBLE * float(self._spread(y)))

    def parameters(self, raw: ArrayLike) -> dict[str, np.ndarray]:
        """The distribution's parameters by name, with one entry for each row."""
        raw = self._scores(raw)
        return {"loc": raw[:, 0], "scale": np.exp(raw[:, 1]) + (self.min_scale or 0)}

    def mean(self, raw: ArrayLike) -> np.ndarray:
        """Each row's mean."""
        return self.parameters(raw)["loc"]

    def cdf(self, raw: ArrayLike, y: ArrayLike) -> np.ndarray:
        """Each row's probability of a target of at most `y`, which is one number or one for each row."""
        raise NotImplementedError

    def quantile(self, raw: ArrayLike, levels: ArrayLike) -> np.ndarray:
        """Each row's quantiles: (rows,) for one level, and (rows, levels) for a list."""
        levels = np.asarray(levels, float)
        if levels.ndim > 1 or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"levels must be a number or a list of numbers between 0 and 1, not {levels.tolist()}.")
        quantiles = self._quantile(self.parameters(raw), levels.reshape(-1, 1)).T
        return quantiles if levels.ndim else quantiles[:, 0]

    def sample(self, raw: ArrayLike, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Independent draws, (rows, n_samples). `random_state` is a seed or a NumPy generator."""
        shape = n_samples, len(self._scores(raw))
        return self._sample(self.parameters(raw), np.random.default_rng(random_state), shape).T

    def _quantile(self, parameters: dict[str, np.ndarray], levels: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _sample(self, parameters: dict[str, np.ndarray], random: np.random.Generator, shape: Any) -> np.ndarray:
        return self._quantile(parameters, random.uniform(2.0**-53, 1, shape))

    def _scores(self, raw: ArrayLike) -> np.ndarray:
        raw, n_outputs = np.asarray(raw, float), self.n_outputs  # type: ignore[attr-defined]
        if raw.ndim != 2 or raw.shape[1] != n_outputs:
            raise ValueError(f"Pass the scores from model.predict_raw(X), (rows, {n_outputs}), not shape {raw.shape}.")
        return raw

    def _spread(self, y: np.ndarray) -> np.ndarray:
        return spread(y)

    def _scale(self, output: Array) -> Array:
        return jnp.exp(output) + (0 if self.min_scale is None else self.min_scale)

    def _output_for(self, scale: Array) -> Array:
        return jnp.log(
            jnp.maximum(scale, jnp.finfo(scale.dtype).tiny ** 0.4 if self.min_scale is None else self.min_scale)
        )


def _normal_loss(y: Array, loc: Array, scale: Array) -> Array:
    return ((y - loc) / scale) ** 2 / 2 + jnp.log(scale) + _LOG_ROOT_TWO_PI


def _drag(square: Array) -> Array:
    """How many times slower than the natural gradient a scale moves, given the squared standardised residual.

    Training residuals understate the noise. A scale that keeps up with them overfits, and stops training, before the
    mean has settled. So it closes in ten times slower where it is about right, and twice where it is far too wide.
    """
    return 2 + 8 * square


class Normal(Distribution):
    """The Normal distribution. The outputs are the mean and the log of the standard deviation."""

    n_outputs = 2
    output_names = "loc", "scale"

    def __call__(self, raw: Array, y: Array) -> Array:
        return _normal_loss(y, raw[0], self._scale(raw[1]))

    def predict(self, raw: Array) -> Array:
        return raw[0]

    def start(self, y: Array, weight: Array) -> Array:
        mean = weighted_mean(y, weight)
        return jnp.stack([mean, self._output_for(jnp.sqrt(weighted_mean((y - mean) ** 2, weight)))])

    def curvature(self, raw: Array, y: Array) -> Array:
        """The Fisher information, with the scale held back."""
        scale = self._scale(raw[1])
        return jnp.stack([scale**-2, 2 * _drag(((y - raw[0]) / scale) ** 2)])

    def cdf(self, raw: ArrayLike, y: ArrayLike) -> np.ndarray:
        loc, scale = self.parameters(raw).values()
        return scipy.special.ndtr((np.asarray(y) - loc) / scale)

    def _quantile(self, parameters: dict[str, np.ndarray], levels: np.ndarray) -> np.ndarray:
        return parameters["loc"] + parameters["scale"] * scipy.special.ndtri(levels)


class LogNormal(Normal):
    """The log-normal distribution, for positive targets. The outputs and parameters are `Normal`'s, for `log(y)`."""

    def __call__(self, raw: Array, y: Array) -> Array:
        return super().__call__(raw, jnp.log(y)) + jnp.log(y)

    def predict(self, raw: Array) -> Array:
        return jnp.exp(raw[0] + self._scale(raw[1]) ** 2 / 2)

    def start(self, y: Array, weight: Array) -> Array:
        return super().start(jnp.log(jnp.where(weight > 0, y, 1)), weight)

    def curvature(self, raw: Array, y: Array) -> Array:
        return super().curvature(raw, jnp.log(y))

    def check(self, y: Any) -> None:
        y = target_array(self, y)
        require_targets(self, y, y > 0, "positive targets")

    def mean(self, raw: ArrayLike) -> np.ndarray:
        loc, scale = self.parameters(raw).values()
        return np.exp(loc + scale**2 / 2)

    def cdf(self, raw: ArrayLike, y: ArrayLike) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return super().cdf(raw, np.log(np.maximum(y, 0)))

    def _quantile(self, parameters: dict[str, np.ndarray], levels: np.ndarray) -> np.ndarray:
        return np.exp(super()._quantile(parameters, levels))

    def _spread(self, y: np.ndarray) -> np.ndarray:
        return spread(np.log(y.astype(float)))


class StudentT(Distribution):
    """Student's t distribution, for heavy tails. The outputs are the centre and the log of the scale.

    Attributes:
        tail: Sets `df`, the degrees of freedom, which all rows share. Learned along with the trees.
    """

    tail: float = learned(default=-1.5)

    n_outputs = 2
    output_names = "loc", "scale"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_field(self, "tail", lambda value: value.ndim == 0, "a number")

    @property
    def df(self) -> Array:
        """The degrees of freedom: above 1, so that there is a mean, and under 1,000."""
        return _MOST_DEGREES / (1 + (_MOST_DEGREES - 1) * jax.nn.sigmoid(self.tail))

    def __call__(self, raw: Array, y: Array) -> Array:
        df, scale = self.df, self._scale(raw[1])
        constant = betaln(0.5, df / 2) + jnp.log(df) / 2
        return (df + 1) / 2 * jnp.log1p(((y - raw[0]) / scale) ** 2 / df) + jnp.log(scale) + constant

    def predict(self, raw: Array) -> Array:
        return raw[0]

    def start(self, y: Array, weight: Array) -> Array:
        centre = weighted_quantile(y, weight, 0.5)
        distances = jnp.abs(y - centre)
        typical = weighted_quantile(distances, jnp.where(distances > 0, weight, 0), 0.5)
        return jnp.stack([centre, self._output_for(1.4 * typical)])

    def curvature(self, raw: Array, y: Array) -> Array:
        """The Fisher information. The second derivative itself is negative in the tails."""
        return jnp.stack([(self.df + 1) / self._scale(raw[1]) ** 2, 2 * self.df]) / (self.df + 3)

    def parameters(self, raw: ArrayLike) -> dict[str, np.ndarray]:
        return super().parameters(raw) | {"df": np.full(len(self._scores(raw)), float(self.df))}

    def cdf(self, raw: ArrayLike, y: ArrayLike) -> np.ndarray:
        loc, scale, df = self.parameters(raw).values()
        return scipy.special.stdtr(df, (np.asarray(y) - loc) / scale)

    def _quantile(self, parameters: dict[str, np.ndarray], levels: np.ndarray) -> np.ndarray:
        return parameters["loc"] + parameters["scale"] * scipy.special.stdtrit(float(self.df), levels)

    def _sample(self, parameters: dict[str, np.ndarray], random: np.random.Generator, shape: Any) -> np.ndarray:
        return parameters["loc"] + parameters["scale"] * random.standard_t(float(self.df), shape)


class GaussianMixture(Distribution):
    """A mixture of Normal distributions, for targets with several modes.

    The outputs are each component's mean, then each one's log standard deviation, then each one's logit.

    Attributes:
        n_components: The number of Normal distributions.
    """

    n_components: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self, "n_components", 2)

    @property
    def n_outputs(self) -> int:
        return 3 * self.n_components

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(f"{name}[{k}]" for name in ("loc", "scale", "weight") for k in range(self.n_components))

    def __call__(self, raw: Array, y: Array) -> Array:
        return -jax.nn.logsumexp(self._log_joint(raw, y))

    def predict(self, raw: Array) -> Array:
        loc, _, logit = raw.reshape(3, -1)
        return jnp.sum(jax.nn.softmax(logit) * loc)

    def start(self, y: Array, weight: Array) -> Array:
        """Components at evenly spaced quantiles, refined by a few steps of expectation-maximisation."""
        count, y = self.n_components, jnp.where(weight > 0, y, 0).astype(weight.dtype)
        places = (jnp.arange(count, dtype=y.dtype) + 0.5) / count
        deviation = jnp.sqrt(weighted_mean((y - weighted_mean(y, weight)) ** 2, weight))
        loc = jax.lax.map(lambda level: weighted_quantile(y, weight, level), places)
        loc += (places - 0.5) * deviation / 10  # tied quantiles would make twins, which never part

        def refine(_: Array, raw: Array) -> Array:
            shares = weight[:, None] * (jax.nn.softmax(jax.vmap(self._log_joint, (None, 0))(raw, y)) + 1e-9)
            means = jax.vmap(weighted_mean, (None, 1))(y, shares)
            variances = jax.vmap(weighted_mean, 1)((y[:, None] - means[None]) ** 2, shares)
            scales = jnp.maximum(jnp.sqrt(variances), deviation / 100)
            return jnp.concatenate([means, self._output_for(scales), jnp.log(shares.sum(0) / weight.sum())])

        first = jnp.concatenate([loc, jnp.full(count, self._output_for(deviation / count)), jnp.zeros_like(loc)])
        return jax.lax.fori_loop(0, _EM_STEPS, refine, first)

    def curvature(self, raw: Array, y: Array) -> Array:
        """The information if each row's component were known, which makes each step one of expectation-maximisation."""
        _, log_scale, logit = raw.reshape(3, -1)
        share, prior = jax.nn.softmax(self._log_joint(raw, y)), jax.nn.softmax(logit)
        return jnp.concatenate([share / self._scale(log_scale) ** 2, 2 * share, prior * (1 - prior)])

    def parameters(self, raw: ArrayLike) -> dict[str, np.ndarray]:
        """The components' parameters by name, each (rows, components)."""
        loc, log_scale, logit = np.split(self._scores(raw), 3, axis=1)
        return {
            "loc": loc,
            "scale": np.exp(log_scale) + (self.min_scale or 0),
            "weight": scipy.special.softmax(logit, 1),
        }

    def mean(self, raw: ArrayLike) -> np.ndarray:
        loc, _, weight = self.parameters(raw).values()
        return (weight * loc).sum(1)

    def cdf(self, raw: ArrayLike, y: ArrayLike) -> np.ndarray:
        return _mixture_cdf(np.asarray(y), **self.parameters(raw))

    def _log_joint(self, raw: Array, y: Array) -> Array:
        loc, log_scale, logit = raw.reshape(3, -1)
        return jax.nn.log_softmax(logit) - _normal_loss(y, loc, self._scale(log_scale))

    def _quantile(self, parameters: dict[str, np.ndarray], levels: np.ndarray) -> np.ndarray:
        each = parameters["loc"] + parameters["scale"] * scipy.special.ndtri(levels)[..., None]
        low, high = each.min(-1), each.max(-1)  # the mixture's quantile lies among its components'
        for _ in range(60):
            middle = (low + high) / 2
            under = _mixture_cdf(middle, **parameters) < levels
            low, high = np.where(under, middle, low), np.where(under, high, middle)
        return high

    def _sample(self, parameters: dict[str, np.ndarray], random: np.random.Generator, shape: Any) -> np.ndarray:
        loc, scale, weight = parameters.values()
        chosen = np.arange(len(loc)), (random.random((*shape, 1)) > weight.cumsum(1)[:, :-1]).sum(-1)
        return random.normal(loc[chosen], scale[chosen])


def _mixture_cdf(y: np.ndarray, loc: np.ndarray, scale: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return (weight * scipy.special.ndtr((y[..., None] - loc) / scale)).sum(-1)
