"""The models' own copies of `monotonic_align`, as pip installs them.

Piper's is VITS's, and its Cython is not built. Matcha's is built for NumPy 1, and does not import.
"""

import importlib.util
import operator
import shutil
from pathlib import Path

import pytest
import torch

from alignloss.torch._patch import text_to_speech
from running import as_under_run, lines_of, run

STEP = """
import torch
from piper.train.vits.models import SynthesizerTrn

model = SynthesizerTrn(9, 5, 4, 8, 8, 8, 2, 1, 3, 0.0, "2", (3,), ((1, 2),), (2,), 8, (4,))
tokens, frames = torch.tensor([4, 2]), torch.tensor([12, 7])
_, loss, path, *_ = model(torch.randint(9, (2, 4)), tokens, torch.randn(2, 5, 12), frames)
loss.sum().backward()
print(path.sum((1, 2, 3)).tolist(), (path.sum(2) > 0).sum((1, 2)).tolist())
"""


def folder_of(package, *parts):
    return Path(importlib.util.find_spec(package).origin).parent.joinpath(*parts, "monotonic_align")


def load(file, name="copied", step=text_to_speech.load):
    """By its path, as the packages around it import much that is not installed."""
    spec = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    step(spec.loader.exec_module, module)
    return module


def test_piper_trains_without_its_cython(tmp_path):
    result = run(tmp_path, "--strict", "-c", STEP)
    assert (result.returncode, result.stdout) == (0, "[12.0, 7.0] [4, 2]\n"), result.stderr
    assert lines_of(result) == ["took over monotonic_align's maximum_path on cpu."]


@pytest.mark.filterwarnings("ignore:Cython version")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("package", "place", "axes"),
    [
        ("matcha", "utils", (0, 1, 2)),
        ("piper", "train/vits", (0, 2, 1)),
        ("espnet2", "gan_tts/vits", (0, 2, 1)),
    ],
)
def test_the_paths_are_those_of_espnets_own_search(package, place, axes, dtype):
    torch.manual_seed(0)
    value, mask = torch.randn(3, 9, 30).round().to(dtype), torch.zeros(3, 9, 30, dtype=dtype)
    mask[0], mask[1, :4, :17], mask[2, :5, :5] = 1, 1, 1
    stock = load(folder_of("espnet2", "gan_tts/vits") / "__init__.py", step=operator.call)
    for name in ("maximum_path_numba", "maximum_path_each_numba"):  # Compiling takes longer.
        setattr(stock, name, getattr(stock, name).py_func)
    expected = stock.maximum_path(value.mT, mask.mT).mT  # Rounding has given it ties to break.
    ours = load(folder_of(package, place) / "__init__.py").maximum_path
    path = ours(value.permute(axes), mask.permute(axes)).permute(axes)
    torch.testing.assert_close(path, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("file", "change"),
    [("__init__.py", lambda x: x.replace("neg_cent.data", "(-neg_cent)")), ("core.pyx", str.upper)],
)
def test_a_changed_copy_is_left_alone(tmp_path, file, change):
    folder = shutil.copytree(folder_of("piper", "train/vits"), tmp_path / "monotonic_align")
    (folder / file).touch()
    (folder / file).write_text(change((folder / file).read_text()))
    with as_under_run() as lines, pytest.raises(ImportError):
        load(folder / "__init__.py")
    assert len(lines) == 1 and "is left as it is" in lines[0]
