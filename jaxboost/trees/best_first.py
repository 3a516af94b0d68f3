"""Best-first growth, many leaves at a time.

Splitting one leaf at a time would cost a pass over the rows for each split. Instead, a draft tree splits every leaf
that may yet make the cut, while `Queue` keeps the order in which one-at-a-time growth would reach the draft's nodes.
Once the first L - 1 places are settled, `prune` drops the other splits. The result is exactly the best-first tree.

Nodes are numbered by birth: the root is 0, and split s makes 2s + 1 and 2s + 2. Split s also makes leaf s + 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxboost.kernels.interface import Structure

_UNBORN = 2**30


class Queue(NamedTuple):
    """The draft's searched nodes."""

    gain: Array  # (nodes,) of each node's best split
    place: Array  # (nodes,) when it would be split, counting from 0
    maker: Array  # (nodes,) the node whose split gave it its leaf number, or -1 for leaf 0
    split_node: Array  # (splits,) the node that each of the draft's splits divides, or -1


def empty_queue(n_leaves: int) -> Queue:
    n_nodes = 2 * n_leaves - 1
    return Queue(
        jnp.zeros(n_nodes, jnp.float32),
        jnp.full(n_nodes, _UNBORN, jnp.int32),
        jnp.full(n_nodes, -1, jnp.int32),
        jnp.full(n_leaves - 1, -1, jnp.int32),
    )


def _place_of(queue: Queue, node: Array) -> Array:
    return jnp.where(node < 0, -1, queue.place[node])


def enqueue(queue: Queue, node: Array, gain: Array, real: Array) -> Queue:
    """Add the `real` ones of these nodes. Each goes before the first node after its parent that it beats."""
    parent = jnp.where(node > 0, queue.split_node[(node - 1) // 2], -1)
    is_left_child = node % 2 == 1  # which keeps its parent's leaf number
    maker = jnp.where(is_left_child & (parent >= 0), queue.maker[parent], parent)
    number = _place_of(queue, maker)  # of two equal gains, the lower leaf number wins

    def beats(other_gain: Array, other_number: Array) -> Array:
        tied = (gain[:, None] == other_gain[None]) & (number[:, None] < other_number[None])
        return (gain[:, None] > other_gain[None]) | tied

    # Where each newcomer goes among the nodes that are already there: before the one at place `slot`.
    known, place = queue.place < _UNBORN, queue.place[None]
    after_parent = place > _place_of(queue, parent)[:, None]
    beaten = beats(queue.gain, _place_of(queue, queue.maker)) & after_parent
    first_beaten = jnp.where(beaten, place, _UNBORN).min(1)
    slot = jnp.minimum(first_beaten, known.sum(dtype=jnp.int32))

    # Every node then moves back by the number of newcomers that come before it.
    same_slot = slot[:, None] == slot[None]
    comes_before = (slot[:, None] < slot[None]) | (same_slot & beats(gain, number))
    own_place = slot + (comes_before & real[:, None]).sum(0, dtype=jnp.int32)
    pushed = queue.place + ((slot[:, None] <= place) & real[:, None]).sum(0, dtype=jnp.int32)
    index = jnp.where(real, node, len(known))
    return queue._replace(
        gain=queue.gain.at[index].set(gain, mode="drop"),
        place=jnp.where(known, pushed, _UNBORN).at[index].set(own_place, mode="drop"),
        maker=queue.maker.at[index].set(maker, mode="drop"),
    )


def candidates(queue: Queue, node: Array, ready: Array, n_splits: Array, width: int) -> tuple[Array, Array]:
    """The `width` earliest of the `ready` leaves, whose nodes are `node`, and whether to split each.

    A node's place can only get later, so one past the first `n_splits` is out for good. The earliest leaf is sure to
    be kept. Others are taken while the draft has room for all the splits that may still be needed if they are not.
    """
    negated, leaf = jax.lax.top_k(-jnp.where(ready, queue.place[node], _UNBORN), width)
    place = -negated
    n_still_needed = n_splits - place[0]  # the places before the earliest leaf's are settled
    n_spare = (queue.split_node < 0).sum() - n_still_needed
    return leaf, (place < n_splits) & (jnp.arange(width) <= n_spare)


def prune(queue: Queue, draft: Structure, n_splits: Array, n_leaves: int) -> tuple[Structure, Array]:
    """The draft's first `n_splits` places as a tree with room for `n_leaves`, and where each draft leaf goes."""
    divided = queue.split_node
    place = jnp.where(divided >= 0, queue.place[divided], _UNBORN)
    kept, split = place < n_splits, jnp.arange(len(divided), dtype=jnp.int32)
    unused_dropped = jnp.where(divided < 0, _UNBORN, divided)
    split_of = jnp.zeros_like(queue.place).at[unused_dropped].set(split, mode="drop")

    def draft_leaf(node: Array) -> Array:
        maker = queue.maker[node]
        return jnp.where(maker < 0, 0, split_of[maker] + 1)

    # A leaf made by a dropped split goes back into the leaf that it came from, which may itself go back.
    home = jnp.pad(jnp.where(kept, split + 1, draft_leaf(divided)), (1, 0))
    home = jax.lax.fori_loop(0, len(kept).bit_length(), lambda _, home: home[home], home)
    leaf = jnp.pad(place + 1, (1, 0))[home]

    sides = 2 * split[:, None] + jnp.array([[1, 2]], jnp.int32)
    inner = (queue.place[sides] < n_splits) & (queue.gain[sides] > 0)
    children = jnp.where(inner, queue.place[sides], ~leaf[draft_leaf(sides)])

    def placed(values: Array, fill: int = 0) -> Array:
        unused = jnp.full((n_leaves - 1, *values.shape[1:]), fill, values.dtype)
        return unused.at[jnp.where(kept, place, _UNBORN)].set(values, mode="drop")

    count = jnp.zeros(n_leaves, jnp.int32).at[leaf].add(draft.count)
    tree = Structure(placed(children, ~0), placed(draft.column), placed(draft.left_bins), placed(draft.gain), count)
    return tree, leaf
