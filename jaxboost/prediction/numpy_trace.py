"""Running a JAX trace of one row in NumPy, for any number of rows: nothing compiles, and XLA is not needed.

Every array here has one more axis in front than in the trace: the rows, or 1 for a constant.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxboost.compiler.jaxprs import ALL_CALLS, interpret

Operation = Callable[..., Any]  # from arrays, an array, or a list of them if the JAX operation gives a list


class Untranslatable(Exception):
    """The trace has an operation, named in the message, that is not written here."""


class _Step(NamedTuple):
    operation: Operation
    inputs: Sequence[int]
    results: list[tuple[int, np.dtype]]


class NumpyTrace:
    """A trace as a list of NumPy steps, which read and write numbered slots."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self._slots: list[Any] = [None] * len(closed.in_avals)  # a constant, or None for what depends on the row
        self._steps: list[_Step] = []
        self._outputs = interpret(closed, range(len(self._slots)), self._add_step, self._add_constant, ALL_CALLS)
        self._dtypes = [_dtype(variable) for variable in closed.jaxpr.outvars]

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        slots = [*arguments, *self._slots[len(arguments) :]]
        for step in self._steps:
            _run(step, slots)
        return [slots[slot].astype(dtype, copy=False) for slot, dtype in zip(self._outputs, self._dtypes, strict=True)]

    def _add_constant(self, value: Any) -> int:
        if not isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype):
            raise Untranslatable(str(value.dtype))
        self._slots.append(np.array(value, getattr(value, "dtype", None))[None])
        return len(self._slots) - 1

    def _add_step(self, equation: JaxprEqn, *inputs: int) -> list[int]:
        results = [(len(self._slots) + index, _dtype(variable)) for index, variable in enumerate(equation.outvars)]
        self._slots += [None] * len(results)
        inputs = tuple(map(self._typed, inputs, equation.invars))
        step = _Step(_operation(equation), inputs, results)
        if all(self._slots[slot] is not None for slot in inputs):
            _run(step, self._slots)
        else:
            self._steps.append(step)
        return [slot for slot, _ in results]

    def _typed(self, slot: int, atom: Any) -> int:
        """Give a constant the type that the trace has for it, which a Python number does not carry."""
        dtype = _dtype(atom)
        if self._slots[slot] is not None:
            self._slots[slot] = self._slots[slot].astype(dtype, copy=False)
        return slot


def _run(step: _Step, slots: list[Any]) -> None:
    values = step.operation(*[slots[slot] for slot in step.inputs])
    for (slot, dtype), value in zip(step.results, values if isinstance(values, list) else [values], strict=True):
        slots[slot] = value.astype(dtype, copy=False)


def _dtype(atom: Any) -> np.dtype:
    dtype = getattr(atom.aval, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "fiub":
        raise Untranslatable(str(atom.aval))
    return dtype


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _operation(equation: JaxprEqn) -> Operation:
    for family in (_elementwise, _along_axes, _rearrangement, _control_flow):
        with contextlib.suppress(KeyError):  # a newer JAX may rename a parameter, and then XLA can still do the work
            if operation := family(equation):
                return operation
    raise Untranslatable(equation.primitive.name)


def _same_rows(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    n_rows = next((len(array) for array in arrays if len(array) != 1), 1)
    return [array if len(array) == n_rows else np.broadcast_to(array, (n_rows, *array.shape[1:])) for array in arrays]


def _ranked(array: np.ndarray, ndim: int) -> np.ndarray:
    """One number for each row, made to broadcast against arrays of `ndim` axes."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    chosen = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = np.where(_ranked(which == index, case.ndim), case, chosen)
    return chosen


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """JAX's integer division rounds towards zero, and gives all ones for a divisor of zero."""
    return a / b if a.dtype.kind == "f" else np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In JAX, a float that is past an integer type's range becomes the nearest end of it, and NaN becomes zero."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    ends = np.iinfo(dtype)
    inside = np.where(np.isnan(x), 0, x).astype(dtype)
    return np.where(x >= ends.max, dtype.type(ends.max), np.where(x <= ends.min, dtype.type(ends.min), inside))


def _total_order(x: np.ndarray) -> np.ndarray:
    """Integers that are ordered as IEEE 754 orders all floats, NaN and the two zeros included."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _special_function(name: str, *arguments: np.ndarray) -> np.ndarray:
    from scipy import special  # slow to import, and few links need it

    return getattr(special, name)(*arguments)


_SPECIAL = {
    "erf": "erf", "erfc": "erfc", "erf_inv": "erfinv", "lgamma": "gammaln", "digamma": "digamma",
    "igamma": "gammainc", "igammac": "gammaincc", "regularized_incomplete_beta": "betainc",
    "bessel_i0e": "i0e", "bessel_i1e": "i1e",
}  # fmt: skip
_ELEMENTWISE: dict[str, Operation] = {
    "abs": np.abs, "neg": np.negative, "sign": np.sign, "floor": np.floor, "ceil": np.ceil, "is_finite": np.isfinite,
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": _remainder,
    "max": np.maximum, "min": np.minimum, "pow": np.power, "square": np.square, "sqrt": np.sqrt, "cbrt": np.cbrt,
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "log": np.log, "log2": np.log2, "log1p": np.log1p,
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh, "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "atan2": np.arctan2, "nextafter": np.nextafter, "select_n": _select, "copy": np.asarray,
    "stop_gradient": np.asarray,
    "polynomial": lambda x, *rising: functools.reduce(lambda total, term: total * x + term, rising[::-1]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "lt_to": lambda a, b: _total_order(a) < _total_order(b),
    "le_to": lambda a, b: _total_order(a) <= _total_order(b),
    **{name: functools.partial(_special_function, in_scipy) for name, in_scipy in _SPECIAL.items()},
}  # fmt: skip
_REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_sum": np.add, "reduce_prod": np.multiply, "reduce_max": np.maximum, "reduce_min": np.minimum,
    "reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or,
}  # fmt: skip
_ACCUMULATIONS: dict[str, np.ufunc] = {
    "cumsum": np.add, "cumprod": np.multiply, "cummax": np.maximum, "cummin": np.minimum, "cumlogsumexp": np.logaddexp,
}  # fmt: skip


def _elementwise(equation: JaxprEqn) -> Operation | None:
    name, settings = equation.primitive.name, equation.params
    if name == "convert_element_type":
        return functools.partial(_convert, dtype=_dtype(equation.outvars[0]))
    if name == "bitcast_convert_type" and _shape(equation.invars[0]) == _shape(equation.outvars[0]):
        return functools.partial(np.ndarray.view, dtype=_dtype(equation.outvars[0]))
    if name == "integer_pow":
        exponent = settings["y"]
        return lambda x: x**exponent
    if name == "round" and settings["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return np.rint
    if name not in _ELEMENTWISE:
        return None
    operation, ndim = _ELEMENTWISE[name], 1 + len(_shape(equation.outvars[0]))
    if all(1 + len(_shape(atom)) == ndim for atom in equation.invars):
        return operation
    return lambda *arrays: operation(*[_ranked(array, ndim) for array in arrays])  # a scalar beside an array


def _along_axes(equation: JaxprEqn) -> Operation | None:
    name, settings = equation.primitive.name, equation.params
    if name in _REDUCTIONS:
        return functools.partial(_REDUCTIONS[name].reduce, axis=tuple(axis + 1 for axis in settings["axes"]))
    if name in ("argmax", "argmin"):
        return functools.partial(getattr(np, name), axis=settings["axes"][0] + 1)
    if name in _ACCUMULATIONS:
        axis = settings["axis"] + 1
        flipped = axis if settings["reverse"] else ()
        return lambda x: np.flip(_ACCUMULATIONS[name].accumulate(np.flip(x, flipped), axis), flipped)
    if name == "sort" and settings["num_keys"] == 1:
        return functools.partial(_sort, settings["dimension"] + 1)
    if name == "dot_general":
        return _product(settings["dimension_numbers"], *(len(_shape(atom)) for atom in equation.invars))
    return None


def _sort(axis: int, *arrays: np.ndarray) -> list[np.ndarray]:
    if len(arrays) == 1:
        return [np.sort(arrays[0], axis, kind="stable")]
    order = np.argsort(arrays[0], axis, kind="stable")
    return [np.take_along_axis(array, order, axis) for array in arrays]


def _product(dimension_numbers: lax.DotDimensionNumbers, left_ndim: int, right_ndim: int) -> Operation:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    shared = dict(zip([*right_summed, *right_batch], [*left_summed, *left_batch], strict=True))
    left, right = list(range(left_ndim)), [shared.get(axis, left_ndim + axis) for axis in range(right_ndim)]
    result = [*left_batch, *(label for label in left + right if label not in shared.values())]
    return lambda a, b: np.einsum(a, [..., *left], b, [..., *right], [..., *result])


def _rearrangement(equation: JaxprEqn) -> Operation | None:
    name, settings = equation.primitive.name, equation.params
    shape = _shape(equation.outvars[0]) if equation.outvars else ()
    if name == "device_put":
        return lambda *arrays: list(arrays)
    if name == "squeeze" or (name == "reshape" and settings["dimensions"] is None):
        return lambda x: x.reshape(len(x), *shape)
    if name == "broadcast_in_dim":
        sizes = dict(zip(settings["broadcast_dimensions"], _shape(equation.invars[0]), strict=True))
        padded = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        if padded == shape:
            return lambda x: x.reshape(len(x), *shape)
        return lambda x: np.broadcast_to(x.reshape(len(x), *padded), (len(x), *shape))
    if name == "iota":
        return np.indices(shape)[settings["dimension"]][None].copy
    if name == "transpose":
        return functools.partial(np.transpose, axes=(0, *(axis + 1 for axis in settings["permutation"])))
    if name == "rev":
        return functools.partial(np.flip, axis=[axis + 1 for axis in settings["dimensions"]])
    if name == "slice":
        strides = settings["strides"] or [1] * len(shape)
        index = slice(None), *map(slice, settings["start_indices"], settings["limit_indices"], strides)
        return lambda x: x[index]
    if name == "concatenate":
        return functools.partial(_join, np.concatenate, settings["dimension"] + 1)
    if name == "stack":
        return functools.partial(_join, np.stack, settings["axis"] + 1)
    if name == "split":
        ends = np.cumsum(settings["sizes"])[:-1]
        return functools.partial(np.split, indices_or_sections=ends, axis=settings["axis"] + 1)
    if name == "unstack":
        axis = settings["axis"] + 1
        return lambda x: list(np.moveaxis(x, axis, 0))
    if name == "pad" and all(min(low, high) >= 0 and not inner for low, high, inner in settings["padding_config"]):
        return functools.partial(_pad, [low for low, _, _ in settings["padding_config"]], shape)
    if name == "dynamic_slice":
        return functools.partial(_dynamic_slice, shape)
    if name == "gather":
        filler = settings["fill_value"] if settings["mode"] == lax.GatherScatterMode.FILL_OR_DROP else None
        return functools.partial(_gather, settings["dimension_numbers"], settings["slice_sizes"], filler, shape)
    return None


def _join(join: Operation, axis: int, *arrays: np.ndarray) -> np.ndarray:
    return join(_same_rows(arrays), axis)


def _pad(before: list[int], shape: tuple[int, ...], x: np.ndarray, filler: np.ndarray) -> np.ndarray:
    x, filler = _same_rows([x, filler])
    padded = np.full((len(x), *shape), _ranked(filler, x.ndim))
    padded[:, *map(slice, before, np.add(before, x.shape[1:]))] = x
    return padded


def _take(x: np.ndarray, indices: list[np.ndarray], ndim: int) -> np.ndarray:
    """From each row of `x`, the entries at that row's `indices`, one array of `ndim` axes for each axis of the row."""
    return x[_ranked(np.arange(len(x)), ndim), *indices]


def _dynamic_slice(shape: tuple[int, ...], x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    lasts, offsets = np.subtract(x.shape[1:], shape), np.indices(shape)
    firsts = [_ranked(start.astype(np.int64).clip(0, last), x.ndim) for start, last in zip(starts, lasts, strict=True)]
    return _take(x, [first + offset for first, offset in zip(firsts, offsets, strict=True)], x.ndim)


def _gather(
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[int],
    filler: float | None,
    shape: tuple[int, ...],
    x: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """XLA's gather: along each axis of `x`, an index is a slice's start, a place in the slice, or one in a batch."""
    position = np.indices(shape)[:, None]
    of_starts = [position[axis] for axis in range(len(shape)) if axis not in numbers.offset_dims]
    indices = [np.zeros((1, *shape), np.int64)] * (x.ndim - 1)
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    sliced = [axis for axis in range(x.ndim - 1) if axis not in dropped]
    for axis, offset_axis in zip(sliced, numbers.offset_dims, strict=True):
        indices[axis] = position[offset_axis]
    for axis, batch_axis in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        indices[axis] = of_starts[batch_axis]
    inside = np.ones((1, *shape), bool)
    for entry, axis in enumerate(numbers.start_index_map):
        start = _take(starts[..., entry], of_starts, 1 + len(shape)).astype(np.int64)
        clipped = start.clip(0, x.shape[axis + 1] - sizes[axis])
        indices[axis], inside = indices[axis] + clipped, inside & (start == clipped)
    taken = _take(x, indices, 1 + len(shape))
    return taken if filler is None else np.where(inside, taken, np.asarray(filler, x.dtype))


def _control_flow(equation: JaxprEqn) -> Operation | None:
    name, settings = equation.primitive.name, equation.params
    if name == "cond":
        return functools.partial(_cond, [NumpyTrace(branch) for branch in settings["branches"]])
    if name == "scan" and settings["length"]:
        # The parameters that count each kind of array differ between versions of JAX. Their ranks do not.
        body = settings["jaxpr"]
        n_whole = sum(_shape(atom) == aval.shape for atom, aval in zip(equation.invars, body.in_avals, strict=True))
        n_carried = sum(_shape(atom) == aval.shape for atom, aval in zip(equation.outvars, body.out_avals, strict=True))
        order = range(settings["length"])[:: -1 if settings["reverse"] else 1]
        return functools.partial(_scan, NumpyTrace(body), order, n_whole - n_carried, n_carried)
    return None


def _cond(branches: list[NumpyTrace], which: np.ndarray, *arguments: np.ndarray) -> list[np.ndarray]:
    results = [branch(*arguments) for branch in branches]
    return [_select(which, *cases) for cases in zip(*results, strict=True)]


def _scan(body: NumpyTrace, order: range, n_constants: int, n_carried: int, *arrays: np.ndarray) -> list[np.ndarray]:
    constants, carry = arrays[:n_constants], list(arrays[n_constants : n_constants + n_carried])
    scanned, outputs = arrays[n_constants + n_carried :], []
    for index in order:
        results = body(*constants, *carry, *(array[:, index] for array in scanned))
        carry = results[:n_carried]
        outputs.append(results[n_carried:])
    return carry + [np.stack(_same_rows(pieces[:: order.step]), 1) for pieces in zip(*outputs, strict=True)]
