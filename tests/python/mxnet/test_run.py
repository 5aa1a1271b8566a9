import pytest

from running import lines_of, run

TRAIN = """
import mxnet as mx
loss, logits = mx.gluon.loss.CTCLoss(), mx.nd.zeros((1, 3, 2))
loss.hybridize()
logits.attach_grad()
for _ in range({steps}):
    with mx.autograd.record():
        loss(logits, mx.nd.array([[0]])).backward()
mx.nd.waitall()
"""


@pytest.mark.parametrize(
    ("steps", "status", "start"),
    [(2, 0, "took over MXNet's CTCLoss on cpu."), (0, 1, "error: nothing was served")],
)
def test_run_says_once_whether_it_took_over_the_loss(tmp_path, steps, status, start):
    result = run(tmp_path, "--strict", "-c", TRAIN.format(steps=steps))
    (line,) = lines_of(result)
    assert result.returncode == status and line.startswith(start)
