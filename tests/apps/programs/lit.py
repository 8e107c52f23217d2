"""LitServe: spawned workers behind one HTTP server."""

import os
import sys

import litserve
from classifier import Classifier


class Api(litserve.LitAPI):
    def setup(self, device):
        self.classifier = Classifier()

    def predict(self, request):
        return self.classifier()


if __name__ == "__main__":
    device = os.environ["DEVICE"]
    server = litserve.LitServer(Api(), accelerator=device, devices=1, workers_per_device=2)
    server.run("127.0.0.1", int(sys.argv[1]), num_api_servers=1, generate_client_file=False)
