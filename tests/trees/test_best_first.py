"""Splitting many leaves at a time and pruning gives the tree that splitting one at a time does."""

import jax
import numpy as np
import pytest

from jaxboost.kernels.interface import Structure
from jaxboost.trees import best_first

N_LEAVES, WIDTH = 12, 4
enqueue = jax.jit(best_first.enqueue)
candidates = jax.jit(best_first.candidates, static_argnums=4)
prune = jax.jit(best_first.prune, static_argnums=3)


def one_at_a_time(gain):
    """The paths that are split, in order, and each leaf's path."""
    splits, leaves = [], [""]
    while len(leaves) < N_LEAVES and max(gains := [gain(path) for path in leaves]) > 0:
        best = int(np.argmax(gains))
        splits.append(leaves[best])
        leaves[best] += "L"
        leaves.append(splits[-1] + "R")
    return splits, leaves


def draft(gain, size):
    """The queue, the paths that are split, each leaf's path, and the number of passes."""
    queue, paths, splits, nodes, newborn, n_passes = best_first.empty_queue(size), [""], [], [0], [0], 0
    while newborn:
        padded = np.resize(np.int32(newborn), 2 * WIDTH)
        gains = np.float32([gain(paths[node]) for node in padded])
        queue, n_passes = enqueue(queue, padded, gains, np.arange(2 * WIDTH) < len(newborn)), n_passes + 1
        ready = np.array([gain(paths[node]) > 0 for node in nodes] + [False] * (size - len(nodes)))
        chosen, real = map(np.asarray, candidates(queue, np.resize(np.int32(nodes), size), ready, N_LEAVES - 1, WIDTH))
        newborn, split_node = [], np.array(queue.split_node)
        for leaf in chosen[real]:
            split_node[len(splits)] = nodes[leaf]
            splits.append(paths[nodes[leaf]])
            newborn += [len(paths), len(paths) + 1]
            paths += [splits[-1] + "L", splits[-1] + "R"]
            nodes[leaf] = newborn[-2]
            nodes.append(newborn[-1])
        queue = queue._replace(split_node=split_node)
    return queue, splits, [paths[node] for node in nodes], n_passes


GAINS = {
    "random": lambda rng, path: rng.random(),
    "tied": lambda rng, path: rng.integers(0, 4) if path else 1,
    "equal": lambda rng, path: 1,
    "rising": lambda rng, path: len(path) + rng.random(),  # the worst case: all that is done ahead is wasted
    "falling": lambda rng, path: rng.uniform(1, 2) / 2 ** len(path),
}


@pytest.mark.parametrize("size", [N_LEAVES, 2 * N_LEAVES])
@pytest.mark.parametrize("kind", GAINS)
def test_the_pruned_draft_is_the_best_first_tree(kind, size):
    for seed in range(25):

        def gain(path, seed=seed):
            return np.float32(GAINS[kind](np.random.default_rng([seed, *path.encode()]), path))

        splits, leaves = one_at_a_time(gain)
        queue, draft_splits, draft_leaves, n_passes = draft(gain, size)
        labels, count = np.arange(size - 1, dtype=np.int32), np.int32(np.arange(size) < len(draft_leaves))
        tree, leaf = jax.device_get(
            prune(queue, Structure(None, labels, labels, labels, count), N_LEAVES - 1, N_LEAVES)
        )

        assert [draft_splits[label] for label in tree.column[: len(splits)]] == splits
        number = {path: i for i, path in enumerate(splits)} | {path: ~i for i, path in enumerate(leaves)}
        unused = [[~0, ~0]] * (N_LEAVES - 1 - len(splits))
        assert tree.children.tolist() == [[number[path + "L"], number[path + "R"]] for path in splits] + unused
        assert all(path.startswith(leaves[final]) for path, final in zip(draft_leaves, leaf, strict=False))
        assert tree.count.tolist() == np.bincount(leaf[: len(draft_leaves)], minlength=N_LEAVES).tolist()
        assert n_passes <= (6 if kind == "falling" and size > N_LEAVES else N_LEAVES)
