"""What a loader would report, for tests of the daemon's state that start no loader."""

from weighthostd.core.jobs import LoadResult


def load_result(parts, device="cpu", gpu_uuid=None):
    """Of one tensor of one byte, on the parts' kind of segment."""
    sizes = dict.fromkeys(["bytes", "shared_bytes", "device_bytes", "tensors", "segments"], 1)
    return LoadResult(
        device=device,
        gpu_uuid=gpu_uuid,
        handles=parts[0].kind,
        manifest=b"",
        parts=parts,
        used=(),
        **sizes,
    )
