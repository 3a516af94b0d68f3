"""Running scenarios in new processes: one with several CPU devices, or several that meet on the loopback address."""

import functools
import importlib
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SECONDS = 900  # only a hang takes this long
# Devices wait for each other on a busy machine, and compiling is most of the work.
_FLAGS = f"--xla_cpu_collective_call_terminate_timeout_seconds={_SECONDS} --xla_backend_optimization_level=0"


def start(scenario, folder, devices):
    """Start `scenario(folder)` in one process for each entry of `devices`, its number of CPU devices."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": _FLAGS, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    processes = []
    for rank, count in enumerate(devices):
        arguments = [scenario.__module__, scenario.__name__, folder, port, len(devices), rank]
        with open(folder / f"{rank}.log", "w") as log:
            command = [sys.executable, "-P", __file__, *map(str, arguments)]
            own = env | {"JAX_NUM_CPU_DEVICES": str(count)}
            processes.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
    return processes


def finish(processes, folder, killed=None):
    """Each process's results. If the process `killed` is to die, the others are ended once it has."""
    try:
        for process in processes if killed is None else [processes[killed]]:
            code = process.wait(_SECONDS)
            logs = "\n".join((folder / f"{rank}.log").read_text()[-4000:] for rank in range(len(processes)))
            assert code == (0 if killed is None else -9), logs
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [pickle.loads((folder / f"{rank}.results").read_bytes()) for rank in range(len(processes))]


def launch(scenario, folder, devices, killed=None):
    """Run a generator of (name, result) pairs, and return what each process yielded as a dict."""
    return finish(start(scenario, folder, devices), folder, killed)


def _main(module, name, folder, port, n_processes, rank):
    import jax
    from jaxlib import _jax

    if int(n_processes) > 1:
        # JAX has no setting for the address of its CPU collectives, which would otherwise be the host name's.
        _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            int(n_processes),
            int(rank),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=_SECONDS,
        )
    results, path = {}, Path(folder) / f"{rank}.results"
    path.write_bytes(pickle.dumps(results))
    for key, value in getattr(importlib.import_module(module), name)(Path(folder)):
        results[key] = value
        path.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _main(*sys.argv[1:])
