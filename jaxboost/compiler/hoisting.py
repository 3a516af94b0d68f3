"""Sparing a trace work: what it repeats, and what follows from arguments that never change, such as their order."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxboost.compiler.jaxprs import bind, interpret
from jaxboost.compiler.programs import inlined, run
from jaxboost.compiler.tracing import Code, Traced, describe, key_of

_COSTLY = ("sort", "top_k", "scan", "while", "cond")  # `searchsorted` is a loop, and a native sort a branch
_LARGEST = 4  # times the largest fixed argument; a greater result, such as a mask of all pairs, is not kept
_TRACES_KEPT = 16
# In JAX 0.12 these differ between equal scans, if one has been differentiated. The results' shapes say as much as they.
_HISTORY = ("ft_in", "ft_out")


def without_repeats(traced: Traced) -> Traced:
    """`traced`, in which equal operations on equal arrays are made once. XLA does not merge loops in this way."""
    literals, code = _merged(traced.code)
    return Traced((*literals, *traced.constants), code)


def hoisted(traced: Traced, fixed: Mapping[int, Array]) -> Traced:
    """`traced`, for calls whose flattened arguments are `fixed` at these positions. It takes the same arguments."""
    flat = without_repeats(traced)
    if (halves := _split(flat.code, tuple(fixed))) is None:
        return traced
    kept = run(Traced.__call__, Traced(flat.constants, halves.early), *fixed.values())
    return Traced((*flat.constants, *kept), halves.late)


def _derived(code: Code, how: Hashable, jaxpr: Jaxpr) -> Code:
    return dataclasses.replace(code, jaxpr=jaxpr, key=key_of((how, code.key.description)))


@functools.lru_cache(_TRACES_KEPT)
def _merged(code: Code) -> tuple[tuple[Array, ...], Code]:
    """The code with its calls inlined. Before its own constants it has those of the calls, which are returned too."""
    whole, count = code.jaxpr, len(code.jaxpr.constvars)
    made: dict[Hashable, tuple[tuple[Any, ...], list[Any]]] = {}

    def once(equation: JaxprEqn, *inputs: Any) -> list[Any]:
        named = tuple(id(each) if isinstance(each, Array) else describe(np.asarray(each)) for each in inputs)
        parameters = {name: value for name, value in equation.params.items() if name not in _HISTORY}
        key = equation.primitive.name, describe(parameters), named, tuple(atom.aval for atom in equation.outvars)
        if key not in made or equation.effects:
            made[key] = inputs, bind(equation, *inputs)  # holding the inputs keeps their ids their own
        return made[key][1]

    def call(*arguments: Any) -> list[Any]:
        return interpret(ClosedJaxpr(whole, arguments[:count]), arguments[count:], once, lambda value: value)

    with inlined():
        flat = jax.make_jaxpr(call)(*(atom.aval for atom in [*whole.constvars, *whole.invars]))
    with jax.core.eval_context():
        literals = tuple(map(jax.device_put, flat.consts))
    jaxpr = flat.jaxpr
    jaxpr = jaxpr.replace(constvars=[*jaxpr.constvars, *jaxpr.invars[:count]], invars=jaxpr.invars[count:])
    return literals, _derived(code, "merged", jaxpr)


class _Halves(NamedTuple):
    early: Code  # takes the fixed arguments
    late: Code  # takes all the arguments, and has the results of `early` as its last constants


@functools.lru_cache(_TRACES_KEPT)
def _split(code: Code, positions: tuple[int, ...]) -> _Halves | None:
    """None if nothing costly follows from the fixed arguments alone."""
    jaxpr = code.jaxpr
    fixed = [jaxpr.invars[position] for position in positions]
    varying, from_fixed = set(jaxpr.invars) - set(fixed), set(fixed)
    most = _LARGEST * max(map(_size, fixed))

    early, late, is_costly = [], [], False
    for equation in jaxpr.eqns:
        inputs = {atom for atom in equation.invars if isinstance(atom, Var)}
        if inputs & varying or equation.effects or any(_size(atom) > most for atom in equation.outvars):
            varying.update(equation.outvars)
            late.append(equation)
            continue
        early.append(equation)
        if inputs & from_fixed:
            from_fixed.update(equation.outvars)
            is_costly |= equation.primitive.name in _COSTLY
        else:  # such as an array of zeros, which is quicker to make than to read
            late.append(equation)
    if not is_costly:
        return None

    computed = from_fixed - set(fixed)
    read = [*(atom for equation in late for atom in equation.invars), *jaxpr.outvars]
    kept = list(dict.fromkeys(atom for atom in read if isinstance(atom, Var) and atom in computed))
    first = _derived(code, ("early", positions), jaxpr.replace(invars=fixed, eqns=early, outvars=kept))
    rest = _derived(code, ("late", positions), jaxpr.replace(constvars=[*jaxpr.constvars, *kept], eqns=late))
    return _Halves(dataclasses.replace(first, results=jax.tree.structure([0] * len(kept))), rest)


def _size(atom: Var) -> int:
    return getattr(atom.aval, "size", 0)
