"""The model that the servers serve: torchvision's ResNet-18, from a state dict."""

import os

import torch
import torchvision


class Classifier:
    def __init__(self):
        self.device = os.environ["DEVICE"]
        self.model = torchvision.models.resnet18(num_classes=8)
        self.model.load_state_dict(torch.load("resnet.pt"))
        self.model.to(self.device).eval()

    @torch.inference_mode()
    def __call__(self):
        answer = self.model(torch.ones(1, 3, 64, 64, device=self.device)).tolist()
        weights = sum(each.nbytes for each in self.model.parameters())
        return {"answer": answer, "weights": weights, "pid": os.getpid()}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18(num_classes=8).state_dict(), "resnet.pt")
