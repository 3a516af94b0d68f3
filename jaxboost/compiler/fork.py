"""XLA's threads do not survive a fork, so a child that gave them work would wait for ever."""

import os
import threading

from jax._src import xla_bridge  # JAX has no public way to ask whether it has started, short of starting it


def _has_only_python_threads() -> bool:
    """Whether the system, if it tells, knows of no thread that Python did not start."""
    try:
        return len(os.listdir("/proc/self/task")) <= threading.active_count()
    except OSError:
        return False


# A fork before this import was not seen, but it shows: JAX has started, and has none of its threads.
_forked_from_jax = bool(xla_bridge._backends) and _has_only_python_threads()


def _note_fork() -> None:
    global _forked_from_jax
    _forked_from_jax = bool(xla_bridge._backends)  # read without its lock, which a thread that is gone may hold


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    """Whether this process is a fork of one that had started JAX, and so cannot run anything in XLA."""
    return _forked_from_jax


def refuse_if_forked(what: str) -> None:
    """Raise a RuntimeError, in place of a hang, if `what` needs XLA and this process cannot run it."""
    if _forked_from_jax:
        raise RuntimeError(
            f"{what} cannot run in a forked child of a process that has used JAX, whose threads a fork does not copy. "
            'Start workers with multiprocessing.get_context("spawn"), or fork before JAX is first used.'
        )
