import os

import pytest
from hypothesis import HealthCheck, settings

# Tests spend their time compiling, not running, so ask the compiler for less.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ["WANDB_MODE"] = "disabled"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def without_the_search_for_the_longest_context(request, monkeypatch):
    """Its compiling would double the time of each small sweep. A worker process still does it."""
    if "capacity" not in request.keywords and "run" in request.fixturenames:
        monkeypatch.setattr("tokattn.measure.capacity.longest_context", lambda point, bench: None)


@pytest.fixture
def run(tmp_path):
    """Runs an experiment through the Python API, into the test's own folder."""
    import tokattn

    def run(name, *overrides, folder="run", **arguments):
        return tokattn.run_experiment(name, [*overrides, f"hydra.run.dir={tmp_path / folder}"], **arguments)

    return run
