"""One source, driven in two ways.

*From the host*, Python runs the loops, NumPy does the arithmetic on small arrays, and each pass over the rows is a
small compiled `piece`. Only the pieces that call a `Traced` depend on the loss, so an edit compiles little.

*Inlined*, the same functions are traced into one `program`, with `jax.numpy` and `lax` loops. That is how they run
under a transformation, on a mesh and on an accelerator.

Code that serves both takes its array functions from `xp` and its control flow from this module.
"""

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.stages import Wrapped

from jaxboost.compiler.tracing import Code, Key, Traced

P = ParamSpec("P")
T = TypeVar("T")

Small = Any  # a NumPy array on the host and a JAX array when inlined; no one type covers what both can do

_PROGRAMS_KEPT = 24
_LOSSES_KEPT = 64
# JAX keys compiled code on the flags that change tracing, but not on those that only change compiling.
_COMPILER_FLAGS = [name for name in jax.config.values if re.search("optimization|effort|fitting|xla_profile", name)]

# XLA's CPU compiler would store each array that a loop does not change, such as a mask, though reading it back costs
# more than making it. And a loss is a long chain of operations, which wider vectors get through sooner.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion", "xla_cpu_prefer_vector_width": 512}


class _Flags(NamedTuple):
    """What decides how a function is compiled."""

    of_jax: tuple[Hashable, ...]
    for_cpu: bool


# The compiler's flags while the host drives, and None otherwise.
_host: contextvars.ContextVar[_Flags | None] = contextvars.ContextVar("host", default=None)


def _compiler_flags() -> _Flags:
    values = jax.config.values
    takes_options = not is_transformed()  # only the outermost program can
    return _Flags(tuple(values[name] for name in _COMPILER_FLAGS), takes_options and jax.default_backend() == "cpu")


def is_transformed() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or another transformation."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


@contextlib.contextmanager
def _driven(flags: _Flags | None) -> Iterator[None]:
    token = _host.set(flags)
    try:
        yield
    finally:
        _host.reset(token)


@contextlib.contextmanager
def from_host() -> Iterator[None]:
    """A scope in which the host drives. As in XLA, arithmetic that overflows or is undefined gives no warning."""
    with _driven(_compiler_flags()), np.errstate(all="ignore"):
        yield


def inlined() -> contextlib.AbstractContextManager[None]:
    """A scope in which functions are traced, whoever is driving."""
    return _driven(None)


def on_host() -> bool:
    """Whether the host is driving, so that arrays can be read."""
    return _host.get() is not None


class _ArrayFunctions:
    def __getattr__(self, name: str) -> Any:
        return getattr(jnp if _host.get() is None else np, name)


xp = _ArrayFunctions()


def fetched(tree: T) -> T:
    """Arrays in the form that `xp` computes with."""
    if not on_host():
        return tree
    leaves, structure = jax.tree_util.default_registry.flatten(tree)  # a third of the time of `jax.tree.map`
    return structure.unflatten(map(np.asarray, leaves))


def placed(values: Small) -> jax.Array:
    """The reverse of `fetched`, for rows that `xp` has computed because that is done too seldom to repay compiling."""
    return jax.device_put(values) if on_host() else values


def held_fixed(tree: T) -> T:
    """`jax.lax.stop_gradient`. The host takes no derivatives."""
    return tree if on_host() else jax.lax.stop_gradient(tree)


def while_loop(goes_on: Callable[[T], Small], advance: Callable[[T], T], state: T) -> T:
    """`jax.lax.while_loop`."""
    if not on_host():
        return jax.lax.while_loop(goes_on, advance, state)
    while goes_on(state):
        state = advance(state)
    return state


def fold(advance: Callable[[Small, T], T], count: int, state: T) -> T:
    """`jax.lax.fori_loop` from 0."""
    if not on_host():
        return jax.lax.fori_loop(jnp.int32(0), count, advance, state) if count != 1 else advance(np.int32(0), state)
    for index in np.arange(count, dtype=np.int32):
        state = advance(index, state)
    return state


def each(function: Callable[[Small], T], count: int) -> list[T]:
    """`function` of 0, 1, ... `count` - 1. Inlined, it is compiled once."""
    indices = np.arange(count, dtype=np.int32)
    if on_host() or count == 1:
        return [function(index) for index in indices]
    stacked = jax.lax.map(function, indices)
    return [jax.tree.map(lambda values, i=index: values[i], stacked) for index in range(count)]


def stacked(function: Callable[[Small], T], count: int) -> T:
    """The results of `each`, which are small, with a first axis for the index."""
    if on_host():
        return jax.tree.map(lambda *results: np.stack(results), *each(function, count))
    return jax.lax.map(function, np.arange(count, dtype=np.int32))


def when(needed: Small, change: Callable[[T], T], state: T) -> T:
    """`change(state)` if it is `needed`, and else `state`."""
    if isinstance(needed, jax.Array):
        return jax.lax.cond(needed, change, lambda state: state, state)
    return change(state) if needed else state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Deferred:
    """A call that is yet to be made."""

    arguments: tuple[Any, ...]
    function: Callable[..., Any] = field(metadata={"static": True})
    keywords: tuple[tuple[str, Hashable], ...] = field(metadata={"static": True})


def _with_calls_made(tree: T) -> T:
    def is_deferred(node: object) -> bool:
        return isinstance(node, _Deferred)

    def result(node: Any) -> Any:
        return node.function(*_with_calls_made(node.arguments), **dict(node.keywords)) if is_deferred(node) else node

    return jax.tree.map(result, tree, is_leaf=is_deferred)


def _jit(function: Callable[..., Any], flags: _Flags, **options: Any) -> Wrapped:
    @functools.wraps(function)
    def fresh(*arguments: Any, **keywords: Any) -> Any:  # JAX holds compiled code for as long as this object lives
        with inlined():
            return function(*_with_calls_made(arguments), **keywords)

    return jax.jit(fresh, compiler_options=_CPU_OPTIONS if flags.for_cpu else None, **options)


def piece(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function that does not depend on the loss a program of its own when the host drives.

    Its keyword-only arguments are static.
    """
    code = function.__code__
    static = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    by_flags = functools.cache(lambda flags: _jit(function, flags, static_argnames=static))

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        flags = _host.get()
        return (function if flags is None else by_flags(flags))(*arguments, **keywords)

    return call


def deferred(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function part of the `piece` that is given its result, which spares the host a call.

    The host can do nothing else with that result. Keyword-only arguments are static.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if on_host():
            return cast(T, _Deferred(arguments, function, tuple(keywords.items())))
        return function(*arguments, **keywords)

    return call


@piece
def computed(result: T) -> T:
    """The result of a `deferred` function, by itself."""
    return result


@dataclass(frozen=True)
class _Evaluated:
    """Code that will be evaluated and not differentiated, so that its key says all."""

    key: Key
    code: Code = field(compare=False)


@functools.lru_cache(_LOSSES_KEPT)
def _applied(function: Callable[..., Any], traced: _Evaluated, flags: _Flags) -> Wrapped:
    def applied(constants: Any, *arguments: Any) -> Any:
        return function(Traced(constants, traced.code), *arguments)

    applied.__name__ = function.__name__
    return _jit(applied, flags)


def apply_traced(function: Callable[..., T], traced: Traced, *arguments: Any) -> T:
    """`function(traced, *arguments)`, which is a program of its own when the host drives."""
    flags = _host.get()
    if flags is None:
        return function(traced, *arguments)
    return _applied(function, _Evaluated(traced.code.key, traced.code), flags)(traced.constants, *arguments)


@functools.lru_cache(_PROGRAMS_KEPT)
def _program(function: Callable[..., Any], signature: Hashable, flags: _Flags, donate: tuple[int, ...]) -> Wrapped:
    return _jit(function, flags, donate_argnums=donate)


def program(function: Callable[..., Any], *examples: Any, donate: tuple[int, ...] = ()) -> Wrapped:
    """`function` inlined into one program, for arguments like `examples`. Only recent programs stay in memory."""
    leaves, structure = jax.tree.flatten(examples)
    return _program(function, (structure, tuple(map(np.shape, leaves))), _compiler_flags(), donate)


def run(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` as one program."""
    return cast(T, program(function, *arguments)(*arguments))
