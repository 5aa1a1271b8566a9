"""The CUDA handler, called by XLA's CPU runtime through a stand-in for its GPU runtime."""

import ctypes
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import conformance
import devices
from alignloss import _libraries
from alignloss.jax import _handler
from test_jax import CTC, both_losses, loss_of, run, shuffle_padding, with_gradient

SOURCES = Path(__file__).parents[2] / "cpp"


@pytest.fixture(scope="module", autouse=True)
def on_the_shim(tmp_path_factory):
    devices.shim()
    library = tmp_path_factory.mktemp("xla") / "libxla_on_shim.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-w", SOURCES / "hooks/xla_on_shim.cc"]
    command += [f"-I{SOURCES}/cuda/shim", f"-I{jax.ffi.include_dir()}", "-o", library]
    # The loader finds both among the libraries that are already in this process.
    command += [_libraries.path("jax", ""), devices.built("cuda_shim")]
    subprocess.run(command, check=True)
    jax.ffi.register_ffi_target("on_shim", jax.ffi.pycapsule(ctypes.CDLL(library).xla_on_shim))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_handler, "TARGET", "on_shim")
        patch.setattr(_handler, "on_cpu", _handler.on_cuda)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("case", conformance.cases(from_logits=True), ids=str)
def test_conformance(case):
    case.check(*run(case), no_alignment=1e5 if case.kind == "ctc" else np.inf)


@both_losses
def test_half_precision_with_padding_in_mid_sequence(case):
    case, weights = case.astype(jnp.bfloat16), np.linspace(-1, 2, 8)
    arrays, places = shuffle_padding(case)
    loss, gradient = with_gradient(loss_of(case), weights)(*arrays)
    case.check(loss, np.asarray(gradient)[places], weights=weights)


def test_bad_input_makes_only_its_own_loss_nan():
    (logits, logit_paddings, labels, label_paddings), _ = shuffle_padding(CTC)
    labels = labels.astype(np.float32)
    labels[0, 0], labels[1, 0], logit_paddings[2, 0], label_paddings[3, 0] = 7, 1.5, 0.5, 1
    loss = loss_of(CTC)(logits, logit_paddings, labels, label_paddings)
    np.testing.assert_allclose(loss, [*[np.nan] * 4, *CTC.expected[0][4:]], 1e-6)


def test_the_first_use_is_checked_before_xla_executes():
    """The stand-in fails any wait in the execute stage."""
    devices.shim().reset(number=1000)
    try:
        CTC.check(*run(CTC))
    finally:
        devices.shim().reset()
