import set_env  # before any test imports TVM or Ultralytics

import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def all_cores():
    from d2py.runtime.threads import use_threads
    from d2py.utils.cores import usable_cores

    use_threads(len(usable_cores()))  # TVM's pool never grows past its first size
    return usable_cores()


@pytest.fixture(autouse=True, scope="module")
def own_cores(request, all_cores):
    """Workers that run side by side keep to their own cores, or their threads would wait on each
    other at every kernel. The tests of the kernels and of the runtime need all the cores."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker and hasattr(os, "sched_setaffinity"):
        share = all_cores[int(worker[2:]) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])]
        threaded = request.path.parent.name in ("cpu", "runtime")
        os.sched_setaffinity(0, all_cores if threaded else share or all_cores)


@pytest.fixture(scope="session")
def asset():
    """`asset(name)` is its path. If it cannot be had the test is skipped, or fails under STRICT."""
    from d2py.book import assets

    def find(name):
        try:
            return assets.asset(name)
        except assets.MissingAssetError as error:
            (pytest.fail if assets.strict() else pytest.skip)(str(error))

    return find
