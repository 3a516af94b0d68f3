"""Check every kernel on the device that is present, then time fits, compiling and prediction beside XGBoost."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import sys
import textwrap
import traceback
from collections.abc import Iterator, Mapping, Sequence

import jax

from jaxboost import kernels
from jaxboost.devices import timings
from jaxboost.devices.checks import CHECKS
from jaxboost.devices.timings import Timing
from jaxboost.kernels.cuda import nvrtc

# A CUDA fault ends all work on a GPU, so those kernels come last.
_NAMES = {"cpu": ("xla", "cpu"), "gpu": ("xla", "cuda"), "tpu": ("tpu",)}
_CHECK_ROWS = {"cpu": 20_001, "gpu": 1_000_003}  # on a GPU, enough to fill every multiprocessor


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser(kind: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m jaxboost.devices", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    small, names = kind == "cpu", _NAMES.get(kind, ("xla",))
    parser.add_argument("--rows", type=_count, default=200_000 if small else 10_000_000, help="to time on")
    parser.add_argument("--columns", type=_count, default=28, help="to time on")
    parser.add_argument(
        "--depth", type=int, choices=range(1, 17), default=8, metavar="1..16", help="of the level-wise trees"
    )
    parser.add_argument("--trees", type=_count, default=20 if small else 100, help="in a fit")
    parser.add_argument("--kernels", nargs="+", choices=names, default=names, help="which to run")
    parser.add_argument("--only", choices=("checks", "timings"), help="leave out the other half")
    parser.add_argument("--profile", metavar="FOLDER", help="write a JAX profile of the fits there")
    return parser


def _describe(device: jax.Device) -> None:
    ours = next(iter(importlib.metadata.distributions(name="jaxboost-trees")), None)
    print(f"jaxboost {ours.version if ours else 'from source'}, jax {jax.__version__}, ", end="")
    print(f"Python {platform.python_version()}, {platform.system()} on {os.cpu_count()} {platform.machine()} cores")
    details = [f"{jax.local_device_count()} x {device.device_kind}", " ".join(device.client.platform_version.split())]
    if kernels.cuda.is_nvidia(device):
        details += [f"compute capability {device.compute_capability}", f"NVRTC {nvrtc.version() or 'missing'}"]
    print(", ".join(details))
    if flags := os.environ.get("XLA_FLAGS"):
        print(f"XLA_FLAGS={flags}")


@contextlib.contextmanager
def _reported(what: str, failed: list[str]) -> Iterator[None]:
    """A scope whose failure is printed and added to `failed`, so that the rest of the report still comes."""
    try:
        yield
    except Exception:
        print(f"{what}: FAILED\n{textwrap.indent(traceback.format_exc(), '    ')}", flush=True)
        failed.append(what)


def _failed_checks(name: str, chosen: kernels.Kernels, n_rows: int) -> list[str]:
    failed: list[str] = []
    for what, check in CHECKS.items():
        with _reported(f"{name} {what}", failed):
            check(chosen, n_rows)
    print(f"{len(CHECKS) - len(failed)} of {len(CHECKS)} checks passed on {n_rows:,} rows.", flush=True)
    return failed


def _time_peer(task: timings.Task, on_gpu: bool) -> dict[str, Timing]:
    if importlib.util.find_spec("xgboost") is None:
        print("XGBoost is not installed.")
        return {}
    import xgboost

    device = "cuda" if on_gpu and xgboost.build_info()["USE_CUDA"] else "cpu"
    print(f"XGBoost {xgboost.__version__} fits on the {'GPU' if device == 'cuda' else 'CPU'}.", flush=True)
    with _reported("XGBoost", []):
        return {each.name: each for each in timings.time_xgboost(xgboost, device, task)}
    return {}


def _line(ours: Timing, theirs: Timing | None) -> str:
    line = f"{ours.name:32}{ours.seconds * 1e3:12.3f}"
    if theirs:
        has_ratio = not ours.name.startswith("compiling")  # where XGBoost has only noise
        line += f"{theirs.seconds * 1e3:12.3f}" + f"{ours.seconds / theirs.seconds:7.2f}" * has_ratio
    losses = [f"{each.loss:.4f}" for each in (ours, theirs) if each and each.loss is not None]
    return f"{line:63}  {' '.join(losses)}{'' if ours.repeats else '  A second fit DIFFERS.'}".rstrip()


def _time(name: str, task: timings.Task, peer: Mapping[str, Timing]) -> list[str]:
    """Returns the fits that do not repeat."""
    print(f"{'milliseconds':32}{'jaxboost':>12}{'XGBoost':>12}{'ratio':>7}  training losses")
    failed = []
    for timing in timings.time_jaxboost(name, task):
        print(_line(timing, peer.get(timing.name)), flush=True)
        failed += [] if timing.repeats else [f"{name} {timing.name}"]
    return failed


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if any kernels are missing, wrong, or give fits that do not repeat."""
    device = jax.local_devices()[0]
    options = _parser(device.platform).parse_args(arguments)
    failed: list[str] = []
    print("```")
    _describe(device)
    task, peer = None, {}
    if options.only != "checks":
        print(f"Timing {options.trees} trees on {options.rows:,} x {options.columns}.", flush=True)
        task = timings.make_task(options.rows, options.columns, options.depth, options.trees)
        peer = _time_peer(task, device.platform == "gpu")

    for name in options.kernels:
        print(f'\nkernels="{name}"', flush=True)
        with _reported(name, failed):
            chosen, n_rows = kernels.select(name, device.platform), _CHECK_ROWS.get(device.platform, 100_003)
            wrong = [] if options.only == "timings" else _failed_checks(name, chosen, n_rows)
            failed += wrong
            if task and not wrong:
                with jax.profiler.trace(options.profile) if options.profile else contextlib.nullcontext():
                    failed += _time(name, task, peer)
    print(f"\nFAILED: {'; '.join(failed)}" if failed else "\nNothing failed.", "```", sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
