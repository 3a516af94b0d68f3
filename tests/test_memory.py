import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxboost.kernels.memory import explain_exhaustion, readable


def test_a_program_too_large_for_any_device_gives_its_size():
    program, arguments = jax.jit(lambda x: jnp.broadcast_to(x, (2**24, 2**24))), (jnp.float32(1),)
    with (
        pytest.raises(MemoryError, match=r"(?s)Training needs about 1\.0 PiB on each device.*mesh=.*XLA said"),
        explain_exhaustion("Training", arguments, program),
    ):
        program(*arguments).block_until_ready()


def test_donated_and_unread_arguments_count():
    program, arguments = jax.jit(lambda x, _: x + 1, donate_argnums=0), (jnp.zeros(2**18), jnp.zeros(2**19))
    with pytest.raises(MemoryError, match=r"about 3\.0 MiB"), explain_exhaustion("Training", arguments, program):
        program(*arguments)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")


def test_without_a_program_the_arrays_are_counted():
    arrays = {"bins": np.broadcast_to(np.uint8(0), (2**30, 2)), "y": np.broadcast_to(np.float32(0), 2**28), "no": None}
    with pytest.raises(MemoryError, match=r"at least 3\.0 GiB"), explain_exhaustion("This Dataset", arrays):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00GiB.")


def test_other_errors_pass_through():
    with pytest.raises(ValueError, match="unrelated"), explain_exhaustion("Training", ()):
        raise ValueError("unrelated")


def test_sizes_are_readable():
    assert [readable(n) for n in (0, 1023, 1536, 5 * 2**30)] == ["0 bytes", "1023 bytes", "1.5 KiB", "5.0 GiB"]
