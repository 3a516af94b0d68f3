"""Check every kernel on the device that is present, then time each stage and a full fit."""

import argparse
import contextlib
import sys
import textwrap
import traceback
from collections.abc import Sequence

import jax

from jaxboost import kernels
from jaxboost.devices import timings
from jaxboost.devices.checks import CHECKS

# A CUDA fault ends all work on a GPU, so those kernels come last.
_NAMES = {"cpu": ("xla", "cpu"), "gpu": ("xla", "cuda"), "tpu": ("tpu",)}
_CHECK_ROWS = {"cpu": 20_001, "gpu": 1_000_003}  # on a GPU, enough to fill every multiprocessor


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser(platform: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m jaxboost.devices", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    small, names = platform == "cpu", _NAMES.get(platform, ("xla",))
    parser.add_argument("--rows", type=_count, default=200_000 if small else 10_000_000, help="to time on")
    parser.add_argument("--columns", type=_count, default=28, help="to time on")
    parser.add_argument("--depth", type=int, choices=range(1, 17), default=8, metavar="1..16", help="of each tree")
    parser.add_argument("--trees", type=_count, default=20 if small else 100, help="in a fit")
    parser.add_argument("--kernels", nargs="+", choices=names, default=names, help="which to run")
    parser.add_argument("--only", choices=("checks", "timings"), help="leave out the other half")
    parser.add_argument("--profile", metavar="FOLDER", help="write a JAX profile of the fits there")
    return parser


def _passes(name: str, chosen: kernels.Kernels, n_rows: int) -> bool:
    passed = True
    for what, check in CHECKS.items():
        try:
            check(chosen, n_rows)
        except Exception:
            print(f"{name:5} {what:16} FAILED\n{textwrap.indent(traceback.format_exc(), '    ')}", flush=True)
            passed = False
        else:
            print(f"{name:5} {what:16} ok", flush=True)
    return passed


def _show_fit(name: str, fit: timings.Fit, n_trees: int) -> None:
    print(
        f"{name}: {fit.second / n_trees * 1e3:.2f} ms a round. Binning {fit.binning:.2f} s, "
        f"boosting {fit.second:.2f} s ({fit.first:.2f} s the first time). Training loss {fit.loss:.4f}. "
        f"A second fit {'is identical' if fit.repeats else 'DIFFERS'}.",
        flush=True,
    )


def _time(name: str, chosen: kernels.Kernels, task: timings.Task, profile: str | None) -> timings.Fit:
    for stage, seconds in timings.time_stages(chosen, task).items():
        print(f"{name:5} {stage:16} {seconds * 1e3:9.3f} ms", flush=True)
    with jax.profiler.trace(profile) if profile else contextlib.nullcontext():
        fit = timings.time_fit(name, task)
    _show_fit(f'kernels="{name}"', fit, task.n_trees)
    return fit


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if any kernels are missing, wrong, or give fits that do not repeat."""
    device = jax.local_devices()[0]
    options, failed = _parser(device.platform).parse_args(arguments), []
    print(f"jax {jax.__version__} on {device.device_kind}")
    task = peer = None
    if options.only != "checks":
        print(f"Timing {options.trees} trees of depth {options.depth} on {options.rows:,} x {options.columns}.")
        task = timings.make_task(options.rows, options.columns, options.depth, options.trees)
        if peer := timings.time_xgboost(task, device.platform == "gpu"):
            _show_fit(*peer, task.n_trees)
        else:
            print("XGBoost is not installed.")

    for name in options.kernels:
        print()
        try:
            chosen = kernels.select(name, device.platform)
        except ValueError as error:
            print(error)
            failed.append(name)
            continue
        if options.only != "timings" and not _passes(name, chosen, _CHECK_ROWS.get(device.platform, 100_003)):
            failed.append(name)
        elif task:
            fit = _time(name, chosen, task, options.profile)
            if peer:
                print(f"Boosting takes {fit.second / peer[1].second:.2f} times as long as with {peer[0]}.")
            if not fit.repeats:
                failed.append(name)
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nNothing failed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
