"""Telling a researcher, in plain words, what is wrong with a loss."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost import kernels, limits
from jaxboost.compiler.tracing import run
from jaxboost.data.dataset import Dataset
from jaxboost.loss import GroupLoss, Loss, as_loss, learned_mask, loss_name
from jaxboost.objective.binding import bind, bind_hooks
from jaxboost.objective.derivatives import BatchObjective, Objective
from jaxboost.objective.probe import SEARCHED_OUTPUTS, Probe, Reading
from jaxboost.objective.screen import NO_GRADIENT, PADDING_COUNTS, Finding, read_trace, unused_outputs

_STEPS = (1e-6, 1e-4, 1e-2)  # of finite differences, in widths; the longest serves losses that round to float32
_NUDGED_ROWS = 12  # where rows are coupled, each finite difference moves one row
_AGREEMENT = 0.01


@dataclasses.dataclass(frozen=True, repr=False)
class LossReport:
    """What `check_loss` found. Print it to read it. It is true if there are no problems.

    Attributes:
        name: The loss's name.
        problems: Faults that would stop a fit or spoil its model, each with a `kind` and a `message`.
        notes: Things worth knowing that need not be faults.
    """

    name: str
    problems: tuple[Finding, ...]
    notes: tuple[Finding, ...] = ()

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        count = len(self.problems)
        lines = [f"The loss {self.name} has {count or 'no'} problem{'s' * (count != 1)}."]
        lines += [f"- It {finding.message}" for finding in self.problems]
        lines += [f"- Note: it {finding.message}" for finding in self.notes]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def check_loss(
    loss: Any, y: Any, *, n_outputs: int | None = None, sample_weight: Any = None, group: Any = None
) -> LossReport:
    """Try a loss on its targets, with no features and no training, and report what is wrong with it.

    It looks for values and gradients that are not finite, a gradient that disagrees with finite differences or is
    zero everywhere, no minimum, an unused output, an index past the outputs, and padding or weightless rows that count.

    Args:
        loss: A function of `(raw, y)`, or a `Loss`, `GroupLoss` or `BatchLoss`.
        y: The targets, as `fit` takes them.
        n_outputs: The number of scores for each row, if the loss does not say.
        sample_weight: Relative weights. Rows of weight zero are left out.
        group: Each row's group label, for a `GroupLoss`.

    Examples:
        >>> report = check_loss(lambda raw, y: -((raw - y) ** 2), np.arange(10.0))
        >>> [problem.kind for problem in report.problems]
        ['no minimum']
    """
    name = loss_name(loss) if isinstance(loss, Loss) else getattr(loss, "__name__", type(loss).__name__)
    X = np.zeros((_count_rows(y), 1), np.uint8)
    data = Dataset(X, y, sample_weight=sample_weight, group=group, drop_weightless=True)
    with jax.enable_x64(data.layout.dtype == np.float64), np.errstate(all="ignore"):
        try:
            loss, n_outputs = _prepared(as_loss(loss), data, n_outputs)
            objective, hooks = _bound(loss, data, n_outputs), bind_hooks(loss, data, n_outputs)
        except (TypeError, ValueError) as error:
            return LossReport(name, (Finding("unusable", f"cannot be used. {error}"),))
        problems = read_trace(loss, data.rows, n_outputs)
        if problems:
            return LossReport(name, tuple(problems))

        probe, rows = Probe(objective, data, n_outputs), data.rows
        start = (
            np.zeros(n_outputs)
            if hooks.start is None
            else run(_call, hooks.start, objective.parameters, rows.y, rows.weight)
        )
        centre, endless = probe.centre(np.nan_to_num(start))
        if hooks.adapt is not None:
            arguments = probe.padded(centre), rows.y, np.int32(0), np.uint32(0), rows.weight
            probe.objective = probe.objective.replace(
                parameters=run(_call, hooks.adapt, objective.parameters, *arguments)
            )
            centre, endless = probe.centre(centre)
        noise = np.random.default_rng(0).uniform(-2, 2, (n_outputs, data.n_rows))
        widths = probe.widths(centre, noise)
        at_start, nearby = probe.read(centre), probe.read(centre + widths * noise)

        problems, notes = [*_not_finite(probe, at_start, nearby)], []
        if not problems:  # the other checks would only repeat that
            precise = _in_float64(probe, loss)
            problems += [*_flat(probe, at_start, nearby), *_hooks_at_fault(probe, loss, nearby)]
            problems += [*_padding_counts(probe, loss, nearby), *_weightless_rows_count(probe, nearby)]
            with jax.enable_x64():
                problems += _unbounded(precise, nearby.raw, widths) or _one_sided(probe, endless, at_start, nearby)
                problems += [] if problems else _wrong_gradient(precise, nearby.raw, widths)
                notes += _wrong_at_zero(precise, widths)
            notes += _remarks(probe, at_start) if not problems else []
    return LossReport(name, tuple(problems), tuple(notes))


def _count_rows(y: Any) -> int:
    first = next(iter(y.values()), ()) if isinstance(y, dict) else y[0] if isinstance(y, tuple) and y else y
    if isinstance(first, dict | tuple) and first is not y:
        return _count_rows(first)
    sized = y if np.isscalar(first) else first
    if not hasattr(sized, "__len__") or not len(sized):
        raise ValueError(f"check_loss needs the targets y, with an entry for each row, not {y!r:.50}.")
    return len(sized)


def _prepared(loss: Loss, data: Dataset, n_outputs: int | None) -> tuple[Loss, int]:
    y = jax.tree.map(lambda values: np.asarray(values)[: data.n_rows], data.rows.y)
    loss = loss.prepare(y)
    loss.check(y)
    own = getattr(loss, "n_outputs", None)
    if own and n_outputs and own != n_outputs:
        raise ValueError(f"n_outputs is {n_outputs}, but it has {own} outputs.")
    limits.require("Outputs", own or n_outputs or 1, limits.MAX_OUTPUTS)
    return loss, int(own or n_outputs or 1)


def _bound(loss: Loss, data: Dataset, n_outputs: int) -> Objective:
    return bind(loss, data.rows, n_outputs, kernels.select("xla", data.layout.platform))


def _call(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


def _in_float64(probe: Probe, loss: Loss) -> Probe:
    """The same loss on the same rows, precise enough for finite differences."""

    def widened(values: Any) -> np.ndarray:
        return np.asarray(values, float if jnp.issubdtype(values.dtype, jnp.floating) else None)

    with jax.enable_x64():
        rows = probe.data.rows
        y, weight, parameters = jax.tree.map(widened, (rows.y, rows.weight, probe.objective.parameters))
        data = probe.data.with_rows(rows._replace(y=jax.device_put(y), weight=jax.device_put(weight)))
        return Probe(
            _bound(jax.tree.unflatten(jax.tree.structure(loss), parameters), data, probe.n_outputs),
            data,
            probe.n_outputs,
        )


def _where(probe: Probe, reading: Reading, bad: Any) -> str:
    return f"in {bad.sum():,} of {bad.size:,} rows, such as {probe.describe(reading.raw, int(bad.argmax()))}"


def _not_finite(probe: Probe, at_start: Reading, nearby: Reading) -> Iterator[Finding]:
    if probe.objective.couples_rows:  # equal scores have no spread, which only a power of two shows without rounding
        at_start = probe.read(np.sign(at_start.raw) * 2.0 ** np.round(np.log2(np.abs(at_start.raw))))
    if probe.objective.couples_rows and np.isfinite(nearby.terms).all() and not np.isfinite(at_start.terms).all():
        advice = "Add a little to any variance or norm of the scores that it divides by."
        yield Finding("not finite", f"is not finite when all scores are equal, as they are at the start. {advice}")
    elif (bad := ~np.isfinite(at_start.terms)).any():
        advice = "Look for a target outside its domain, as in log(0) or a division by 0."
        yield Finding("not finite", f"is not finite at any constant score, {_where(probe, at_start, bad)}. {advice}")
    elif (bad := ~np.isfinite(nearby.terms)).any():
        advice = "Trees can give any score: keep it in the loss's domain with a link, such as exp or softplus."
        yield Finding("not finite", f"is not finite near the best constant, {_where(probe, nearby, bad)}. {advice}")
    readings = [at_start, nearby]
    if isinstance(probe.y, np.ndarray) and probe.y.size == nearby.raw.size and not probe.objective.couples_rows:
        exact = probe.read(probe.y.T.reshape(nearby.raw.shape))
        # Only where the targets themselves are scores that fit: under a link, they may be far out of range.
        fits = np.isfinite(exact.terms).all() and (exact.terms <= at_start.terms).all()
        readings += [exact] if fits else []
    for reading in readings:
        if (bad := np.isfinite(reading.terms) & ~np.isfinite(reading.gradient).all(0)).any():
            yield Finding(
                "gradient not finite",
                f"has a finite value but a gradient that is not finite, {_where(probe, reading, bad)}. Both branches "
                "of a jnp.where are differentiated, so give the unused one a safe input, as in "
                "jnp.where(ok, f(jnp.where(ok, x, 1)), 0). A square root, norm or standard deviation has no gradient "
                "at 0, so add a little under the root.",
            )
            return


def _flat(probe: Probe, at_start: Reading, nearby: Reading) -> Iterator[Finding]:
    unused = np.flatnonzero(~at_start.gradient.any(1) & ~nearby.gradient.any(1))
    if len(unused) == probe.n_outputs:
        yield NO_GRADIENT
    elif len(unused):
        yield unused_outputs(unused.tolist(), probe.n_outputs)


def _unbounded(probe: Probe, raw: np.ndarray, widths: np.ndarray) -> list[Finding]:
    """Follow each output far out both ways. A loss that is bounded below must level off there."""
    here, coupled = probe.read(raw), probe.objective.couples_rows
    finite = [np.abs(values[np.isfinite(values)]).max(initial=0) for values in jax.tree.leaves(probe.y)]
    reach = 1 + float(max(finite)) + np.abs(raw).max() + widths.max()
    for k in range(min(probe.n_outputs, SEARCHED_OUTPUTS)):
        moved = np.arange(probe.n_outputs)[:, None] == k
        for direction in [moved * 1.0, moved * -1.0] + [moved * -np.sign(here.gradient)] * coupled:
            near, far, further = (probe.read(raw + reach * 32.0**i * direction).terms for i in (1, 2, 3))
            rounding = 1e-5 * np.abs(here.terms).mean() + 1e-6 * reach * np.abs(here.gradient[k]).mean()
            falls = (near < here.terms) & (near - far > rounding) & (far - further > (near - far) / 2)
            if (falls := falls | (further == -np.inf) & (near < here.terms)).any():
                score = f"raw[{k}]" if probe.n_outputs > 1 else "the score"
                way = "spreads out" if direction.shape[1] > 1 else "grows" if direction.sum() > 0 else "falls"
                rows = "" if coupled else f", {_where(probe, here, falls)}"
                advice = "Check its sign (a log-likelihood must be negated) and how the labels are coded."
                return [Finding("no minimum", f"has no minimum: it falls without end as {score} {way}{rows}. {advice}")]
    return []


def _one_sided(probe: Probe, endless: list[int], *readings: Reading) -> list[Finding]:
    for k in endless:
        signs = np.sign([reading.gradient[k] for reading in readings])
        if abs(signs.sum()) == signs.size:
            score = f"raw[{k}]" if probe.n_outputs > 1 else "the score"
            pull = f"every row pulls {score} {'down' if signs.sum() > 0 else 'up'}, wherever it is"
            return [Finding("no minimum", f"has no minimum: {pull}. Look for a missing term, or a class with no rows.")]
    return []


def _differences(probe: Probe, here: Reading, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much each row's loss, or the whole of a loss that couples rows, rises up to `here` and on past it."""
    before, after = here.terms - probe.read(here.raw - shift).terms, probe.read(here.raw + shift).terms - here.terms
    return (before.sum(), after.sum()) if probe.objective.couples_rows else (before, after)


def _wrong_gradient(probe: Probe, raw: np.ndarray, widths: np.ndarray) -> list[Finding]:
    here, n_rows = probe.read(raw), raw.shape[1]
    chosen = np.random.default_rng(0).permutation(n_rows)[:_NUDGED_ROWS]
    for k in range(min(probe.n_outputs, SEARCHED_OUTPUTS)):
        gradient, slopes = here.gradient[k], np.full((len(_STEPS), n_rows), np.nan)
        for rows in chosen if probe.objective.couples_rows else [slice(None)]:
            for slope, step in zip(slopes, np.multiply(_STEPS, widths[k]), strict=True):
                shift = np.zeros_like(raw)
                shift[k, rows] = step
                slope[rows] = sum(_differences(probe, here, shift)) / (2 * step)
        errors = np.fmin.reduce(np.abs(slopes - gradient))
        wrong = errors > _AGREEMENT * (np.abs(gradient) + _AGREEMENT * np.abs(gradient).mean())
        if wrong.sum() > 0.01 * np.isfinite(errors).sum():
            row, of = int(wrong.argmax()), f" for raw[{k}]" * (probe.n_outputs > 1)
            message = (
                f"has a gradient{of} that disagrees with finite differences in {wrong.sum():,} of the "
                f"{np.isfinite(errors).sum():,} rows tried: {gradient[row]:.4g} against {slopes[1, row]:.4g} in "
                f"{probe.describe(raw, row)}. Look for a stop_gradient or a wrong custom_jvp or custom_vjp."
            )
            return [Finding("wrong gradient", message)]
    return []


def _wrong_at_zero(probe: Probe, widths: np.ndarray) -> list[Finding]:
    """At a kink, any gradient between the slopes on its two sides is right."""
    if probe.n_outputs > 1 or probe.objective.couples_rows:
        return []
    here, step = probe.read(np.zeros((1, 1))), _STEPS[1] * widths
    slopes = np.array(_differences(probe, here, step)) / step
    slack = _AGREEMENT * (np.abs(slopes).max(0) + np.abs(slopes).mean())
    if not (wrong := (here.gradient[0] < slopes.min(0) - slack) | (here.gradient[0] > slopes.max(0) + slack)).any():
        return []
    message = (
        f"has the wrong gradient at a score of exactly 0, {_where(probe, here, wrong)}, as happens where max(x, 0) and "
        "abs(x) meet. Fitting steers clear of that score. jax.nn.softplus has no such fault."
    )
    return [Finding("wrong at zero", message)]


def _own_curvature(objective: Objective, raw: jax.Array) -> jax.Array:
    return objective.curvature(raw, jnp.uint32(0))


def _parameter_gradients(objective: Objective, raw: jax.Array) -> Any:
    return jax.grad(lambda values: objective.replace(parameters=values).total(raw), allow_int=True)(
        objective.parameters
    )


def _hooks_at_fault(probe: Probe, loss: Loss, nearby: Reading) -> Iterator[Finding]:
    raw, learned = probe.padded(nearby.raw), learned_mask(loss)
    if probe.objective.own_curvature is not None:
        curvature = np.asarray(run(_own_curvature, probe.objective, raw))[:, : probe.data.n_rows]
        if (bad := ~((curvature >= 0) & (curvature < np.inf)).all(0)).any():
            yield Finding("curvature", f"has a curvature that is negative or not finite, {_where(probe, nearby, bad)}.")
    gradients = run(_parameter_gradients, probe.objective, raw) if any(learned) else ()
    for (path, _), gradient, free in zip(jax.tree.leaves_with_path(loss), gradients, learned, strict=False):
        if free and not (np.isfinite(gradient).all() and np.any(gradient)):
            fault = "zero" if np.isfinite(gradient).all() else "not finite"
            field = jax.tree_util.keystr(path).removeprefix(".")
            yield Finding("learned field", f"cannot learn its field {field}, whose gradient is {fault}.")


def _padding_counts(probe: Probe, loss: Loss, nearby: Reading) -> Iterator[Finding]:
    """The same rows must give the same loss under any padding."""
    if not isinstance(loss, GroupLoss):
        return
    members = probe.data.rows.members
    wider: Any = tuple(np.pad(each, [(0, 0), (0, each.shape[1])], constant_values=-1) for each in members)
    data = probe.data.with_rows(probe.data.rows._replace(members=wider))
    objective = _bound(loss, data, probe.n_outputs).replace(parameters=probe.objective.parameters)
    if not _alike(Probe(objective, data, probe.n_outputs).read(nearby.raw).terms, nearby.terms):
        yield PADDING_COUNTS


def _weightless_rows_count(probe: Probe, nearby: Reading) -> Iterator[Finding]:
    if not isinstance(probe.objective, BatchObjective) or probe.data.n_rows < 4:
        return
    weight = np.array(probe.objective.weight)
    weight[::2] = 0
    moved = nearby.raw.copy()
    moved[:, ::2] = nearby.raw.max(1, keepdims=True)
    if not _alike(*(probe.read(raw, weight=weight).terms for raw in (nearby.raw, moved))):
        yield Finding(
            "weightless rows count",
            "depends on the scores of rows of weight zero, so held-out rows would leak into training. Weight every "
            "sum, mean and standard deviation.",
        )


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=1e-4, atol=1e-5 * np.abs(second).mean(), equal_nan=True)


def _remarks(probe: Probe, at_start: Reading) -> Iterator[Finding]:
    if probe.objective.straight and probe.objective.own_curvature is None:
        yield Finding("piecewise linear", "is piecewise linear, so its leaves are found by line search.")
    if (share := at_start.gradient.any(0).mean()) < 0.5:
        advice = "If it has a scale, that may be too small for the targets' units."
        yield Finding("mostly flat", f"has a gradient in only {share:.0%} of the rows at the best constant. {advice}")
