"""A mesh of CPU devices in one process gives the model that one device gives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import jaxboost as jb
from jaxboost.compiler.programs import program
from jaxboost.kernels import Kernels, select
from jaxboost.parallel.sharded import ShardedKernels
from jaxboost.training.run import Run, _rounds_inlined
from tests.compilations import compilations
from tests.training import cases, cluster


class Ranking(jb.GroupLoss):
    """Two scores a row: one ranks the group, and the other fits the target."""

    n_outputs: int = 2

    def __call__(self, raw, y, mask):
        shares = jax.nn.softmax(y, where=mask)
        ranking = jax.nn.logsumexp(raw[:, 0], where=mask) - (shares * raw[:, 0]).sum()
        return ranking + jnp.where(mask, (raw[:, 1] - y) ** 2, 0).sum() / 10

    def start(self, y, weight):
        return jnp.array([0.0, jnp.average(y, weights=weight)])


def fit_groups(**options):
    X, y, _ = cases.table(cases.N_TRAIN)
    group = np.random.default_rng(1).integers(101, size=len(y))  # each is scattered over the devices
    settings = cases.SETTINGS | {"n_estimators": 4, "max_leaves": 6, "leaf_solver": "newton"}
    return jb.fit(X, y, Ranking(), group=group, **settings, **options)


def fit_robust(**options):
    return cases.fit_robust(valid=slice(cases.N_TRAIN, None), **options)


def slopes(kernels):
    """The gradient of a function of every kernel that can be differentiated."""
    random = np.random.default_rng(2)
    leaf, values = random.integers(5, size=(1, 24)).astype(np.uint16), random.normal(size=(2, 5)).astype(np.float32)

    def function(values):
        rows = jnp.sin(kernels.leaf_values(values, leaf))
        return (kernels.leaf_sums(rows, leaf, 5) ** 2).sum() + (kernels.row_sums(rows[:, :22]) ** 3).sum()

    return jax.device_get(jax.jit(jax.value_and_grad(function))(values))


def final_loss_and_slope(data):
    def final_loss(rate, data):
        config = jb.Config(n_estimators=1, max_depth=1, reg_lambda=0, learning_rate=rate, leaf_solver="newton")
        return jb.boost(data, cases.Squared(), config).history["train"][-1]

    return jax.device_get(jax.jit(jax.value_and_grad(final_loss))(0.3, data))


def on_four_devices(folder):
    runs, begin_run = [], Run.__init__
    Run.__init__ = lambda run, *arguments: begin_run(run, *arguments) or runs.append(run)
    explicit = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    with jax.set_mesh(explicit), compilations() as compiled:
        yield "robust", cases.summary(fit_robust(mesh=explicit))
    run = runs[0]
    yield "compilations", compiled.count("jit(_rounds_inlined)")
    with jax.set_mesh(None):
        arguments = run.problem, run.carry, np.int32(1)
        yield "program", program(_rounds_inlined, *arguments, donate=(1,)).lower(*arguments).compile().as_text()
    yield "shards", [shard.data.shape for shard in run.carry.reading.scores.addressable_shards]

    auto = Mesh(np.array(jax.devices()[1:]), ("rows",), axis_types=(AxisType.Auto,))
    first = fit_groups(mesh=auto)
    yield "groups", cases.summary(first)
    yield "continued", cases.summary(fit_groups(mesh=auto, init_model=first))

    X, y, weight = cases.table()
    data = jb.Dataset(X, y, mesh=explicit)
    yield "start", jb.init(jb.Dataset(X, y, offset=weight, mesh=auto), lambda raw, y: (raw - y) ** 2).raw
    with jax.set_mesh(explicit):
        replaced = data.replace(sample_weight=weight).rows.weight
        yield "transformed", final_loss_and_slope(data)
    yield "replaced", (np.asarray(replaced), replaced.sharding == data.rows.weight.sharding)
    yield "slopes", slopes(ShardedKernels(select("auto", "cpu"), data.layout.mesh))
    yield "other mesh", cases.failure(jb.fit, data, mesh=auto)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return cluster.launch(on_four_devices, tmp_path_factory.mktemp("mesh"), devices=[4])[0]


def test_explicit_axes_with_weights_adapting_line_search_and_early_stopping(sharded):
    alone = fit_robust()
    assert 3 < alone.n_rounds < cases.SETTINGS["n_estimators"]
    cases.assert_same_model(sharded["robust"], cases.summary(alone), 1e-4)


def test_auto_axis_of_three_devices_with_groups_and_vector_outputs(sharded):
    alone = fit_groups()
    cases.assert_same_model(sharded["groups"], cases.summary(alone), 1e-4)
    cases.assert_same_model(sharded["continued"], cases.summary(fit_groups(init_model=alone)), 1e-4)


def test_a_round_exchanges_only_sums(sharded):
    (shard,) = set(sharded["shards"])
    assert len(sharded["shards"]) == 4 and 4 * shard[1] < 2 * (cases.N_TRAIN + cases.N_VALID)
    collective = r"= (.*) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    found = re.findall(collective, sharded["program"])
    assert {kind for _, kind in found} == {"all-reduce"}
    lengths = {int(length) for shapes, _ in found for length in re.findall(r"(?<=[\[,])\d+(?=[\],])", shapes)}
    assert max(lengths) == 256 < shard[1]


def test_rounds_are_compiled_once(sharded):
    assert sharded["compilations"] == 1


def test_sharded_kernels_have_the_reference_derivatives(sharded):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), sharded["slopes"], slopes(Kernels()))


def test_boost_works_under_jit_and_grad_whatever_mesh_is_set(sharded):
    # One round at rate r takes r (2 - r) of its tree's whole gain off the squared error.
    loss, slope = sharded["transformed"]
    gain = (np.mean(cases.table()[1] ** 2) - loss) / (0.3 * 1.7)
    assert gain > 1 and slope == pytest.approx(-2 * 0.7 * gain, rel=1e-3)


def test_the_start_is_searched_for_over_all_devices_with_their_offsets(sharded):
    _, y, offset = cases.table()
    np.testing.assert_allclose(sharded["start"], offset + np.mean(y - offset), atol=1e-4)


def test_replace_keeps_rows_on_their_devices(sharded):
    (weight, in_place), given = sharded["replaced"], cases.table()[2]
    np.testing.assert_allclose(weight[: len(given)], given / given.mean(), rtol=1e-6)
    assert in_place and not weight[len(given) :].any()


def test_a_wrong_mesh_is_refused(sharded):
    assert "Give the mesh to it" in sharded["other mesh"]
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh"):
        fit_robust(mesh=jax.devices())
