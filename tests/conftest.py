import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    # The tests keep their own compile cache, and leave the user's alone.
    os.environ["RETROPROP_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "compiled")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_works():
    """A shell starts background jobs with Ctrl-C ignored, and the tests that press it would never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
