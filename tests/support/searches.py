"""What the tests of the toolkits' beam searches share."""

import torch


def peaked_logits(frames, classes, seed=0, blank=0):
    """Like a trained model's: blanks, and now and then a label. There is a long silence too."""
    generator = torch.Generator().manual_seed(seed)
    path = torch.randint(3, classes - 1, (frames,), generator=generator)
    path[torch.rand(frames, generator=generator) < 0.7] = blank
    path[frames // 3 : frames // 2] = blank
    noise = torch.randn(frames, classes, generator=generator)
    return noise + 7 * torch.nn.functional.one_hot(path, classes)


def identity_layer(classes):
    """As a CTC head, it lets a test choose the logits."""
    layer = torch.nn.Linear(classes, classes)
    torch.nn.init.eye_(layer.weight), torch.nn.init.zeros_(layer.bias)
    return layer


def stock_and_ours(front_end, search):
    with torch.no_grad():
        stock = search()
        front_end.install()
        try:
            return stock, search()
        finally:
            front_end.uninstall()
