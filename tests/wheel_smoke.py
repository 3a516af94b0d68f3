"""Check an installed wheel. A build that finds no compiler still succeeds, but without the native kernels."""

import jax
import numpy as np

import jaxboost
from jaxboost import kernels
from jaxboost.kernels.cpu import CpuKernels

assert isinstance(kernels.select("auto", jax.default_backend()), CpuKernels), "the native kernels are not in use"

X = np.random.default_rng(0).normal(size=(2000, 4))
y = np.abs(X[:, 0]) + X[:, 1]
native, plain = (jaxboost.fit(X, y, n_estimators=40, max_depth=4, kernels=name) for name in ("cpu", "xla"))

assert np.mean((native.predict(X) - y) ** 2) < 0.05 * y.var()
np.testing.assert_allclose(native.history["train"][:5], plain.history["train"][:5], rtol=1e-3)
explanation = native.explain(X)
np.testing.assert_allclose(explanation.base_values + explanation.values.sum(1), native.predict_raw(X), atol=1e-5)
