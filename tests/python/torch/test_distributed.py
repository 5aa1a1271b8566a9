"""Two processes on loopback give the gradients of one."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

import fused_models
from alignloss.torch import (
    ctc_loss,
    fuse,
    fuse_status,
    joint_rnnt_loss,
    linear_ctc_loss,
    linear_rnnt_loss,
    rnnt_loss,
)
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


FUSED = (fused_models.Transducer, fused_models.CtcModel)
ENGINES = {
    "DDP": DistributedDataParallel,
    "DDP, finding unused": lambda x: DistributedDataParallel(x, find_unused_parameters=True),
    "DDP, static graph": lambda x: DistributedDataParallel(x, static_graph=True),
    "DDP, finding unused, loss outside": lambda x: ENGINES["DDP, finding unused"](x),
    "DDP, static graph, loss outside": lambda x: ENGINES["DDP, static graph"](x),
    "FSDP, loss outside": lambda x: shard(x),
    "DDP on the head": lambda x: wrap_each_child(x),
    "FSDP": lambda x: shard(x),
    "FSDP, head apart": lambda x: shard(x.head) and shard(x),
    "FSDP, layer apart": lambda x: shard(x.output) and shard(x),
}


def shard(module):
    return fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))


def wrap_each_child(model):
    for name in ("encoder", "predictor", "head"):
        if hasattr(model, name):
            setattr(model, name, DistributedDataParallel(getattr(model, name)))
    return model


def of_rank(make, rank):
    return make(frames=14 + 5 * rank, seed=rank)


def train_fused(make, engine, rank):
    """Two steps, of which the first changes the weights. The logits are an output, as is usual."""
    model = of_rank(make, rank)
    is_loss_inside = "outside" not in engine
    model.forward = lambda: (
        (model.loss_of(x := model.logits()), x) if is_loss_inside else model.logits()
    )
    fuse(model.head)
    wrapped = ENGINES[engine](model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (wrapped()[0] if is_loss_inside else model.loss_of(wrapped())).backward()
        optimizer.step()
    whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters()]
    return [x.detach() for x in whole], fuse_status(model).fused, fuse_status(model).computed


def train_alone(make):
    models = [of_rank(make, rank) for rank in range(2)]
    for _ in range(2):
        gradients = zip(*(fused_models.results(model)[1:] for model in models))
        for *parameters, both in zip(*(model.parameters() for model in models), gradients):
            for parameter in parameters:
                parameter.data -= 0.1 * sum(both) / 2
    return list(models[0].parameters())


def check_sharded_weights(rank):
    """A DTensor is refused, and following the error's advice gives the averaged gradient."""

    def loss(model, weight):
        return linear_ctc_loss(model.sides()[0].transpose(0, 1), weight, None, *model.labels)

    models = [of_rank(fused_models.CtcModel, n) for n in range(2)]
    halves = [torch.autograd.grad(loss(x, x.head.weight), x.head.weight)[0] for x in models]
    weight = shard(models[rank].head).weight
    with pytest.raises(ValueError, match=r'weight is a DTensor.*Partial\("avg"\)'):
        loss(models[rank], weight)
    loss(models[rank], weight.full_tensor(grad_placements=[Partial("avg")])).backward()
    torch.testing.assert_close(weight.grad.full_tensor(), sum(halves) / 2)


def train_on_half(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for loss in LOSSES:
        model = DistributedDataParallel(Model(loss))
        torch.save(gradients(model, [x.chunk(2)[rank] for x in BATCH]), folder / f"{loss}{rank}")
    sharded = Model("joint")
    fully_shard(sharded.output, mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="an FSDP unit of its own"):
        sharded(*BATCH)
    for make, engine in itertools.product(FUSED, ENGINES):
        torch.save(train_fused(make, engine, rank), folder / f"{make.__name__}{engine}{rank}")
    check_sharded_weights(rank)
    dist.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_on_half, (tmp_path,), nprocs=2)
    for loss in LOSSES:
        for rank in range(2):
            torch.testing.assert_close(
                torch.load(tmp_path / f"{loss}{rank}"), gradients(Model(loss), BATCH)
            )
    for make, engine, rank in itertools.product(FUSED, ENGINES, range(2)):
        parameters, *counts = torch.load(tmp_path / f"{make.__name__}{engine}{rank}")
        torch.testing.assert_close(parameters, train_alone(make))
        assert counts == [2, 0], (make, engine)
