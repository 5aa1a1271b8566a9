"""Runs in every framework's environment."""

import pytest

from alignloss import _check
from alignloss._check import judge


@pytest.mark.parametrize("name", ["numpy", *_check.installed_frameworks()])
def test_the_check_passes_and_times_both_sides(name):
    first, *others = judge.judge_module(name, [])
    assert [row.device for row in others] == ["cpu linear_"] * (name == "torch")
    for row in (first, *others):
        assert row.result == "ok"
        assert 0 < row.error < 2e-5
        assert row.our_milliseconds
        assert ("tdt" in row.losses) == (name in ("numpy", "torch", "jax"))
    assert first.stock_milliseconds or name == "numpy"
