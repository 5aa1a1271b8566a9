from running import lines_of, run

TRAIN = """
import paddle
labels = paddle.to_tensor([[1]], "int32"), paddle.to_tensor([3]), paddle.to_tensor([1])
for _ in range(2):
    paddle.nn.CTCLoss()(paddle.nn.Linear(4, 2)(paddle.ones([3, 1, 4])), *labels).backward()
"""


def test_run_says_once_that_it_took_over_the_loss(tmp_path):
    result = run(tmp_path, "--strict", "-c", TRAIN)
    assert result.returncode == 0, result.stderr
    (line,) = lines_of(result)
    assert line.startswith("took over Paddle's CTC loss on cpu. Its layer is not fused")
