"""Compile the small package that service.py and actors.py run. It needs a C++ compiler.

python compile_model.py model.pt2         # for the CPU
python compile_model.py model.pt2 cuda    # for this machine's GPU
"""

import sys

import torch
from torch import nn
from torch._inductor import aoti_compile_and_package


def main(path: str, device: str = "cpu") -> None:
    net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).to(device).eval()
    exported = torch.export.export(net, (torch.ones(4, 64, device=device),))
    aoti_compile_and_package(exported, package_path=path)


if __name__ == "__main__":
    main(*sys.argv[1:])
