import pytest
import torch

import alignloss
from alignloss.torch import lattice_loss

STEPS = [(1, 0), (0, 1), (2, 1)]
LENGTHS = ([4, 2], [2, 1])


@pytest.fixture
def scores():
    torch.manual_seed(0)
    return torch.randn(3, 2, 4, 3, dtype=torch.float64).permute(1, 2, 3, 0).requires_grad_()


@pytest.mark.parametrize("lengths", [LENGTHS, ()])
def test_it_is_numpys_and_differentiable(scores, lengths):
    loss, occupancy = lattice_loss(scores, STEPS, *lengths)
    expected = alignloss.lattice_loss(scores.detach().numpy(), STEPS, *lengths)
    torch.testing.assert_close((loss, occupancy), tuple(map(torch.from_numpy, expected)))
    assert not occupancy.requires_grad
    assert torch.autograd.gradcheck(lambda x: lattice_loss(x, STEPS, *lengths)[0], scores)


def test_half_scores_give_float32(scores):
    narrow = scores.detach().bfloat16().requires_grad_()
    loss, occupancy = lattice_loss(narrow, STEPS)
    loss.sum().backward()
    assert loss.dtype == occupancy.dtype == torch.float32
    assert torch.equal(narrow.grad, -occupancy.bfloat16())


def test_compiled_and_under_torch_func(scores):
    def total(x):
        return lattice_loss(x, STEPS, *LENGTHS)[0].sum()

    expected = -lattice_loss(scores, STEPS, *LENGTHS)[1]
    torch.compile(total, backend="aot_eager", fullgraph=True)(scores).backward()
    torch.testing.assert_close(scores.grad, expected)
    torch.testing.assert_close(torch.func.grad(total)(scores), expected)


def test_a_second_derivative_is_refused(scores):
    loss = lattice_loss(scores, STEPS)[0].sum()
    (gradient,) = torch.autograd.grad(loss, scores, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


def test_bad_arguments_are_named(scores):
    with pytest.raises(RuntimeError, match="2 pairs, but the scores have 3 arcs"):
        lattice_loss(scores, STEPS[:2])
    with pytest.raises(RuntimeError, match="input_lengths: sample 1 has length 5"):
        lattice_loss(scores, STEPS, [4, 5])
