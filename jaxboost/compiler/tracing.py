"""Users' functions as data, and compiled code that is keyed on it.

A Python function is traced afresh for every fit, and from then on only its trace is used. So an edited global is
never stale, a retyped lambda compiles nothing, and arrays that it closes over are ordinary arguments.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.stages import Wrapped

_PROGRAMS_KEPT = 24
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


def _describe(value: Any) -> Hashable:
    """A value that is equal for two traces exactly when they compute the same."""
    if hasattr(value, "eqns"):
        jaxpr, numbers = getattr(value, "jaxpr", value), {}  # type: ignore[var-annotated]

        def name(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return _describe(np.asarray(atom.val))
            return numbers.setdefault(atom, len(numbers)), atom.aval.str_short()

        def step(equation: Any) -> Hashable:
            # A custom rule is a new Python object each time. Tracing the derivatives captures what it does.
            custom = equation.primitive.name in _CUSTOM_RULES
            settings = {k: v for k, v in equation.params.items() if hasattr(v, "eqns") or not custom}
            return equation.primitive.name, _describe(settings), *map(name, [*equation.invars, *equation.outvars])

        inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
        return inputs, tuple(map(step, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, str(value.dtype), np.asarray(value).tobytes()
    if isinstance(value, dict):
        return tuple((key, _describe(item), _describe(getattr(item, "consts", ()))) for key, item in value.items())
    if isinstance(value, tuple | list):
        return tuple((_describe(item), _describe(c) if (c := getattr(item, "consts", None)) else ()) for item in value)
    return value


def _primitives(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for setting in jax.tree.leaves(equation.params):
            yield from _primitives(setting) if hasattr(setting, "eqns") else ()


@dataclass(frozen=True)
class _Code:
    jaxpr: Any = field(compare=False)
    results: Any
    description: Hashable = field(repr=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function at fixed shapes: a pytree of the arrays that it closes over."""

    constants: tuple[Any, ...]
    code: _Code = field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.code.results, results)

    def reads_last_argument(self) -> bool:
        """Whether the results can depend on the last array that is passed."""
        jaxpr = self.code.jaxpr
        reached = {jaxpr.invars[-1]}
        for equation in jaxpr.eqns:
            if any(not isinstance(atom, Literal) and atom in reached for atom in equation.invars):
                reached.update(equation.outvars)
        return any(not isinstance(atom, Literal) and atom in reached for atom in jaxpr.outvars)

    def uses(self, primitives: set[str]) -> bool:
        """Whether it applies any of these operations."""
        return not primitives.isdisjoint(_primitives(self.code.jaxpr))

    def depending_on(self, other: "Traced") -> "Traced":
        """This function, compiled anew whenever `other` changes."""
        # Arrays that only `other` has belong to a custom derivative rule, and will be compiled in.
        constants = other.constants if len(other.constants) > len(self.constants) else ()
        concrete = [c for c in constants if not isinstance(c, jax.core.Tracer)]
        description = self.code.description, other.code.description, _describe(concrete)
        return Traced(self.constants, _Code(self.code.jaxpr, self.code.results, description))


def trace(function: Callable[..., Any], *examples: Any) -> Traced:
    """Trace `function` for arguments shaped like `examples`."""
    shapes = jax.tree.map(lambda example: jax.ShapeDtypeStruct(example.shape, example.dtype), examples)
    closed, results = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*shapes)
    # A NumPy array is copied: it may be edited later, and JAX remembers the precision that it first gave an array.
    constants = tuple(c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts)
    return Traced(constants, _Code(closed.jaxpr, jax.tree.structure(results), _describe(closed)))


@functools.lru_cache(_PROGRAMS_KEPT)
def _program(function: Callable[..., Any], signature: Hashable, donate: tuple[int, ...]) -> Wrapped:
    @functools.wraps(function)
    def fresh(*arguments: Any) -> Any:  # JAX holds compiled code for as long as this object lives
        return function(*arguments)

    return jax.jit(fresh, donate_argnums=donate)


def compiled(function: Callable[..., Any], *examples: Any, donate: tuple[int, ...] = ()) -> Wrapped:
    """`jax.jit(function)` for arguments like `examples`. Only recently used programs stay in memory."""
    leaves, structure = jax.tree.flatten(examples)
    return _program(function, (structure, tuple(np.shape(leaf) for leaf in leaves)), donate)


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` compiled."""
    return compiled(function, *arguments)(*arguments)
