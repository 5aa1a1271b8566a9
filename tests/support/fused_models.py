"""Small models that are written the usual way, for `fuse`."""

import torch
import torch.nn.functional as F
from torch import nn

import alignloss.torch


class Joiner(nn.Module):
    def __init__(self, activation, dropout, output):
        super().__init__()
        self.output, self.projection = output(8, 11), nn.Linear(8, 8)
        self.activation, self.dropout = activation, nn.Dropout(dropout)

    def forward(self, encoded, predicted):
        hidden = self.projection(predicted)[:, None] + encoded[:, :, None]
        return self.output(self.dropout(self.activation(hidden)))


class Model(nn.Module):
    def __init__(self, after, loss, frames, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.after, self.loss, self.features = after, loss, torch.randn(3, frames, 5)
        lengths = torch.tensor([[frames - 2, 9, 5], [4, 0, 2]])
        self.labels = (torch.randint(1, 7, (3, 4)), *lengths)
        torch.manual_seed(0)
        self.encoder = nn.Linear(5, 8)

    def logits(self):
        return self.head(*self.sides())

    def forward(self):
        return self.loss_of(self.after(self.logits()))


class Transducer(Model):
    def __init__(
        self,
        activation=torch.tanh,
        dropout=0.0,
        output=nn.Linear,
        after=lambda x: x,
        loss=None,
        frames=14,
        seed=0,
    ):
        super().__init__(after, loss or alignloss.torch.RNNTLoss(0), frames, seed)
        self.predictor, self.head = nn.Embedding(7, 8), Joiner(activation, dropout, output)

    output = property(lambda self: self.head.output)

    def sides(self):
        return self.encoder(self.features), self.predictor(F.pad(self.labels[0], (1, 0)))

    def loss_of(self, logits):
        return self.loss(logits, *self.labels)


class CtcModel(Model):
    def __init__(self, output=nn.Linear, after=lambda x: x, loss=None, frames=14, seed=0):
        super().__init__(after, loss or alignloss.torch.CTCLoss(), frames, seed)
        self.head = output(8, 11)

    output = property(lambda self: self.head)

    def sides(self):
        hidden = self.encoder(self.features)
        return (hidden.mT if isinstance(self.head, nn.Conv1d) else hidden,)

    def loss_of(self, logits):
        logits = logits.transpose(1, 2) if isinstance(self.head, nn.Conv1d) else logits
        return self.loss(logits.log_softmax(-1).permute(1, 0, 2), *self.labels)


def results(model, run=None):
    """The loss and each trained parameter's gradient."""
    model.zero_grad()
    loss = run(model) if run else model()
    loss.sum().backward()
    return loss.detach(), *(x.grad for x in model.parameters() if x.requires_grad)
