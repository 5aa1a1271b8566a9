"""These tests need a GPU, and ci/gpu runs them."""

import pytest
import torch

pytest.register_assert_rewrite("conformance")

import hardware  # noqa: E402


@pytest.fixture(autouse=True)
def without_tf32():
    """NVIDIA's images switch it on, and its rounding would pass for a fault of ours."""
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def device():
    return hardware.device().reset()
