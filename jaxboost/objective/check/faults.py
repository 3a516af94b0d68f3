"""Telling a researcher, in plain words, what is wrong with a loss."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxboost.compiler.programs import from_host
from jaxboost.compiler.scopes import standard_promotion
from jaxboost.data.dataset import Dataset
from jaxboost.loss import GroupLoss, Loss, LossLike, loss_name
from jaxboost.objective.binding import prepared_loss
from jaxboost.objective.check.explorer import Explorer, scores_near
from jaxboost.objective.check.screen import NO_GRADIENT, PADDING_COUNTS, Finding, read_trace, unused_outputs
from jaxboost.objective.kinds import BATCH
from jaxboost.objective.learned import with_vector
from jaxboost.objective.seam import Reading
from jaxboost.objective.start.find import Start

_STEPS = (1e-6, 1e-4, 1e-2)  # of finite differences, in widths; the longest serves losses that round to float32
_NUDGED_ROWS = 12  # where rows are coupled, each finite difference moves one row
_AGREEMENT = 0.01
_SEARCHED_OUTPUTS = 16  # checks that take an output at a time stop after this many
_CHECK_THE_SIGN = "Check its sign (a log-likelihood must be negated) and how the labels are coded."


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
    loss: LossLike, y: Any, *, n_outputs: int | None = None, sample_weight: Any = None, group: Any = None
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
    with standard_promotion(), from_host():
        return _checked(name, loss, data, n_outputs)


def _checked(name: str, given: LossLike, data: Dataset, n_outputs: int | None) -> LossReport:
    with jax.enable_x64(data.layout.dtype == np.float64):
        try:
            loss, n_outputs = prepared_loss(given, data, n_outputs)
            explorer = Explorer(loss, data, n_outputs)
        except (TypeError, ValueError) as error:
            return LossReport(name, (Finding("unusable", f"cannot be used. {error}"),))
        if problems := read_trace(loss, data.rows, n_outputs):
            return LossReport(name, tuple(problems))

        start = explorer.find_start()
        if start.needs_precision and data.layout.dtype != np.float64:  # as in a fit
            return _checked(name, given, data.widened(), n_outputs)
        if start.is_unbounded:
            return LossReport(
                name, (Finding("no minimum", f"has no minimum: it falls without end. {_CHECK_THE_SIGN}"),)
            )
        noise = np.random.default_rng(0).uniform(-1, 1, (n_outputs, data.n_rows))
        at_start, nearby = explorer.read(scores_near(start, 0 * noise)), explorer.read(scores_near(start, noise))
        widths = np.abs(nearby.scores - at_start.scores).mean(1, keepdims=True)

        problems, notes = [*_not_finite(explorer, at_start, nearby)], []
        if not problems:  # the other checks would only repeat that
            problems += [*_flat(explorer, at_start, nearby), *_hooks_at_fault(explorer, loss, nearby)]
            problems += [*_padding_counts(explorer, loss, nearby), *_weightless_rows_count(explorer, nearby)]
            with jax.enable_x64():
                precise = explorer.on(data.widened())  # for finite differences
                problems += _unbounded(precise, nearby.scores, widths) or _one_sided(explorer, start, at_start, nearby)
                problems += [] if problems or start.geometry.jumps else _wrong_gradient(precise, nearby.scores, widths)
                notes += _wrong_at_zero(precise, widths)
            notes += _remarks(explorer, start, at_start) if not problems else []
    return LossReport(name, tuple(problems), tuple(notes))


def _count_rows(y: Any) -> int:
    first = next(iter(y.values()), ()) if isinstance(y, dict) else y[0] if isinstance(y, tuple) and y else y
    if isinstance(first, dict | tuple) and first is not y:
        return _count_rows(first)
    sized = y if np.isscalar(first) else first
    if not hasattr(sized, "__len__") or not len(sized):
        raise ValueError(f"check_loss needs the targets y, with an entry for each row, not {y!r:.50}.")
    return len(sized)


def _where(explorer: Explorer, reading: Reading, bad: Any) -> str:
    return f"in {bad.sum():,} of {bad.size:,} rows, such as {explorer.describe(reading.scores, int(bad.argmax()))}"


def _not_finite(explorer: Explorer, at_start: Reading, nearby: Reading) -> Iterator[Finding]:
    if (bad := ~np.isfinite(at_start.values)).any():
        advice = "Look for a target outside its domain, as in log(0) or a division by 0."
        yield Finding("not finite", f"is not finite at any constant score, {_where(explorer, at_start, bad)}. {advice}")
    elif (bad := ~np.isfinite(nearby.values)).any():
        advice = "Trees can give any score: keep it in the loss's domain with a link, such as exp or softplus."
        yield Finding("not finite", f"is not finite near the best constant, {_where(explorer, nearby, bad)}. {advice}")
    readings = [at_start, nearby]
    if (
        isinstance(explorer.y, np.ndarray)
        and explorer.y.size == nearby.scores.size
        and not explorer.objective.couples_rows
    ):
        exact = explorer.read(explorer.y.T.reshape(nearby.scores.shape))
        # Only where the targets themselves are scores that fit: under a link, they may be far out of range.
        fits = np.isfinite(exact.values).all() and (exact.values <= at_start.values).all()
        readings += [exact] if fits else []
    for reading in readings:
        if (bad := np.isfinite(reading.values) & ~np.isfinite(reading.gradient).all(0)).any():
            yield Finding(
                "gradient not finite",
                f"has a finite value but a gradient that is not finite, {_where(explorer, reading, bad)}. Both "
                "branches of a jnp.where are differentiated, so give the unused one a safe input, as in "
                "jnp.where(ok, f(jnp.where(ok, x, 1)), 0). A square root, norm or standard deviation has no gradient "
                "at 0, so add a little under the root.",
            )
            return


def _flat(explorer: Explorer, at_start: Reading, nearby: Reading) -> Iterator[Finding]:
    unused = np.flatnonzero(~at_start.gradient.any(1) & ~nearby.gradient.any(1))
    if len(unused) == explorer.n_outputs:
        yield NO_GRADIENT
    elif len(unused):
        yield unused_outputs(unused.tolist(), explorer.n_outputs)


def _unbounded(explorer: Explorer, raw: np.ndarray, widths: np.ndarray) -> list[Finding]:
    """Follow each output far out both ways. A loss that is bounded below must level off there."""
    here, coupled = explorer.read(raw), explorer.objective.couples_rows
    finite = [np.abs(values[np.isfinite(values)]).max(initial=0) for values in jax.tree.leaves(explorer.y)]
    reach = 1 + float(max(finite)) + np.abs(raw).max() + widths.max()
    for k in range(min(explorer.n_outputs, _SEARCHED_OUTPUTS)):
        moved = np.arange(explorer.n_outputs)[:, None] == k
        for direction in [moved * 1.0, moved * -1.0] + [moved * -np.sign(here.gradient)] * coupled:
            near, far, further = (explorer.read(raw + reach * 32.0**i * direction).values for i in (1, 2, 3))
            rounding = 1e-5 * np.abs(here.values).mean() + 1e-6 * reach * np.abs(here.gradient[k]).mean()
            falls = (near < here.values) & (near - far > rounding) & (far - further > (near - far) / 2)
            falls &= further < np.nanmin([here.values, near, far]) - (near - far) / 4  # as no ripple does
            if (falls := falls | (further == -np.inf) & (near < here.values)).any():
                score = f"raw[{k}]" if explorer.n_outputs > 1 else "the score"
                way = "spreads out" if direction.shape[1] > 1 else "grows" if direction.sum() > 0 else "falls"
                rows = "" if coupled else f", {_where(explorer, here, falls)}"
                advice = _CHECK_THE_SIGN
                return [Finding("no minimum", f"has no minimum: it falls without end as {score} {way}{rows}. {advice}")]
    return []


def _one_sided(explorer: Explorer, start: Start, *readings: Reading) -> list[Finding]:
    for k in np.flatnonzero(start.held):
        signs = np.sign([reading.gradient[k] for reading in readings])
        if abs(signs.sum()) == signs.size:
            score = f"raw[{k}]" if explorer.n_outputs > 1 else "the score"
            pull = f"every row pulls {score} {'down' if signs.sum() > 0 else 'up'}, wherever it is"
            return [Finding("no minimum", f"has no minimum: {pull}. Look for a missing term, or a class with no rows.")]
    return []


def _differences(explorer: Explorer, here: Reading, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much each row's loss, or the whole of a loss that couples rows, rises up to `here` and on past it."""
    before, after = (
        here.values - explorer.read(here.scores - shift).values,
        explorer.read(here.scores + shift).values - here.values,
    )
    return (before.sum(), after.sum()) if explorer.objective.couples_rows else (before, after)


def _wrong_gradient(explorer: Explorer, raw: np.ndarray, widths: np.ndarray) -> list[Finding]:
    here, n_rows = explorer.read(raw), raw.shape[1]
    chosen = np.random.default_rng(0).permutation(n_rows)[:_NUDGED_ROWS]
    for k in range(min(explorer.n_outputs, _SEARCHED_OUTPUTS)):
        gradient, slopes = here.gradient[k], np.full((len(_STEPS), n_rows), np.nan)
        for rows in chosen if explorer.objective.couples_rows else [slice(None)]:
            for slope, step in zip(slopes, np.multiply(_STEPS, widths[k]), strict=True):
                shift = np.zeros_like(raw)
                shift[k, rows] = step
                slope[rows] = sum(_differences(explorer, here, shift)) / (2 * step)
        errors = np.fmin.reduce(np.abs(slopes - gradient))
        wrong = errors > _AGREEMENT * (np.abs(gradient) + _AGREEMENT * np.abs(gradient).mean())
        if wrong.sum() > 0.01 * np.isfinite(errors).sum():
            row, of = int(wrong.argmax()), f" for raw[{k}]" * (explorer.n_outputs > 1)
            message = (
                f"has a gradient{of} that disagrees with finite differences in {wrong.sum():,} of the "
                f"{np.isfinite(errors).sum():,} rows tried: {gradient[row]:.4g} against {slopes[1, row]:.4g} in "
                f"{explorer.describe(raw, row)}. Look for a stop_gradient or a wrong custom_jvp or custom_vjp."
            )
            return [Finding("wrong gradient", message)]
    return []


def _wrong_at_zero(explorer: Explorer, widths: np.ndarray) -> list[Finding]:
    """At a kink, any gradient between the slopes on its two sides is right."""
    if explorer.n_outputs > 1 or explorer.objective.couples_rows:
        return []
    here, step = explorer.read(np.zeros((1, 1))), _STEPS[1] * widths
    slopes = np.array(_differences(explorer, here, step)) / step
    slack = _AGREEMENT * (np.abs(slopes).max(0) + np.abs(slopes).mean())
    if not (wrong := (here.gradient[0] < slopes.min(0) - slack) | (here.gradient[0] > slopes.max(0) + slack)).any():
        return []
    message = (
        f"has the wrong gradient at a score of exactly 0, {_where(explorer, here, wrong)}, as happens where "
        "max(x, 0) and abs(x) meet. Fitting steers clear of that score. jax.nn.softplus has no such fault."
    )
    return [Finding("wrong at zero", message)]


def _hooks_at_fault(explorer: Explorer, loss: Loss, nearby: Reading) -> Iterator[Finding]:
    scores, objective, learned = explorer.padded(nearby.scores), explorer.objective, explorer.hooks.learned
    if objective.own_curvature is not None:
        curvature = np.asarray(objective.given_curvature(objective.read(scores)))[..., : explorer.data.n_rows]
        curvature = curvature if curvature.ndim == 2 else np.diagonal(curvature).T
        if (bad := ~((curvature >= 0) & (curvature < np.inf)).all(0)).any():
            yield Finding(
                "curvature", f"has a curvature that is negative or not finite, {_where(explorer, nearby, bad)}."
            )
    if not any(learned):
        return
    gradients = with_vector(objective.parameters, learned, np.asarray(objective.learned_gradient(scores)[1]))
    for (path, _), gradient, free in zip(jax.tree.leaves_with_path(loss), gradients, learned, strict=True):
        is_finite = np.isfinite(np.asarray(gradient)).all()
        if free and not (is_finite and np.any(gradient)):
            fault = "zero" if is_finite else "not finite"
            field = jax.tree_util.keystr(path).removeprefix(".")
            yield Finding("learned field", f"cannot learn its field {field}, whose gradient is {fault}.")


def _padding_counts(explorer: Explorer, loss: Loss, nearby: Reading) -> Iterator[Finding]:
    """The same rows must give the same loss under any padding."""
    if not isinstance(loss, GroupLoss):
        return
    members = explorer.data.rows.members
    wider: Any = tuple(np.pad(each, [(0, 0), (0, each.shape[1])], constant_values=-1) for each in members)
    data = explorer.data.with_rows(explorer.data.rows._replace(members=wider))
    if not _alike(explorer.on(data).read(nearby.scores).values, nearby.values):
        yield PADDING_COUNTS


def _weightless_rows_count(explorer: Explorer, nearby: Reading) -> Iterator[Finding]:
    if explorer.objective.kind is not BATCH or explorer.data.n_rows < 4:
        return
    weight = np.array(explorer.objective.weight)
    weight[::2] = 0
    moved = nearby.scores.copy()
    moved[:, ::2] = nearby.scores.max(1, keepdims=True)
    if not _alike(*(explorer.read(raw, weight=weight).values for raw in (nearby.scores, moved))):
        yield Finding(
            "weightless rows count",
            "depends on the scores of rows of weight zero, so held-out rows would leak into training. Weight every "
            "sum, mean and standard deviation.",
        )


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=1e-4, atol=1e-5 * np.abs(second).mean(), equal_nan=True)


def _remarks(explorer: Explorer, start: Start, at_start: Reading) -> Iterator[Finding]:
    if not start.geometry.trusted.all():
        yield Finding(
            "searched", "is kinked, straight or concave in many rows, so its leaves are found by line search."
        )
    if start.geometry.jumps:
        yield Finding(
            "jumps", "has a value that jumps where rows change places, so its steps are judged by its slopes."
        )
    if start.domain is not None:
        edges = ", ".join(f"({low:g}, {high:g})" for low, high in start.domain.T)
        yield Finding("domain", f"will keep its scores in {edges}, by trees that work on a log or logit scale.")
    if (share := at_start.gradient.any(0).mean()) < 0.5:
        advice = "If it has a scale, that may be too small for the targets' units."
        yield Finding("mostly flat", f"has a gradient in only {share:.0%} of the rows at the best constant. {advice}")
