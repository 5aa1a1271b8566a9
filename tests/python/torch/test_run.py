"""What `alignloss run` says of PyTorch's losses. ../numpy/test_run.py has what it starts."""

import pytest
import torch

import alignloss.torch
from alignloss._report import StrictError
from alignloss.torch._patch import announce, stand_ins
from running import NOTHING, as_under_run, lines_of, run
from systems import IS_WINDOWS
from torch_cases import installed

TOOK_CTC = "took over PyTorch's CTC loss on cpu. "
TRAIN = """
import sys, torch

def step(_=None):
    scores = torch.nn.Linear(8, 3)(torch.ones(2, 1, 8)).log_softmax(-1)
    loss = torch.nn.CTCLoss()(scores, torch.tensor([[1]]), [2], [1])
    return "CtcLossBackward" not in loss.grad_fn.name() and "Mean" not in loss.grad_fn.name()

sys.stderr = sys.stdout
sys.stdout.write(f"{step() and step()}\\n")
"""
NARROW = "Its layer is not fused, which would gain nothing with 3 classes for 8 inputs."


def test_a_script_that_trains_while_it_is_imported_in_a_nested_run(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    result = run(tmp_path, "--strict", "-m", "alignloss", "run", "-c", "import train")
    assert (result.returncode, result.stdout) == (0, "True\n")
    assert result.stderr == f"alignloss: {TOOK_CTC}{NARROW}\n"


@pytest.mark.skipif(IS_WINDOWS, reason="torchrun by itself cannot open its store under Wine")
def test_torchruns_ranks_are_served_and_say_it_once(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    ranks = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    result = run(tmp_path, "torchrun", *ranks, "--local-addr=127.0.0.1", "train.py")
    assert (result.returncode, result.stdout) == (0, "True\nTrue\n")
    assert lines_of(result) == [TOOK_CTC + NARROW]


def test_strict_fails_a_program_that_catches_the_error_and_quiet_leaves_only_that(tmp_path):
    wide = TRAIN.replace("Linear(8, 3)", "Linear(8, 30)")
    (tmp_path / "train.py").write_text(wide)
    program = "try: import train\nexcept RuntimeError: print('caught')"
    result = run(tmp_path, "--strict", "--quiet", "-c", program)
    assert (result.returncode, result.stdout) == (1, "caught\n")
    (line,) = lines_of(result)
    assert line.startswith("error: --strict fails this run") and "30 classes for 8 inputs" in line


def test_a_run_that_only_evaluates_says_so_at_its_end(tmp_path):
    loss = "torch.ctc_loss(torch.zeros(2, 1, 3), torch.tensor([[1]]), [2], [1])"
    result = run(tmp_path, "--strict", "-c", f"import torch; {loss}")
    assert result.returncode == 0 and NOTHING not in result.stderr
    assert lines_of(result) == [f"{TOOK_CTC}It was never asked for a gradient."]


@pytest.fixture(autouse=True)
def forgets_earlier_heads():
    announce._said_of_plain_ctc.clear()


def ctc_step(layer, between=lambda x: x):
    log_probs = between(layer(torch.randn(6, 1, 8))).log_softmax(-1)
    with installed():
        return torch.nn.CTCLoss()(log_probs, torch.tensor([[1, 2]]), [6], [2])


def fused(classes):
    return alignloss.torch.fuse(torch.nn.Linear(8, classes))


@pytest.mark.filterwarnings("ignore:alignloss")
@pytest.mark.parametrize(
    ("step", "detail", "is_lost"),
    [
        (lambda: ctc_step(fused(30)), "Its layer, in Linear, is fused.", False),
        (lambda: ctc_step(torch.nn.Linear(8, 3)), NARROW, False),
        (lambda: ctc_step(torch.nn.Linear(8, 30)), "so pass it to alignloss.torch.fuse.", True),
        (lambda: ctc_step(lambda x: x.requires_grad_()), "If it has more classes than", False),
        (lambda: ctc_step(fused(30), torch.sin), "is not fused, as ", True),
    ],
    ids=["fused", "narrow", "wide", "no layer", "logits are read"],
)
def test_each_state_of_a_head_is_said_once_at_the_first_training_step(step, detail, is_lost):
    with as_under_run() as lines:
        with torch.no_grad():
            step()
        assert not lines
        step(), step()
    assert len(lines) == 1 and lines[0].startswith(TOOK_CTC) and detail in lines[0]
    with as_under_run("quiet") as lines:
        step()
    assert not lines
    with as_under_run("strict"):
        if is_lost:
            with pytest.raises(StrictError, match="an error under --strict"):
                step()
        else:
            assert step().isfinite()


class Joiner(torch.nn.Linear):
    def forward(self, encoded, predicted):
        return super().forward((encoded + predicted).tanh())


def transducer_step(joiner):
    logits = joiner(torch.randn(1, 4, 1, 8), torch.randn(1, 1, 3, 8))
    labels = (torch.tensor(x, dtype=torch.int32) for x in ([[1, 2]], [4], [2]))
    return stand_ins.rnnt_loss(None, logits, *labels, 0)  # torchaudio is not installed here.


def test_a_transducer_is_told_to_fuse_its_joiner():
    start, joiner = "took over torchaudio's RNN-T loss on cpu. Its layer", Joiner(8, 5)
    with as_under_run() as lines:
        transducer_step(joiner)
        transducer_step(alignloss.torch.fuse(joiner))
    assert lines == [
        f"{start} is not fused. Pass the model's joiner to alignloss.torch.fuse.",
        f"{start}, in Joiner, is fused.",
    ]


@pytest.mark.filterwarnings("ignore:alignloss")
def test_a_batch_of_empty_targets_does_not_fail_a_strict_run():
    logits = alignloss.torch.fuse(Joiner(8, 5))(torch.randn(1, 4, 1, 8), torch.randn(1, 1, 1, 8))
    with as_under_run("strict") as lines:
        announce.announce_transducer("a loss", logits)
    assert not lines


def test_a_compiled_step_is_said_and_has_no_graph_break():
    def step(log_probs):
        return torch.ctc_loss(log_probs, targets, *lengths)

    targets, lengths = torch.tensor([[1]]), (torch.tensor([2]), torch.tensor([1]))
    with installed(), as_under_run() as lines:
        compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
        compiled(torch.zeros(2, 1, 3, requires_grad=True))
    assert len(lines) == 1 and lines[0].startswith(f"{TOOK_CTC}It is compiled")
