"""Inverse links of three outputs, which between them use each operation that is translated to NumPy or to ONNX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

MATRIX = np.arange(6.0).reshape(3, 2) - 2


def many_parts(raw):
    a, b, c = raw
    return {
        "pair": (a, jax.nn.softplus(b) + 1e-3),
        "stacked": jnp.stack([jnp.expm1(a * 1e-9), jnp.log1p(b**2 * 1e-9), 2.0, jnp.tanh(c) ** 3]) * 1e9,
        "ordered": jnp.sort(raw)[::-1] + jnp.cumsum(jnp.abs(raw)) * c,
        "ordinal": jnp.diff(jax.nn.sigmoid(jnp.array([-1.0, 0.5]) - a), prepend=0.0, append=1.0),
        "mean": jax.nn.softmax(raw) @ jnp.arange(3.0) + jax.nn.logsumexp(raw[jnp.array([0, 2])]),
        "clipped": jnp.where(raw > 0, jnp.clip(raw, 0.5, 1), jnp.sqrt(jnp.abs(raw[:, None] * raw[None]).mean(0))),
        "label": jnp.argmax(raw),
        "constant": jnp.ones(2),
    }


def booleans(raw):
    up, far = raw > 0, jnp.abs(raw) > 1
    choices = jnp.where(up, far, raw < -2), jnp.where(up, True, far), jnp.where(np.array([True, False, True]), up, far)
    orders = up < far, up >= far, up == far, up != far, jnp.maximum(up, far), jnp.minimum(up, far), up ^ far, ~up & far
    return *choices, *orders, up.any(), far.all(), up.sum(), jnp.argmax(up), jnp.sort(up), jnp.cumsum(up), up[::-1]


def integers(raw):
    whole = (3 * raw).astype(int)
    small, unsigned = whole.astype(jnp.int8), jnp.abs(whole).astype(jnp.uint16)
    choices = jnp.where(raw > 0, small, -small), jnp.where(raw > 0, unsigned, 7), jnp.clip(small, -2, 3)
    return *choices, small**2, unsigned * 3, jnp.sign(small), whole.max(), jnp.argmin(whole), lax.div(whole, 2)


def rounding_and_waves(raw):
    return jnp.floor(raw), jnp.ceil(raw), jnp.round(raw), jnp.sign(raw), jnp.sin(raw), jnp.cos(raw), jnp.exp2(raw)


def elementary(raw):
    size, unit = jnp.abs(raw) + 1, jnp.tanh(raw / 9)
    powers = size**-2, size**raw, lax.rsqrt(size), jnp.cbrt(raw), jnp.log2(size), raw % 0.7, jnp.square(raw)
    inverses = jnp.arcsin(unit), jnp.arccos(unit), jnp.arctanh(unit), jnp.arccosh(size), jnp.arcsinh(raw)
    angles = jnp.arctan(raw), jnp.arctan2(raw, raw[0]), jnp.tan(unit), jnp.sinh(raw), jnp.cosh(raw)
    whole = raw.astype(int)
    edges = (raw * 1e10).astype(jnp.int32), lax.div(whole, whole[0]), lax.rem(whole, whole[0]), whole // 2
    return powers, inverses, angles, edges, lax.clamp(-1.0, raw, 2.0), jnp.nextafter(size, 0), raw.astype(jnp.float32)


def special_functions(raw):
    size, chance = jnp.abs(raw) + 0.5, jax.nn.sigmoid(raw / 4)
    normal = special.erf(raw), special.ndtr(raw), special.erfinv(chance), special.ndtri(chance)
    gamma = special.gammaln(size), special.digamma(size), special.gammainc(size, 2.0), special.gammaincc(2.0, size)
    return normal, gamma, special.betainc(size, 2.0, chance), special.i0e(raw), special.i1e(raw)


def indexing(raw):
    best, table, wild = jnp.argmax(raw), raw[:, None] * MATRIX, raw.astype(int)
    picked = raw[best], jnp.asarray(MATRIX)[best], table[jnp.argsort(raw), 1], table[:, wild], raw[wild], raw[wild[0]]
    filled = jnp.take(raw, wild), jnp.take_along_axis(table, jnp.argsort(table, 0), 0), raw.at[wild].get(mode="clip")
    shaped = table.T, table.ravel()[1::2], jnp.pad(table, 1, constant_values=raw[0]), jnp.split(raw, [1]), jnp.eye(3)
    return picked, filled, shaped, lax.dynamic_slice(table, (wild[0], 0), (2, 2)), jax.nn.one_hot(best, 3)


def products(raw):
    table = raw[:, None] * MATRIX
    running = jnp.cumprod(raw), lax.cummax(raw, reverse=True), lax.cummin(table, 1), lax.cumlogsumexp(raw)
    return raw @ MATRIX, MATRIX.T @ table, jnp.einsum("ij,ik->ikj", table, MATRIX), raw.prod(), table.min(0), running


def control_flow(raw):
    branch = lax.cond(raw[0] > 0, jnp.exp, lambda raw: jnp.ones(3), raw)
    chosen = lax.switch(raw[1].astype(int), [jnp.sin, jnp.cos, jnp.abs], raw[2])
    scanned = lax.scan(lambda total, x: (total / 2 + x * raw[0], total), 1.0, raw, reverse=True)
    calibrated = jnp.interp(raw, np.array([-2.0, 0, 1, 3]), np.array([0, 0.1, 0.7, 1]))
    return branch, chosen, scanned, calibrated, lax.fori_loop(0, 3, lambda i, x: jnp.cos(x) + i, raw[0])


IN_ONNX = [many_parts, booleans, integers, rounding_and_waves]
IN_NUMPY = [*IN_ONNX, elementary, special_functions, indexing, products, control_flow]


def needs_xla(raw):
    return lax.while_loop(lambda x: x > 1, lambda x: x / 2, jnp.abs(raw).sum())
