import hardware
import pytest

import stand_in_gpu
from torch_best_paths import *  # noqa: F403


@pytest.fixture
def place(monkeypatch):
    if hardware.IS_REHEARSAL:
        stand_in_gpu.all_but(monkeypatch)
    return hardware.TENSOR_DEVICE
