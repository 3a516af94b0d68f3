"""Where a round's time goes on the tall workload, and what the native tree kernel saves over plain XLA."""

import jax
import jax.numpy as jnp
import measure
import numpy as np
import workloads

import jaxboost as jb
from jaxboost.boosting import rounds
from jaxboost.boosting.core import set_up
from jaxboost.kernels import CpuKernels, Kernels
from jaxboost.kernels.interface import Growth, TreeShape
from jaxboost.objective.curvature import safe_curvature
from jaxboost.training.run import Run
from jaxboost.trees.grow import grow

if __name__ == "__main__":
    X, y = workloads.synthetic("binary", 1_000_000, 28)
    data = jb.Dataset(X, y)
    config = jb.Config(n_estimators=100, learning_rate=0.1, max_depth=6)
    run = Run(set_up(data, workloads.plain_loss("binary"), config, {}), data)
    whole = measure.seconds(lambda: run.advance(20), 2) / 20 * 1e3
    problem, raw = run.problem, run.carry.raw
    objective = rounds.training_objective(problem, ())
    gradient = objective.gradient(raw)
    curvature = safe_curvature(objective, raw, gradient, np.uint32(0))[0]

    def trees(kernels, depth, count):
        """The time of one of `count` trees that are grown in one call."""
        copies = jnp.tile(gradient, (count, 1, 1)), jnp.tile(curvature, (count, 1))
        plan, seeds = problem.plan, jnp.arange(count, dtype=jnp.uint32)
        arguments = kernels, data.rows.table, Growth(*copies, objective.weight > 0, None, plan.groups, plan.grow, seeds)
        compiled, shape = jax.jit(grow), TreeShape(2**depth, depth, False)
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
