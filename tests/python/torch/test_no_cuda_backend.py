"""A GPU beside a build that has no CUDA backend, as every build for Windows is."""

import os
import subprocess
import sys

from systems import IS_LINUX

PROGRAM = """
import contextlib, warnings, torch, torch._dynamo, alignloss.torch
from alignloss.torch._core import devices

torch.manual_seed(0)
scores, targets = torch.randn(9, 1, 5).log_softmax(2), torch.tensor([[1, 2]])

def results():
    scorer = alignloss.torch.CTCPrefixScorer(scores)
    path = alignloss.torch.forced_align(scores.transpose(0, 1), targets)[0]
    loss = torch.nn.functional.ctc_loss(scores.clone().requires_grad_(), targets, [9], [2])
    return scorer.score(scorer.start()).tolist(), path.tolist(), loss.item(), loss.grad_fn.name()

expected, copies = results(), {}
# From here on, a tensor passes for a GPU's unless `cpu` has made it.
memory = lambda x: x.untyped_storage()._cdata
torch.Tensor.cpu = lambda x: copies.setdefault(memory(copy := x.clone()), copy)
torch.Tensor.is_cpu = property(lambda x: memory(x) in copies)
torch.Tensor.is_cuda = property(lambda x: not x.is_cpu)
torch.cuda.is_available, torch.cuda.device = lambda: True, contextlib.nullcontext
devices.raw_stream = lambda gpu: 1
alignloss.torch.install()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert results() == results() == expected
print(*(x.message for x in caught), sep="\\n")
"""


def test_losses_go_to_the_original_with_one_warning_and_the_searches_still_work():
    environment = os.environ | {"ALIGNLOSS_CUDA_LIBRARY": "absent.so"}
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    (warning,) = said.splitlines()
    assert "the original losses run on cuda" in warning and "backend is missing" in warning
    assert ("ALIGNLOSS_CUDA=1" if IS_LINUX else "WSL 2") in warning
