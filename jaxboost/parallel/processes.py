"""The processes that share a mesh, and how their hosts talk: through the devices' own collectives."""

import contextlib
import functools
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")
_AXIS = "processes"
_SHORT, _LONG = 2**9, 2**22  # bytes in a message. With only two sizes, little is compiled.
_interrupted = threading.Event()  # a Ctrl-C is being held back


@dataclass(frozen=True)
class Processes:
    """One device of each process. All must call the same methods in the same order; alone, they do nothing."""

    devices: tuple[jax.Device, ...] = ()

    @classmethod
    def of(cls, mesh: Mesh | None) -> "Processes":
        """The processes that have devices in `mesh`, in the order of their numbers."""
        by_process = {} if mesh is None else {device.process_index: device for device in mesh.devices.flat}
        return cls(tuple(by_process[process] for process in sorted(by_process)))

    @property
    def size(self) -> int:
        return max(len(self.devices), 1)

    @property
    def rank(self) -> int:
        """This process's place among them."""
        return self.rank_of(jax.process_index()) if self.size > 1 else 0

    def rank_of(self, process_index: int) -> int:
        return [device.process_index for device in self.devices].index(process_index)

    def share(self, value: T) -> list[T]:
        """Every process's `value`."""
        if self.size == 1:
            return [value]
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        message = np.frombuffer(len(content).to_bytes(8, "little") + content, np.uint8)
        gather = _collective(self, None)
        pieces = [self._call(gather, message, _SHORT)]
        lengths = [8 + int.from_bytes(start[:8].tobytes(), "little") for start in pieces[0]]
        pieces += [self._call(gather, message[first:], _LONG) for first in range(_SHORT, max(lengths), _LONG)]
        messages = (np.concatenate([piece[rank] for piece in pieces])[8:end] for rank, end in enumerate(lengths))
        return [pickle.loads(each.data) for each in messages]

    def pass_on(self, message: np.ndarray, places: int) -> np.ndarray:
        """Send bytes to the process that is `places` further on, and return those from the one as far behind."""
        lengths, shift = self.share(len(message)), _collective(self, places)
        received = np.empty(lengths[(self.rank - places) % self.size], np.uint8)
        for first in range(0, max(lengths), _LONG):
            room = received[first : first + _LONG]
            room[:] = self._call(shift, message[first:], _LONG)[0, : len(room)]
        return received

    def agree(self, choices: Mapping[str, object]) -> None:
        """Refuse to go on unless each of the named `choices` is the same in every process."""
        first, *others = self.share(choices)
        for device, other in zip(self.devices[1:], others, strict=True):
            if different := [name for name in first if first[name] != other[name]]:
                raise ValueError(
                    f"Processes {self.devices[0].process_index} and {device.process_index} differ in their "
                    f"{different[0]}. Only the rows may differ from one process to another."
                )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raise in every process if the block fails in any, so that none is left waiting. It must not communicate."""
        try:
            yield
            if self.size > 1 and _interrupted.is_set():
                raise KeyboardInterrupt
        except (Exception, KeyboardInterrupt) as error:
            self.share((isinstance(error, KeyboardInterrupt), f"{type(error).__name__}: {error}"))
            raise
        failures: list[tuple[bool, str] | None] = self.share(None)
        for device, failure in zip(self.devices, failures, strict=False):
            if failure is not None:
                kind = KeyboardInterrupt if failure[0] else RuntimeError
                raise kind(f"Process {device.process_index} stopped with {failure[1]}")

    @contextlib.contextmanager
    def holding_interrupts(self) -> Iterator[None]:
        """Keep a first Ctrl-C for the end of the next `together` block, where it stops every process."""

        def hold(*_: object) -> None:
            _interrupted.set()
            signal.signal(signal.SIGINT, signal.default_int_handler)

        ours = threading.current_thread() is threading.main_thread()
        if self.size == 1 or not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, hold)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _interrupted.clear()

    def _call(self, collective: Callable[[Array], Array], message: np.ndarray, size: int) -> np.ndarray:
        padded = np.zeros((1, size), np.uint8)
        padded[0, : len(message)] = message[:size]
        sharding = NamedSharding(Mesh(np.array(self.devices), (_AXIS,)), PartitionSpec(_AXIS))
        with jax.core.eval_context(), jax.set_mesh(None):
            messages = jax.make_array_from_callback((self.size, size), sharding, lambda _: padded)
            return np.asarray(collective(messages).addressable_data(0))


@functools.cache
def _collective(processes: Processes, places: int | None) -> Callable[[Array], Array]:
    """A program that gives each process everyone's message, or else that of the one `places` behind it."""

    def exchange(message: Array) -> Array:
        if places is None:
            return jax.lax.all_gather(message, _AXIS, tiled=True)
        return jax.lax.ppermute(
            message, _AXIS, [(rank, (rank + places) % processes.size) for rank in range(processes.size)]
        )

    mesh, each = Mesh(np.array(processes.devices), (_AXIS,)), PartitionSpec(_AXIS)
    return jax.jit(jax.shard_map(exchange, mesh=mesh, in_specs=each, out_specs=each))
