"""Where a round's time goes on the tall workload, and what the native tree kernel saves over plain XLA."""

import jax
import jax.numpy as jnp
import measure
import workloads

import jaxboost as jb
from jaxboost.kernels import CpuKernels, Kernels
from jaxboost.kernels.interface import Growth
from jaxboost.trees.grow import grow

if __name__ == "__main__":
    X, y = workloads.synthetic("binary", 1_000_000, 28)
    data, loss = jb.Dataset(X, y), workloads.plain_loss("binary")

    def fit(n_rounds):
        return measure.seconds(
            lambda: jb.fit(data, loss=loss, n_estimators=n_rounds, learning_rate=0.1, max_depth=6), 2
        )

    whole = (fit(45) - fit(5)) / 40 * 1e3
    active = data.rows.weight > 0
    gradient, curvature = (0.5 - data.rows.y) * active, 0.25 * active

    def trees(kernels, depth, count):
        """The time of one of `count` trees that are grown in one call."""
        copies = jnp.tile(gradient, (count, 1, 1)), jnp.tile(curvature, (count, 1))
        plan = jb.init(data, loss, jb.Config(max_depth=depth)).setup.plan
        seeds = jnp.arange(count, dtype=jnp.uint32)
        arguments = kernels, data.rows.table, Growth(*copies, active, None, plan.groups, plan.grow, seeds)
        compiled, shape = jax.jit(grow), kernels.tree_shape(2**depth, depth)
        return measure.seconds(lambda: jax.block_until_ready(compiled(*arguments, shape)), 3) / count * 1e3

    stump, tree = trees(CpuKernels(), 1, 8), trees(CpuKernels(), 6, 8)
    stages = {
        "One pass: fixed point, the root's histogram, and labelling rows": stump,
        "The other five levels": tree - stump,
        "The loss in XLA: derivatives, leaf sums, the safety check, the update and the history": whole - tree,
        "A whole round": whole,
        "Binning, once for a fit": measure.seconds(lambda: jb.Dataset(X, y), 2) * 1e3,
        'The same tree with `kernels="xla"`': trees(Kernels(), 6, 1),
    }
    print("| Stage | ms | In one-pass times |\n|---|---|---|")
    for stage, time in stages.items():
        print(f"| {stage} | {time:.1f} | {time / stump:.1f} |")
