"""Where the CUDA driver looks for NVIDIA's Multi-Process Service, and how to stay out of it."""

import os
import socket
from pathlib import Path

PIPE_DIRECTORY = "CUDA_MPS_PIPE_DIRECTORY"


def pipe_directory() -> Path:
    return Path(os.environ.get(PIPE_DIRECTORY) or "/tmp/nvidia-mps")


def is_running(directory: Path) -> bool:
    """Whether a control daemon listens there. One that was killed leaves its socket behind."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(directory / "control")) == 0


def avoid() -> bool:
    """Keep this process out of MPS, before its driver starts. Returns whether that is possible.

    MPS serves one user at a time, so a loader would wait for another user's clients to end. But in
    EXCLUSIVE_PROCESS mode, the MPS server is the one process that may use the GPU.
    """
    if os.path.exists(pipe_directory() / "control"):
        from weighthost._segments import nvml  # Its import takes as long as a small load.

        if nvml.any_is_exclusive():
            return False
    # A process that finds no control daemon in its pipe directory runs without MPS.
    os.environ[PIPE_DIRECTORY] = os.devnull
    return True
