import set_env  # before any test imports TVM or Ultralytics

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
def asset():
    """`asset(name)` is its path. If it cannot be had the test is skipped, or fails under STRICT."""
    from d2py.book import assets

    def find(name):
        try:
            return assets.asset(name)
        except assets.MissingAssetError as error:
            (pytest.fail if assets.strict() else pytest.skip)(str(error))

    return find
