"""A small model whose answers say which version gave them, and what is known of its followers."""

import torch

from processes import eventually


class Twice(torch.nn.Module):
    """Every answer is `value`, from two layers."""

    def __init__(self, value=0.0):
        super().__init__()
        self.encoder, self.decoder = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
        for parameter in self.parameters():
            parameter.data.fill_(value)

    def forward(self, x):
        return torch.cat([self.encoder(x), self.decoder(x)])

    def generate(self, x, between):
        first = self.encoder(x)
        between()
        second = self(x)
        between()
        return torch.cat([first, second, self(x)])


def values(tensor):
    return set(tensor.flatten().tolist())


def behind(daemon):
    return [c.behind for each in daemon.client.list() for c in each.clients if c.behind]


def shows_as_behind(daemon, reason):
    """Wait until `weightctl ps` gives this reason."""
    eventually(lambda: reason in daemon.ctl("ps", "--json").stdout)
