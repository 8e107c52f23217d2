"""What manifests tell of a version's tensors. No I/O."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from weighthost._common import render
from weighthost._protocol.manifest import MANIFEST


def layout(packed: bytes, kept: Sequence[int]) -> bytes:
    """The tensors' places, and the files whose parts are `kept`, numbered in that order."""
    manifest, numbers = MANIFEST.unpack(packed), {old: new for new, old in enumerate(kept)}
    files = tuple(
        dataclasses.replace(file, descriptor=numbers[file.descriptor])
        for file in manifest.files
        if file.descriptor in numbers
    )
    return MANIFEST.pack(dataclasses.replace(manifest, runners=(), files=files))


def main_dtype(packed: bytes) -> str | None:
    """The dtype that most of the bytes have."""
    sizes = Counter[str]()
    for tensor in MANIFEST.unpack(packed).tensors:
        sizes[tensor.dtype] += tensor.nbytes
    return render.plain(sizes.most_common(1)[0][0]) if sizes else None


def misfit(old: bytes, new: bytes) -> str | None:
    """Why a client that runs the `old` manifest probably cannot update to the `new` one."""
    before, after = MANIFEST.unpack(old), MANIFEST.unpack(new)
    if before.runners:  # The client builds a runner of whatever code there is.
        return None if after.runners else "it has no code"
    had = {each.name: f"{each.dtype} {list(each.shape)}" for each in before.tensors}
    has = {each.name: f"{each.dtype} {list(each.shape)}" for each in after.tensors}
    faults = [
        f"{name} is {has[name]} instead of {form}"
        for name, form in had.items()
        if has.get(name, form) != form
    ]
    if missing := render.some([name for name in had if name not in has], 4):
        faults.insert(0, f"it lacks {missing} (which is harmless for a non-persistent buffer)")
    return render.plain(render.some(faults, 3)) or None
