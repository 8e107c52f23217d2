"""Stands in for nvidia-cuda-mps-control, as far as starting, asking and ending it go.

Its files are in the pipe directory: `environment` is what it was started with, and `clients` has
the lines with which it answers for its servers and their clients.
"""

import json
import os
import socket
import sys
from pathlib import Path

pipes = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
if sys.argv[1:] == ["-d"]:
    (pipes / "environment").write_text(json.dumps(dict(os.environ)))
    control.bind(str(pipes / "control"))
    control.listen(64)
    if not os.fork():
        while control.accept()[0].recv(16) != b"quit":
            pass
        (pipes / "control").unlink()
elif input() == "quit":
    control.connect(str(pipes / "control"))
    control.send(b"quit")
elif (pipes / "clients").exists():
    print((pipes / "clients").read_text())
