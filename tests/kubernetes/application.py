"""A server that knows nothing of weighthost. Its model has 256 MiB."""

import http.server
import json
import os
import signal
import sys

import torch


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16)))


@torch.no_grad()
def answer(model):
    return model(torch.ones(2048))[:8].tolist()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        """/N uses N MiB of working memory."""
        torch.ones(int(self.path[1:]) << 20, dtype=torch.uint8)
        found = {"answer": answer(model), "pid": os.getpid(), "at": model[0].weight.data_ptr()}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(found).encode())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    model = new_model()
    answer(model)
    http.server.HTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
