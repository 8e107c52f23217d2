"""A server that knows nothing of weighthost: `python unedited_server.py FILE DEVICE`.

As gunicorn does, it forks workers that each load the model. Its standard input is a socket, and
each connection that is passed through that gets a worker.
"""

import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import torch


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


def serve(file, device, pipe):
    """A worker is busy, or idle until it is asked."""
    net, x = Twice(), torch.ones(1, device=device)
    net.load_state_dict(torch.load(file))
    net.to(device).eval()
    net.encoder.register_forward_hook(lambda *_: time.sleep(0.002))  # For an update to get in.
    is_busy = pipe.recv()
    while True:
        is_asked = pipe.poll(0.02 if is_busy else None) and pipe.recv()
        with torch.no_grad():
            first, second = net(x).tolist()
        assert first == second, f"one call had the weights {first} and {second}"
        if is_asked:
            pipe.send(first)


def work(file, device, pipe):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        pipe.send(os.getpid())
        serve(file, device, pipe)
    except BaseException:
        pipe.send(traceback.format_exc())
    finally:
        os._exit(1)


def main(file, device):
    torch.set_num_threads(1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = Connection(sys.stdin.fileno())
    while True:
        with Connection(recv_handle(requests)) as pipe:
            if os.fork() == 0:
                work(file, device, pipe)


if __name__ == "__main__":
    main(*sys.argv[1:])
