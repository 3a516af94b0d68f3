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

    def grown(kernels, depth):
        plan, seeds = jb.init(data, loss, jb.Config(max_depth=depth)).setup.plan, jnp.zeros(1, jnp.uint32)
        growth = Growth(gradient[None, None], curvature[None], active, None, plan.groups, plan.grow, seeds)
        compiled, shape = jax.jit(grow), kernels.tree_shape(2**depth, depth)
        return (
            measure.seconds(lambda: jax.block_until_ready(compiled(kernels, data.rows.table, growth, shape)), 6) * 1e3
        )

    stump, tree = grown(CpuKernels(), 1), grown(CpuKernels(), 6)
    stages = {
        "One pass: fixed point, the root's histogram, and labelling rows": stump,
        "The other five levels": tree - stump,
        "The loss in XLA: derivatives, leaf sums, the safety check, the update and the history": whole - tree,
        "A whole round": whole,
        "Binning, once for a fit": measure.seconds(lambda: jb.Dataset(X, y), 2) * 1e3,
        'The same tree with `kernels="xla"`': grown(Kernels(), 6),
    }
    print("| Stage | ms | In one-pass times |\n|---|---|---|")
    for stage, time in stages.items():
        print(f"| {stage} | {time:.1f} | {time / stump:.1f} |")
