"""Every test that the kernels get on the shim."""

import importlib

import pytest

pytest.importorskip("ml_dtypes")
settings = pytest.importorskip("hypothesis").settings
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for part in ("kernels", "cuda_kernels", "kernel_options", "accuracy", "input_indices"):
    name = f"test_{part}"
    pytest.register_assert_rewrite(name)
    tests = vars(importlib.import_module(name)).items()
    globals().update(item for item in tests if item[0].startswith("test_"))
