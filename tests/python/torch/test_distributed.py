"""Two processes on loopback give the gradients of one."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from alignloss.torch import ctc_loss, joint_rnnt_loss, linear_ctc_loss, linear_rnnt_loss, rnnt_loss
from conformance import random_case

LOSSES = ("ctc", "linear_ctc", "rnnt", "linear_rnnt", "joint")
CASE = random_case("ctc", 4, 12, 6, 3, ragged=True)
BATCH = [
    torch.tensor(x) for x in (CASE.scores, CASE.targets, CASE.input_lengths, CASE.target_lengths)
]


class Model(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.loss = loss
        self.encoder, self.output = torch.nn.Linear(6, 8), torch.nn.Linear(8, 6)
        self.predictor = None if "ctc" in loss else torch.nn.Embedding(6, 8)

    def join(self, encoded, predicted):
        return self.output((encoded + predicted).tanh())

    def forward(self, features, *labels):
        encoded = self.encoder(features)
        if self.loss == "ctc":
            return ctc_loss(self.output(encoded).transpose(0, 1), *labels, from_logits=True)
        layer = (self.output.weight, self.output.bias)
        if self.loss == "linear_ctc":
            return linear_ctc_loss(encoded.transpose(0, 1), *layer, *labels)
        predicted = self.predictor(torch.nn.functional.pad(labels[0], (1, 0)))
        if self.loss == "rnnt":
            return rnnt_loss(self.join(encoded[:, :, None], predicted[:, None]), *labels, blank=0)
        if self.loss == "linear_rnnt":
            return linear_rnnt_loss(encoded, predicted, *layer, *labels, blank=0)
        return joint_rnnt_loss(self.join, encoded, predicted, *labels, blank=0, splits=[5, 4, 3])


def gradients(model, batch):
    for _ in range(2):  # A parameter that was reduced wrongly shows in the second step.
        model.zero_grad()
        model(*batch).backward()
    return [parameter.grad for parameter in model.parameters()]


def train_on_half(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for loss in LOSSES:
        model = torch.nn.parallel.DistributedDataParallel(Model(loss))
        torch.save(gradients(model, [x.chunk(2)[rank] for x in BATCH]), folder / f"{loss}{rank}")
    sharded = Model("joint")
    fully_shard(sharded.output, mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="an FSDP unit of its own"):
        sharded(*BATCH)
    dist.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_on_half, (tmp_path,), nprocs=2)
    for loss in LOSSES:
        for rank in range(2):
            torch.testing.assert_close(
                torch.load(tmp_path / f"{loss}{rank}"), gradients(Model(loss), BATCH)
            )
