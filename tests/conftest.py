import os
from pathlib import Path

import pytest
from hypothesis import settings

import alignloss

pytest.register_assert_rewrite(
    "best_paths", "conformance", "keras_cases", "output_layers", "torch_best_paths"
)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# For the processes that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("support"))])
)


@pytest.fixture(params=["cpu", "shim"])
def device(request):
    import devices

    return devices.Host() if request.param == "cpu" else devices.shim().reset()


@pytest.fixture
def set_threads():
    before = alignloss.get_num_threads()
    yield alignloss.set_num_threads
    alignloss.set_num_threads(before)
