"""Pytrees that hold more than plain arrays: typed random keys, and modules with functions and settings inside."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef


def is_key(leaf: object) -> bool:
    """Whether this is a typed random key, which NumPy cannot hold."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_real(leaf: object) -> bool:
    """Whether this is a Python number or an array of floats."""
    return type(leaf) in (int, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating))


def plain(leaf: Any) -> Any:
    """A typed key's bits, and any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


@dataclass(frozen=True)
class _InModule:
    """The step of a path that leads to an array in a module."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True)
class Form:
    """How to make a pytree from its `plain` leaves."""

    structure: PyTreeDef
    generators: tuple[Any, ...]  # for each leaf that is a key, its generator, and None for the others
    in_module: tuple[bool, ...]

    @classmethod
    def of(cls, tree: object) -> "Form":
        named, structure = jax.tree.flatten_with_path(tree)
        generators = tuple(jax.random.key_impl(leaf) if is_key(leaf) else None for _, leaf in named)
        return cls(structure, generators, tuple(any(isinstance(step, _InModule) for step in path) for path, _ in named))

    def holding(self, leaves: Sequence[Any]) -> Any:
        pairs = zip(leaves, self.generators, strict=True)
        typed = [leaf if impl is None else jax.random.wrap_key_data(leaf, impl=impl) for leaf, impl in pairs]
        return jax.tree.unflatten(self.structure, typed)

    def holding_concrete(self, leaves: Sequence[Any]) -> Any:
        """With Python numbers and NumPy arrays, except in modules, which expect JAX's."""

        def concrete(leaf: np.ndarray, in_module: bool) -> Any:
            return jax.device_put(leaf) if in_module else leaf if leaf.ndim else leaf.item()

        return self.holding(list(map(concrete, map(np.asarray, leaves), self.in_module)))


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class _Module:
    """A callable pytree, such as an Equinox module, with only its arrays as leaves."""

    arrays: tuple[Array, ...]
    names: tuple[str, ...]  # of the arrays
    settings: tuple[Any, ...]  # its other leaves, and None in the arrays' places
    structure: PyTreeDef

    @classmethod
    def of(cls, module: object) -> "_Module":
        named, structure = jax.tree.flatten_with_path(module)
        settings = tuple(leaf if callable(leaf) or type(leaf) in (bool, int, float, str) else None for _, leaf in named)
        arrays = [each for each, setting in zip(named, settings, strict=True) if setting is None]
        names = tuple(jax.tree_util.keystr(path).removeprefix(".") for path, _ in arrays)
        return cls(tuple(leaf for _, leaf in arrays), names, settings, structure)

    def whole(self) -> Any:
        arrays = iter(self.arrays)
        return jax.tree.unflatten(self.structure, [next(arrays) if each is None else each for each in self.settings])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], tuple[Any, ...]]:
        keys = map(_InModule, self.names)
        return list(zip(keys, self.arrays, strict=True)), (self.names, self.settings, self.structure)

    @classmethod
    def tree_unflatten(cls, rest: tuple[Any, ...], arrays: Iterable[Array]) -> "_Module":
        return cls(tuple(arrays), *rest)


def arrays_only(tree: Any, is_opaque: Callable[[Any], bool]) -> Any:
    """`tree`, in which whatever is callable has only arrays for leaves. Nodes that are opaque are left as they are."""

    def wrapped(node: Any) -> Any:
        return _Module.of(node) if callable(node) and not is_opaque(node) else node

    return jax.tree.map(wrapped, tree, is_leaf=lambda node: callable(node) or is_opaque(node))


def with_settings(tree: Any, is_opaque: Callable[[Any], bool]) -> Any:
    """The inverse of `arrays_only`."""

    def unwrapped(node: Any) -> Any:
        return node.whole() if isinstance(node, _Module) else node

    return jax.tree.map(unwrapped, tree, is_leaf=lambda node: isinstance(node, _Module) or is_opaque(node))
