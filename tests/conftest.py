import jax
import pytest

AS_USERS_COMPILE = {"devices", "kernels", "test_algorithms", "test_tracing"}  # folders and files


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests compile many programs and run each one briefly."""
    before = jax.config.read("jax_disable_most_optimizations")
    quick = AS_USERS_COMPILE.isdisjoint({request.path.parent.name, request.path.stem})
    jax.config.update("jax_disable_most_optimizations", quick)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
