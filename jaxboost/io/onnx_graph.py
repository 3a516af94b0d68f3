"""Building an ONNX graph, and translating an inverse link into it from its JAX trace.

The link is traced for one row. In the graph every value has one more axis in front: the rows, or 1 for a constant.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import JaxprEqn
from onnx import helper, numpy_helper

from jaxboost.compiler.fork import refuse_if_forked
from jaxboost.compiler.jaxprs import ALL_CALLS, bind, interpret
from jaxboost.io.exporting import WITHOUT_LINK
from jaxboost.prediction.links import Link, trace_link

_ELEMENTWISE = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "ceil": "Ceil", "copy": "Identity",
    "div": "Div", "eq": "Equal", "exp": "Exp", "floor": "Floor", "ge": "GreaterOrEqual", "gt": "Greater",
    "le": "LessOrEqual", "log": "Log", "lt": "Less", "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg",
    "pow": "Pow", "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt", "stop_gradient": "Identity",
    "sub": "Sub", "tanh": "Tanh", "erf": "Erf",
}  # fmt: skip
_REDUCTIONS = {
    "reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax", "reduce_and": "ReduceMin",
}  # fmt: skip
_LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
_PICKING = "slice", "squeeze", "reshape", "rev", "transpose", "broadcast_in_dim"
_INDEXING = "dynamic_slice", "gather"

Value = str | np.ndarray  # the name of a tensor in the graph, or a constant
Result = tuple[str, tuple[int, ...], np.dtype]  # a tensor, the shape of one row of it, and its type


class Graph:
    """Operators and constants in the making. Every float in it has one `dtype`."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator on tensors, given by name, and constants. Returns its result's name."""
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self._named, inputs)), [name], **attributes))
        return name

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        """Give each row this shape."""
        return self.add("Reshape", value, [0, *shape])

    def describe(self, name: str, shape: Sequence[int], dtype: Any = None) -> onnx.ValueInfoProto:
        """Declare an input or output whose rows have this shape."""
        return helper.make_tensor_value_info(name, self._code(dtype or self.dtype), ["rows", *shape])

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """A scope in which the operators that are added use that type."""
        own, self.dtype = self.dtype, np.dtype(np.float32)
        try:
            yield
        finally:
            self.dtype = own

    def translate(self, link: Link, raw: str, shape: Sequence[int], name: str) -> dict[str, Result]:
        """Apply `link` to each row of `raw`. A part of a dict or tuple is named `name`, "_", and its key."""
        self._raw = raw
        closed, returned = trace_link(link, tuple(shape))
        with jax.enable_x64(), jax.core.eval_context():
            values: list[Value] = interpret(closed, [raw], self._apply, np.array, ALL_CALLS)
        results: dict[str, Result] = {}
        for (path, kind), value in zip(jax.tree.leaves_with_path(returned), values, strict=True):
            full = "_".join([name, *re.findall(r"\w+", jax.tree_util.keystr(path))])
            full += f"_{len(results)}" * (full in results)
            results[full] = self._for_every_row(value, kind.shape), kind.shape, self._type(kind.dtype)
        return results

    def _type(self, dtype: Any) -> np.dtype:
        return self.dtype if np.dtype(dtype).kind == "f" else np.dtype(dtype)

    def _code(self, dtype: Any) -> int:
        return helper.np_dtype_to_tensor_dtype(self._type(dtype))

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        self.constants.append(numpy_helper.from_array(array.astype(self._type(array.dtype)), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def _for_every_row(self, value: Value, shape: Sequence[int]) -> str:
        if isinstance(value, str):
            return value
        sizes = self.add("Concat", self.add("Shape", self._raw, end=1), np.array(shape, np.int64), axis=0)
        return self.add("Expand", value[None], sizes)

    def _apply(self, step: JaxprEqn, *values: Value) -> list[Value]:
        types = [_aval(atom).dtype for atom in step.invars]
        inputs = [v if isinstance(v, str) else v.astype(dtype) for v, dtype in zip(values, types, strict=True)]
        if not any(isinstance(value, str) for value in inputs):
            return list(_evaluated(step, *inputs))
        shapes, out = [_aval(atom).shape for atom in step.invars], _aval(step.outvars[0])
        if step.primitive.name in ("split", "unstack"):
            axis, x = step.params["axis"], inputs[0]
            ends = np.cumsum(step.params.get("sizes", [1] * shapes[0][axis])).tolist()
            pieces = (self.add("Slice", x, [a], [b], [axis + 1]) for a, b in zip([0, *ends], ends, strict=False))
            return [self.reshape(piece, _aval(var).shape) for piece, var in zip(pieces, step.outvars, strict=True)]
        result = self._rearrangement(step, inputs, shapes) or self._logic(step, inputs, shapes)
        if result is None:
            # Runtimes lack most operators for booleans and for small or unsigned integers, so those are widened.
            is_condition = [step.primitive.name == "select_n" and place == 0 for place in range(len(inputs))]
            inputs = [
                value if kept or not _is_narrow(dtype) else self.cast(value, np.dtype(np.int64))
                for value, dtype, kept in zip(inputs, types, is_condition, strict=True)
            ]
            result = self._along_an_axis(step, inputs, shapes) or self._arithmetic(step, inputs, shapes)
            if result is not None and _is_narrow(out.dtype):
                result = self.add("Cast", result, to=self._code(out.dtype))
        if result is None:
            raise ValueError(
                f"The loss's inverse link uses the operation {step.primitive.name!r}, which to_onnx cannot translate"
                f"{' in float64' * (step.primitive.name == 'erf')}. {WITHOUT_LINK}"
            )
        return [result]

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        return self.add("Cast", value, to=self._code(dtype)) if isinstance(value, str) else value.astype(dtype)

    def _ranked(self, inputs: list[Value], shapes: list[tuple[int, ...]], ndim: int) -> list[Value]:
        """JAX lets a scalar stand beside an array, which the axis of rows would put out of line."""
        return [
            self.reshape(value, [1] * ndim) if isinstance(value, str) and len(shape) < ndim else value
            for value, shape in zip(inputs, shapes, strict=True)
        ]

    def _logic(self, step: JaxprEqn, inputs: list[Value], shapes: list[tuple[int, ...]]) -> str | None:
        name, out = step.primitive.name, _aval(step.outvars[0])
        if name in _LOGICAL and out.dtype == bool:
            return self.add(_LOGICAL[name], *self._ranked(inputs, shapes, out.ndim))
        if name == "convert_element_type":
            return self.add("Cast", inputs[0], to=self._code(out.dtype))
        return None

    def _rearrangement(self, step: JaxprEqn, inputs: list[Any], shapes: list[tuple[int, ...]]) -> str | None:
        add, x, name, settings = self.add, inputs[0], step.primitive.name, step.params
        constant_indices = not any(isinstance(value, str) for value in inputs[1:])
        if name in _PICKING or (name in _INDEXING and constant_indices):
            size = int(np.prod(shapes[0]))  # each only picks entries, so running it on their positions says which
            unfilled = {"fill_value": np.nan} if name == "gather" else {}
            [picked] = _evaluated(step, np.arange(float(size)).reshape(shapes[0]), *inputs[1:], **unfilled)
            if np.isin(picked, np.arange(size)).all():
                return add("Gather", self.reshape(x, [size]), picked.astype(np.int64), axis=1)
        if name == "gather" and isinstance(x, np.ndarray) and _takes_rows(step):
            return self.reshape(add("Gather", x, add("Clip", inputs[1], *_bounds(step))), _aval(step.outvars[0]).shape)
        if name in ("concatenate", "stack"):
            axis = settings["axis" if name == "stack" else "dimension"]
            pieces = list(map(self._for_every_row, inputs, shapes))
            if name == "stack":
                pieces = [add("Unsqueeze", piece, [axis + 1]) for piece in pieces]
            return add("Concat", *pieces, axis=axis + 1)
        return None

    def _along_an_axis(self, step: JaxprEqn, inputs: list[Value], shapes: list[tuple[int, ...]]) -> str | None:
        add, x, name, settings, out = self.add, inputs[0], step.primitive.name, step.params, _aval(step.outvars[0])
        if name == "sort" and len(inputs) == 1:
            axis = settings["dimension"]
            ordered = add("TopK", x, [shapes[0][axis]], axis=axis + 1, largest=0)
            self.nodes[-1].output.append(f"{ordered}_indices")
            return ordered
        if name in _REDUCTIONS and (out.dtype == bool or name not in ("reduce_or", "reduce_and")):
            axes = np.array(settings["axes"], np.int64) + 1
            return add(_REDUCTIONS[name], x, axes, keepdims=0, noop_with_empty_axes=1)
        if name in ("argmax", "argmin"):
            found = add("ArgMax" if name == "argmax" else "ArgMin", x, axis=settings["axes"][0] + 1, keepdims=0)
            return add("Cast", found, to=self._code(out.dtype))
        if name == "cumsum":
            return add("CumSum", x, settings["axis"] + 1, reverse=int(settings["reverse"]))
        if name == "dot_general" and shapes[0] == shapes[1] and len(shapes[0]) == 1 and not out.shape:
            return add("ReduceSum", add("Mul", *inputs), [1], keepdims=0)
        is_by_matrix = name == "dot_general" and isinstance(inputs[1], np.ndarray) and len(shapes[1]) == 2
        if is_by_matrix and settings["dimension_numbers"] == (((len(shapes[0]) - 1,), (0,)), ((), ())):
            return add("MatMul", *inputs)
        return None

    def _arithmetic(self, step: JaxprEqn, inputs: list[Any], shapes: list[tuple[int, ...]]) -> str | None:
        add, name = self.add, step.primitive.name
        inputs = self._ranked(inputs, shapes, _aval(step.outvars[0]).ndim)
        x = inputs[0]
        if name == "erf" and self.dtype == np.float64:  # ONNX Runtime has no such kernel
            return None
        if name == "pow" and isinstance(inputs[1], np.ndarray):
            return add("Pow", x, inputs[1].astype(float))
        if name in _ELEMENTWISE:
            return add(_ELEMENTWISE[name], *inputs)
        if name == "select_n" and len(inputs) == 3 and _aval(step.invars[0]).dtype == bool:
            return add("Where", x, inputs[2], inputs[1])
        if name == "ne":
            return add("Not", add("Equal", *inputs))
        if name == "clamp":
            return add("Min", add("Max", inputs[1], x), inputs[2])
        if name in ("square", "integer_pow"):
            return add("Pow", x, float(step.params.get("y", 2)))
        if name == "round" and step.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return add("Round", x)
        if name == "cos":  # older runtimes have only the sine in float64
            return add("Sub", 1.0, add("Mul", 2.0, add("Pow", add("Sin", add("Div", x, 2.0)), 2.0)))
        if name == "rsqrt":
            return add("Div", 1.0, add("Sqrt", x))
        if name == "exp2":
            return add("Pow", 2.0, x)
        if name == "is_finite":
            return add("Less", add("Abs", x), np.inf)
        if name == "logistic":  # ONNX Runtime's Sigmoid rounds small probabilities to zero
            return add("Div", 1.0, add("Add", 1.0, add("Exp", add("Neg", x))))
        if name in ("log1p", "expm1"):
            return self._near_zero(name, x)
        return None

    def _near_zero(self, name: str, x: Value) -> str:
        """ONNX has neither function. Kahan's correction keeps their precision where the plain form would lose it."""
        add = self.add
        u = add("Add", x, 1.0) if name == "log1p" else add("Exp", x)
        logarithm, less_one = add("Log", u), add("Sub", u, 1.0)
        plain, inverse = (logarithm, less_one) if name == "log1p" else (less_one, logarithm)
        corrected = add("Where", add("Equal", u, 1.0), x, add("Mul", plain, add("Div", x, inverse)))
        return add("Where", add("Less", add("Abs", x), 0.5), corrected, plain)


def _aval(atom: Any) -> jax.core.ShapedArray:
    return atom.aval


def _takes_rows(gather: JaxprEqn) -> bool:
    """Whether this is `take` along the first axis, with clipped indices."""
    table, indices = map(_aval, gather.invars)
    rest = tuple(range(indices.ndim - 1, indices.ndim + table.ndim - 2))
    is_plain = gather.params["dimension_numbers"] == jax.lax.GatherDimensionNumbers(rest, (0,), (0,))
    is_clipped = gather.params["mode"] == jax.lax.GatherScatterMode.CLIP
    return is_plain and is_clipped and gather.params["slice_sizes"] == (1, *table.shape[1:])


def _bounds(gather: JaxprEqn) -> np.ndarray:
    """The least and the greatest index."""
    table, indices = map(_aval, gather.invars)
    return np.array([0, table.shape[0] - 1], indices.dtype)


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype.kind in "bu" or (dtype.kind == "i" and dtype.itemsize < 4)


def _evaluated(step: JaxprEqn, *constants: Any, **changes: Any) -> list[np.ndarray]:
    refuse_if_forked("Exporting this link to ONNX")
    return list(map(np.asarray, bind(step, *constants, **changes)))
