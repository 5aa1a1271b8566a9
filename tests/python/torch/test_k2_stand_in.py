"""`alignloss.k2`. test_k2.py has the losses themselves."""

import copy
import importlib.util
import inspect
import pickle
import subprocess
import sys
import types

import pytest
import torch

import alignloss.k2
import alignloss.torch.k2
import documents
import running

ROWS = [[4, 7, 7], [], [5]]
CONSTANTS = {"l": (4, 0.035), "r": (1, 0.313261687)}
both_sides = pytest.mark.parametrize("side", CONSTANTS)


@pytest.fixture
def k2():
    alignloss.k2.install()
    yield importlib.import_module("k2")
    alignloss.k2.uninstall()


@pytest.mark.parametrize("function", documents.public_names("alignloss.k2"))
def test_docstring(function, tmp_path):
    documents.run_docstring(function, tmp_path)


def test_it_appears_only_when_asked_for_and_imports_pytorch_only_when_used():
    program = """
import sys, alignloss.k2
assert "k2" not in sys.modules
alignloss.k2.install()
import k2, k2.version, k2.ragged
assert "alignloss" in k2.version.__version__ and k2.with_cuda in (False, True) and k2.__file__
assert "torch" not in sys.modules
from k2 import RaggedTensor
assert "torch" in sys.modules
alignloss.k2.uninstall()
assert not [name for name in sys.modules if name.split(".")[0] == "k2"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_second_install_keeps_the_module_and_a_real_k2_is_not_displaced(k2, monkeypatch):
    alignloss.k2.install()
    assert sys.modules["k2"] is k2 and importlib.util.find_spec("k2")
    alignloss.k2.uninstall()
    monkeypatch.setitem(sys.modules, "k2", real := types.ModuleType("k2"))
    with pytest.raises(RuntimeError, match="already been imported"):
        alignloss.k2.install()
    assert sys.modules["k2"] is real


def test_the_losses_are_ours(k2):
    for name in alignloss.torch.k2.__all__:
        assert inspect.unwrap(getattr(k2, name)) is inspect.unwrap(
            getattr(alignloss.torch.k2, name)
        )


def test_run_supplies_it_and_says_so(tmp_path):
    program = """
import k2.version, torch
y = k2.RaggedTensor([[1]]).pad("constant", 0)
lm, am = torch.zeros(2, 1, 2, 2, requires_grad=True)
for _ in range(2):
    loss, _ = k2.rnnt_loss_simple(lm=lm, am=am, symbols=y, termination_symbol=0, return_grad=True)
print(round(loss.item(), 4))
"""
    result = running.run(tmp_path, "--k2", "--strict", "-c", program)
    assert (result.returncode, result.stdout) == (0, "1.3863\n"), result.stderr
    (line,) = running.lines_of(result)
    assert line.startswith("took over k2's rnnt_loss_simple on cpu.")


@pytest.mark.parametrize(
    ("use", "part"),
    [
        ("k2.ctc_topo(5)", "k2.ctc_topo"),
        ("k2.ragged.index", "k2.ragged.index"),
        ("k2.version.cuda_version", "k2.version.cuda_version"),
        ("k2.Fsa([])", "k2.Fsa"),
        ("k2.SymbolTable.from_file('tokens.txt')", "k2.SymbolTable.from_file"),
        ("k2.RaggedShape('[[x]]')", "k2.RaggedShape"),
        ("k2.RaggedTensor('[[1]]')", "anything but a matrix"),
        ("k2.RaggedTensor([[[1]]])", "more than two axes"),
        ("k2.RaggedTensor([[1]]).remove_values_leq(0)", "k2.RaggedTensor.remove_values_leq"),
        ("k2.RaggedTensor([[1]]).shape.compose", "k2.RaggedShape.compose"),
        ("k2.RaggedTensor([[1]])[0]", "Indexing"),
        ("k2.RaggedTensor([[1]]).pad('replicate', 0)", "mode='replicate'"),
    ],
)
def test_anything_else_names_the_missing_part(k2, use, part):
    with pytest.raises(AttributeError, match=f"{part}.* is not in alignloss's stand-in"):
        eval(use)


def test_missing_classes_serve_in_annotations_and_missing_imports_are_named(k2):
    assert not isinstance(1, k2.Fsa | k2.SymbolTable | None) and not hasattr(k2, "ctc_loss")
    for statement in ("from k2 import rnnt_decode", "import k2.rnnt_decode"):
        with pytest.raises(ImportError, match="rnnt_decode"):
            exec(statement)


def test_a_ragged_tensor(k2):
    y = k2.RaggedTensor(ROWS)
    assert (y.num_axes, y.dim0, y.tot_size(0), y.tot_size(1)) == (2, 3, 3, 4)
    assert (y.values.tolist(), y.dtype, y.device.type) == ([4, 7, 7, 5], torch.int32, "cpu")
    splits = torch.tensor([0, 3, 3, 4], dtype=torch.int32)
    torch.testing.assert_close(y.shape.row_splits(1), splits)
    padded = torch.tensor([[4, 7, 7], [-1, -1, -1], [5, -1, -1]], dtype=torch.int32)
    torch.testing.assert_close(y.pad(mode="constant", padding_value=-1), padded)
    assert y.to(torch.int64).pad("constant", 0).dtype == torch.int64
    assert y.to(device="meta").shape.row_splits(1).is_meta and y.device.type == "cpu"
    assert k2.RaggedTensor(y.shape, y.values + 1).tolist() == [[5, 8, 8], [], [6]]
    assert pickle.loads(pickle.dumps(y)) == copy.deepcopy(y) == y
    assert k2.RaggedTensor([[1, 0.5]]).dtype == torch.float32


@pytest.mark.parametrize("rows", [[], [[], []]])
def test_no_labels_at_all(k2, rows):
    padded = k2.RaggedTensor(rows).pad("constant", 0)
    assert (padded.shape, padded.dtype) == ((len(rows), 0), torch.int32)


def test_cat(k2):
    y, starts = k2.RaggedTensor(ROWS), k2.RaggedTensor(torch.full((3, 1), 9, dtype=torch.int32))
    assert k2.ragged.cat([y, y], axis=0).tolist() == ROWS + ROWS
    assert k2.ragged.cat([starts, y, starts], axis=1).tolist() == [[9, *x, 9] for x in ROWS]
    with pytest.raises(ValueError, match=r"\[3, 1\] rows"):
        k2.ragged.cat([y, k2.RaggedTensor([[1]])], axis=1)
    with pytest.raises(ValueError, match="axis is 2"):
        k2.ragged.cat([y, y], axis=2)
    with pytest.raises(ValueError, match="the rows hold 4"):
        k2.RaggedTensor(y.shape, torch.zeros(3))


@both_sides
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_swoosh_is_its_formula(k2, side, dtype):
    x = torch.cat([torch.linspace(-30, 50, 996), torch.tensor([-6e4, -200, 200, 6e4])])
    x = x.view(20, 50).T.to(dtype).requires_grad_()
    exact, (shift, offset) = x.detach().double().requires_grad_(), CONSTANTS[side]
    values = torch.logaddexp(exact - shift, exact * 0) - 0.08 * exact - offset
    upstream = torch.linspace(-1, 1, 50)[:, None].expand(50, 20)
    (slopes,) = torch.autograd.grad(values.sum(), exact)
    real, tolerance = (dtype, 1e-14) if dtype == torch.float64 else (torch.float32, 1e-6)

    result = getattr(k2, f"swoosh_{side}")(x)
    alone = getattr(k2, f"swoosh_{side}_forward")(x)
    pair = getattr(k2, f"swoosh_{side}_forward_and_deriv")(x)
    for found, wanted in zip((result, alone, *pair), (values, values, values, slopes)):
        torch.testing.assert_close(found, wanted.to(real), rtol=tolerance, atol=tolerance)
    assert not alone.requires_grad and torch.equal(x.double(), exact)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(result, x, upstream.to(real), retain_graph=True)
        bounds = {"rtol": torch.finfo(dtype).eps, "atol": 8 * tolerance}
        torch.testing.assert_close(gradient, (slopes * upstream).to(dtype), **bounds)


@both_sides
def test_swoosh_keeps_two_bytes_of_each_unit(k2, side):
    kept, x = [], torch.randn(100, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes), id):
        getattr(k2, f"swoosh_{side}")(x)
    assert kept == [200]


def test_swoosh_drops_units_only_in_training(k2):
    torch.manual_seed(0)
    x = torch.full((1000,), 9.0, requires_grad=True)
    whole, slopes = k2.swoosh_r_forward_and_deriv(x)
    dropped = k2.swoosh_r(x, dropout_prob=0.25)
    gain = (dropped != 0) / 0.75
    assert 700 < gain.count_nonzero() < 800
    torch.testing.assert_close(dropped, whole * gain)
    torch.testing.assert_close(torch.autograd.grad(dropped.sum(), x)[0], slopes * gain)
    assert torch.equal(k2.swoosh_r(x.detach(), 0.25), whole)
