"""Finding a start for several outputs, one output at a time.

Each output is kept where the loss still responds to it, and outputs that the loss treats alike are moved together and
then parted. Every stage proposes values along one line and then reads the loss there. So the loss is compiled once,
where a call in each stage would make a large one take a minute.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.objective.landscape import Landscape, Probe, best_guess

_LADDER = 2.0 ** np.arange(-36, 60)
_GRID = np.arange(1, 17) / 16
_SWEEPS = 4
_BEND = 0.05  # the share of the rows' slopes that must turn, over an output's `width`


class Found(NamedTuple):
    constant: Array
    faded: Array  # outputs whose effect on the loss fades away
    parted: Array  # whether any were twins
    width: Array  # for each output, a distance over which the loss begins to bend
    hessian: Array  # measured over those widths


class _State(NamedTuple):
    found: Found
    here: Probe  # at `found.constant`, as last read
    moving: Array  # the output whose turn it is, and its twins
    bracket: Array  # (2,) values of the moving outputs on either side of a minimum; NaN if none is sought
    retreat: Array  # (3,) for `_settle`: where to fall back to, the peak response, and the weak one if it fades


class _Line(NamedTuple):
    """Values to try in order, until the slope of the `moving` outputs has turned by `stop` of their sensitivity."""

    values: Array
    wanted: Array | bool
    direction: Array | float = 0.0
    stop: float = np.inf


class _Read(NamedTuple):
    values: Array
    probes: Probe
    last: Array  # the place of the last that was tried


def _at(probes: Probe, place: Array | int) -> Probe:
    return jax.tree.map(lambda values: values[place], probes)


def _moved(state: _State, value: Array) -> Array:
    return jnp.where(state.moving, value, state.found.constant)


def _go(state: _State, value: Array) -> _State:
    return state._replace(found=state.found._replace(constant=_moved(state, value)))


def _twins(probe: Probe, k: Array) -> Array:
    gaps = jnp.abs(probe.signature - probe.signature[k]) + jnp.abs(probe.sensitivity - probe.sensitivity[k])
    return ~(gaps > 1e-5 * probe.sensitivity[k])


class _Turn:
    """The stages of output k's turn, as pairs: what to try, and what to make of it."""

    def __init__(self, land: Landscape, k: Array) -> None:
        self.land, self.k = land, k
        self.stages: list[tuple[Callable[[_State], _Line], Callable[[_State, _Read], _State]]] = [
            (self._origin, self._look),
            (self._guesses, self._jump),
            (self._ladder, self._walk),
            (self._grid, self._narrow),
            (self._grid, self._settle),
            (self._origin, self._stay),
            (self._outward, self._measure),
            (self._origin, self._part),
        ]

    def _value(self, state: _State) -> Array:
        return state.found.constant[self.k]

    def _origin(self, state: _State) -> _Line:
        return _Line(self._value(state)[None], True)

    def _stay(self, state: _State, read: _Read) -> _State:
        return state._replace(here=_at(read.probes, 0))

    def _look(self, state: _State, read: _Read) -> _State:
        return self._stay(state, read)._replace(moving=_twins(_at(read.probes, 0), self.k))

    def _guesses(self, state: _State) -> _Line:
        here = state.here
        stuck = ~jnp.isfinite(here.value + here.slope[self.k]) | (here.responding[self.k] < 0.5)
        return _Line(jnp.concatenate([self._value(state)[None], self.land.guesses(self.k)]), stuck)

    def _jump(self, state: _State, read: _Read) -> _State:
        size = len(self._guesses(state).values)
        best = best_guess(read.values[:size], jax.tree.map(lambda values: values[:size], read.probes), self.k)
        return _go(state, read.values[best])._replace(here=_at(read.probes, best))

    def _ladder(self, state: _State) -> _Line:
        slope, direction = state.here.slope[self.k], -jnp.sign(state.here.slope[self.k])
        values = self._value(state) + direction * _LADDER.astype(slope.dtype)
        return _Line(values, jnp.abs(slope) > 0.01 * state.here.sensitivity[self.k], direction, 0.0)

    def _response(self, state: _State, values: Array, probes: Probe) -> Array:
        """How much the rows' losses change if the output changes by its own size."""
        size = jnp.maximum(jnp.abs(values), jnp.abs(values - self._value(state)))
        return size * probes.sensitivity[..., self.k] / probes.spread

    def _walk(self, state: _State, read: _Read) -> _State:
        before = jnp.arange(len(read.values)) < read.last
        response = jnp.where(before, self._response(state, read.values, read.probes), 0)
        peak = jax.lax.cummax(response)
        weak, halved = jnp.argmax(response < 0.2 * peak), jnp.argmax(response < 0.5 * peak)
        retreat = read.values[jnp.maximum(halved - 1, 0)], peak[weak], jnp.where(before[weak], response[weak], jnp.inf)
        low = jnp.where(read.last > 0, read.values[read.last - 1], self._value(state))
        return state._replace(bracket=jnp.stack([low, read.values[read.last]]), retreat=jnp.stack(retreat))

    def _grid(self, state: _State) -> _Line:
        low, high = state.bracket
        return _Line(low + (high - low) * _GRID.astype(low.dtype), jnp.isfinite(low), jnp.sign(high - low), 0.0)

    def _narrow(self, state: _State, read: _Read) -> _State:
        low = jnp.where(read.last > 0, read.values[read.last - 1], state.bracket[0])
        return state._replace(bracket=jnp.stack([low, read.values[read.last]]))

    def _settle(self, state: _State, read: _Read) -> _State:
        """Where the response fades, a minimum is real only if it has not died away there, nor come back as rounding
        noise, as when a Student's degrees of freedom run off to infinity."""
        place, (retreat, peak, weak) = jnp.maximum(read.last - 1, 0), state.retreat
        final = self._response(state, read.values[place], _at(read.probes, place))
        fades = jnp.isfinite(weak) & (peak > 0)
        saturates = (final < 0.1 * peak) | (fades & ~(final < weak))
        faded = jnp.where(state.moving, fades | saturates, state.found.faded)
        state = _go(state, jnp.where(saturates, retreat, self._narrow(state, read).bracket.mean()))
        return state._replace(found=state.found._replace(faded=faded), bracket=state.bracket * jnp.nan)

    def _outward(self, state: _State) -> _Line:
        return _Line(self._value(state) + _LADDER.astype(state.bracket.dtype), True, 1.0, _BEND)

    def _measure(self, state: _State, read: _Read) -> _State:
        found, there = state.found, _at(read.probes, read.last)
        width = read.values[read.last] - self._value(state)
        bends = (read.last < len(_LADDER) - 1) & jnp.isfinite(there.slope).all()
        hessian = found.hessian.at[self.k].set(jnp.where(bends, (there.slope - state.here.slope) / width, 0))
        return state._replace(found=found._replace(width=found.width.at[self.k].set(width * bends), hessian=hessian))

    def _part(self, state: _State, read: _Read) -> _State:
        """Shift twins, such as a mixture's components, apart."""
        found, index = state.found, jnp.arange(len(state.moving))
        twins = jax.vmap(_twins, (None, 0))(_at(read.probes, 0), index)
        rank, size = (twins & (index[None] < index[:, None])).sum(1), twins.sum(1)
        shift = ((rank - (size - 1) / 2) / size).astype(found.width.dtype) * found.width * (0.5 / _BEND)
        return state._replace(found=found._replace(constant=found.constant + shift, parted=found.parted | shift.any()))


def _program(n_outputs: int) -> np.ndarray:
    """The (stage, output) pairs in order."""
    descend = [(stage, k) for _ in range(_SWEEPS) for k in range(n_outputs) for stage in (0, 1, 2, 3, 3, 4)]
    measure = [(5, 0), *((6, k) for k in range(n_outputs)), (7, 0)]
    return np.array((descend + measure) * 2, np.int32)


def sweep(land: Landscape) -> Found:
    """Minimise over each output in turn, part any twins, and do both again."""
    n_outputs, dtype = len(land.offset), land.offset.dtype
    zeros, index = jnp.zeros(n_outputs, dtype), jnp.arange(n_outputs)
    size = max(len(_LADDER), 1 + jax.eval_shape(land.guesses, 0).size)
    blank = Probe(zeros[0], zeros[0], zeros, zeros, zeros, zeros)

    def padded(line: _Line) -> tuple[Array, ...]:
        values, count = jnp.pad(line.values, (0, size - len(line.values))), jnp.where(line.wanted, len(line.values), 0)
        return values, count.astype(jnp.int32), jnp.asarray(line.direction, dtype), jnp.asarray(line.stop, dtype)

    def advance(state: _State, instruction: Array) -> tuple[_State, None]:
        stage, k = instruction
        # A turn starts from 0 again if its output faded, or else each sweep would take that further out.
        afresh = (stage == 0) & state.found.faded[k]
        state = state._replace(moving=jnp.where((stage == 0) | (stage > 4), index == k, state.moving))
        state = _go(state, jnp.where(afresh, 0, state.found.constant))
        stages = _Turn(land, k).stages
        values, count, direction, stop = jax.lax.switch(stage, [lambda s, p=p: padded(p(s)) for p, _ in stages], state)

        def try_next(loop: tuple[Array, Probe, Array]) -> tuple[Array, Probe, Array]:
            place, probes, _ = loop
            probe = land.probe(_moved(state, values[place]))
            turned = ~(probe.slope[k] * direction < stop * probe.sensitivity[k]) & jnp.isfinite(stop)
            return place + 1, jax.tree.map(lambda a, b: a.at[place].set(b), probes, probe), turned

        probes = jax.tree.map(lambda a: jnp.zeros((size, *a.shape), dtype), blank)
        first = jnp.int32(0), probes, jnp.array(False)
        tried, probes, _ = jax.lax.while_loop(lambda loop: (loop[0] < count) & ~loop[2], try_next, first)
        readers = [*(reader for _, reader in stages), lambda state, _: state]
        return jax.lax.switch(
            jnp.where(tried > 0, stage, len(stages)), readers, state, _Read(values, probes, tried - 1)
        ), None

    found = Found(zeros, index < 0, jnp.array(False), zeros, jnp.zeros((n_outputs, n_outputs), dtype))
    state = _State(found, blank, index < 0, jnp.full(2, jnp.nan, dtype), jnp.zeros(3, dtype))
    return jax.lax.scan(advance, state, jnp.asarray(_program(n_outputs)))[0].found
