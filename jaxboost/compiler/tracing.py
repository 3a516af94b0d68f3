"""Users' functions as data, with a key that says when two of them compute the same.

A user's function is traced afresh for every fit, and from then on only its trace is used. So an edited global is never
stale, a retyped lambda compiles nothing, and arrays that it closes over are ordinary arguments.

Derivatives are taken before tracing. What a custom rule does is then in the trace, and so in the key, like any other
operation.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.tree_util import PyTreeDef

from jaxboost.compiler.closures import traced_afresh
from jaxboost.compiler.failures import without_raising
from jaxboost.compiler.jaxprs import CUSTOM_RULES, equations, has_users_rule, interpret
from jaxboost.compiler.pytrees import is_key

_TRACES_KEPT = 32


@functools.lru_cache(1024)
def _type_name(aval: jax.core.AbstractValue) -> str:
    return aval.str_short()


def _describe_jaxpr(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return describe(np.asarray(atom.val))
        return numbers.setdefault(atom, len(numbers)), _type_name(atom.aval)

    def step(equation: JaxprEqn) -> Hashable:
        parameters = equation.params
        if equation.primitive.name in CUSTOM_RULES:  # evaluating it does not use the rule, a new object each time
            parameters = {"call": parameters["call_jaxpr"]}
        return equation.primitive.name, describe(parameters), *map(name, [*equation.invars, *equation.outvars])

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(step, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def describe(value: Any) -> Hashable:
    """A value that is equal for two parts of traces exactly when they compute the same."""
    if hasattr(value, "eqns"):
        return _describe_jaxpr(getattr(value, "jaxpr", value)), describe(getattr(value, "consts", ()))
    if isinstance(value, np.ndarray | Array):
        if is_key(value):
            return str(value.dtype), describe(jax.random.key_data(value))
        return value.shape, str(value.dtype), np.asarray(value).tobytes()
    if isinstance(value, dict):
        return tuple((key, describe(item)) for key, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(describe, value))
    return value


@dataclass(frozen=True, eq=False)
class Key:
    """Stands for what a trace computes. Equal descriptions get one object, which is quick to compare."""

    description: Hashable


_keys: weakref.WeakValueDictionary[Hashable, Key] = weakref.WeakValueDictionary()


def key_of(description: Hashable) -> Key:
    """The one key for this description."""
    return _keys.setdefault(description, Key(description))


@dataclass(frozen=True)
class Code:
    """A trace without its arrays. Two are equal if they compute the same, and so do all their derivatives."""

    jaxpr: Jaxpr = field(compare=False)
    results: PyTreeDef = field(compare=False)
    key: Key
    rules: object  # if it holds a user's derivative rule, which the key does not describe, equal to nothing else


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function at fixed shapes: a pytree of the arrays that it closes over."""

    constants: tuple[Array, ...]
    code: Code = field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.code.results, results)

    def reads_last_argument(self) -> bool:
        """Whether the results can depend on the last array that is passed."""
        jaxpr = self.code.jaxpr
        is_last = [atom is jaxpr.invars[-1] for atom in jaxpr.invars]

        def spread(equation: JaxprEqn, *reached: bool) -> list[bool]:
            return [any(reached)] * len(equation.outvars)

        return any(interpret(ClosedJaxpr(jaxpr, self.constants), is_last, spread, lambda _: False))


def trace(function: Callable[..., Any], *examples: Any, known_as: Hashable = None) -> Traced:
    """Trace `function` for arguments shaped like `examples`.

    One that no edit can change may be `known_as` a value that says all that it does. Its trace is then used again.
    """
    shapes = jax.tree.map(lambda example: jax.ShapeDtypeStruct(example.shape, example.dtype), examples)
    if known_as is None:
        return _trace(function, shapes)
    leaves, structure = jax.tree.flatten(shapes)
    kept = _room_for_trace(known_as, tuple(leaves), structure, repr(jax.config.values))
    if not kept:
        kept.append(_trace(function, shapes))
    return kept[0]


@functools.lru_cache(_TRACES_KEPT)
def _room_for_trace(*key: Hashable) -> list[Traced]:
    """A cache of `_trace` itself would hold the function, and with it a fit's rows."""
    return []


def _trace(function: Callable[..., Any], shapes: tuple[Any, ...]) -> Traced:
    closed, returned = traced_afresh(function, *shapes)
    jaxpr, constants = without_raising(closed.jaxpr), tuple(closed.consts)
    with jax.core.eval_context():
        results = jax.tree.structure(returned)
        description = _describe_jaxpr(jaxpr), results
    key = key_of(description)
    rules = object() if any(map(has_users_rule, equations(jaxpr))) else None
    return Traced(constants, Code(jaxpr, results, key, rules))
