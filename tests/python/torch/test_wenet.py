"""WeNet has no package for CI to install. This has its two layouts, with classes of our own."""

import importlib
import sys

import pytest
import torch

import alignloss.wenet
from alignloss.torch import fuse_status, rnnt_loss

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
JOINER = """
from torch import Tensor, nn, tanh as activation

class TransducerJoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.output = nn.Linear(4, 9)

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        return self.output(activation(encoded[:, :, None] + predicted[:, None]))
"""


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def lay_out(package):
        files = {
            "transducer/joint.py": JOINER,
            "transformer/ctc.py": "class CTC: forward = lambda: 0",
        }
        for name, source in files.items():
            file = tmp_path / package.replace(".", "/") / name
            file.parent.mkdir(parents=True)
            file.write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(f"{package}.transducer.joint").TransducerJoint()

    yield lay_out
    alignloss.wenet.uninstall()
    for name in [x for x in sys.modules if x.partition(".")[0] == "wenet"]:
        del sys.modules[name]


@pytest.mark.parametrize("package", ["wenet", "wenet.models"])
def test_its_joiner_is_fused_and_still_scripts_as_its_trainer_wants(lay_out, package):
    joiner, sides = lay_out(package), (torch.randn(1, 5, 4), torch.randn(1, 3, 4))
    labels, expected = (
        (torch.tensor([[7, 2]]), torch.tensor([5]), torch.tensor([2])),
        joiner(*sides),
    )
    alignloss.wenet.install()
    torch.testing.assert_close(rnnt_loss(joiner(*sides), *labels), rnnt_loss(expected, *labels))
    assert fuse_status(joiner).fused == 1
    torch.testing.assert_close(torch.jit.script(joiner)(*sides), expected)


def test_another_layout_is_left_alone(lay_out):
    lay_out("wenet.moved")
    with pytest.warns(UserWarning, match="WeNet is left as it is") as said:
        alignloss.wenet.install()
    assert len(said) == 1 and not alignloss.wenet._patches
