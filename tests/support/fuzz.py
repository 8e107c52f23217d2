"""A fuzz target for the loader's parsers: `python tests/support/fuzz.py [SECONDS] [SAMPLE]...`.

`parse` takes bytes and raises only for a fault of the parsers', so atheris can drive it too.
`parse_folder` does the same for a folder's files.
"""

import argparse
import contextlib
import io
import itertools
import json
import pickle
import random
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy
import safetensors.torch
import torch

from weighthost import WeightHostError
from weighthost._common import linux
from weighthost._protocol.messages import Load, Origin
from weighthost._source.request import load_request
from weighthostd.loader import dtypes, formats

LEGACY = {"_use_new_zipfile_serialization": False}


class Calls:
    """Its pickle asks for a call of this function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def parse(data, key=None):
    """The contents' tensors as bytes by name, or None for a file that is refused."""
    with open(linux.memfd_create("fuzz"), "w+b", buffering=0) as file:
        file.write(data)
        return _read(
            contextlib.nullcontext((Load("fuzz", Origin("fuzz"), key=key), [file.fileno()]))
        )


def parse_folder(files, key=None):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        return _read(load_request(folder, key=key))


def _read(asking):
    found = {}
    with contextlib.ExitStack() as files:
        try:
            contents = formats.read(*files.enter_context(asking))
        except WeightHostError as error:
            assert str(error).isprintable()
            return None
        assert all(note.isprintable() for note in contents.notes)
        for view in () if contents.obstacle else contents.views:
            view.name.encode()
            needed = dtypes.reach(view.dtype, view.shape, view.strides, view.storage_offset)
            assert needed <= view.storage.size
            view.storage.span.read_into(memoryview(values := bytearray(view.storage.size)))
            found[view.name] = bytes(values)
    return found


def samples():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).eval()
    files = [io.BytesIO() for _ in range(4)]
    torch.save(module.state_dict(), files[0])
    torch.save({"model": module.state_dict()}, files[1], **LEGACY)
    torch.export.save(torch.export.export(module, (torch.ones(2, 3),)), files[2])
    trainer = {
        "run": {"model": dict(module[0].named_parameters()), "ema": [module[0].state_dict()]},
        "adam": torch.optim.Adam(module.parameters()).state_dict(),
        "args": argparse.Namespace(best=numpy.float32(1), data=Path("a"), seen={1}),
    }
    torch.save(trainer, files[3], pickle_protocol=4)
    return [safetensors.torch.save(module.state_dict()), *(file.getvalue() for file in files)]


def save_in_chunks(folder, whole, cuts, *, turned=False):
    """A distributed checkpoint of one tensor, `w`. `cuts` has the chunks' lengths by dimension."""
    from torch.distributed.checkpoint import filesystem, metadata

    axes = [zip(itertools.accumulate(each, initial=0), each, strict=False) for each in cuts]
    chunks, stored = [], {}
    for rank, cell in enumerate(itertools.product(*axes)):
        offsets, sizes = map(torch.Size, zip(*cell, strict=True))
        chunk = whole[tuple(slice(at, at + length) for at, length in cell)]
        if not chunk.numel():
            continue
        chunk = chunk.transpose(0, -1).contiguous().transpose(0, -1) if turned else chunk.clone()
        torch.save(chunk, path := folder / f"__{rank}_0.distcp")
        chunks.append(metadata.ChunkStorageMetadata(offsets, sizes))
        place = filesystem._StorageInfo(path.name, 0, path.stat().st_size)
        stored[metadata.MetadataIndex("w", offsets)] = place
    entry = metadata.TensorStorageMetadata(
        metadata.TensorProperties(whole.dtype), whole.shape, chunks
    )
    index = metadata.Metadata({"w": entry}, {"w": ("w",)}, stored)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def folder_samples():
    with tempfile.TemporaryDirectory() as folder:
        save_in_chunks(Path(folder), torch.ones(3, 2), [[2, 1], [1, 1]])
        distributed = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
    shard, index = safetensors.torch.save({"w": torch.ones(2)}), {"weight_map": {"w": "a"}}
    texts = [
        {
            "config.json": {"transformers_weights": "i.json"},
            "generation_config.json": {},
            "i.json": index,
        },
        {
            "model_index.json": {"unet": ["diffusers", "Net"]},
            "unet/config.json": {},
            "unet/model.safetensors.index.json": index,
        },
    ]
    named, pipeline = ({n: json.dumps(v).encode() for n, v in each.items()} for each in texts)
    return [distributed, named | {"a": shard}, pipeline | {"unet/a": shard}]


def damage_folder(files, rng):
    """Half the time, damage the first file, which is the index."""
    name = rng.choice([next(iter(files)), rng.choice([*files])])
    return files | {name: damage(files[name], rng)}


def damage(data, rng):
    """Change a few bytes of the file or, half the time, of one member of an archive."""
    if data.startswith(b"PK") and rng.random() < 0.5:
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as old:
            chosen = rng.choice(old.namelist())
            with zipfile.ZipFile(file := io.BytesIO(), "w") as new:
                for name in old.namelist():
                    member = old.read(name)
                    new.writestr(name, damage(member, rng) if name == chosen else member)
            return file.getvalue()
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(changed) + 1)
        piece = rng.choice([b"", b"-", b"9", b"0", b"\xff", b"\0", b"null", rng.randbytes(1)])
        changed[at : at + rng.choice([1, 1, len(piece), 4])] = piece
    return bytes(changed)


if __name__ == "__main__":
    seconds, *paths = sys.argv[1:] or ["60"]
    corpus = samples() + folder_samples() + [Path(path).read_bytes() for path in paths]
    end = time.time() + int(seconds)
    while time.time() < end:
        generator = random.Random(seed := random.getrandbits(32))
        sample, key = generator.choice(corpus), generator.choice([None, None, ".", "run.ema"])
        is_folder = isinstance(sample, dict)
        case = (damage_folder if is_folder else damage)(sample, generator)
        try:
            (parse_folder if is_folder else parse)(case, key)
        except Exception:
            for name, data in (case if is_folder else {"": case}).items():
                (path := Path(f"crash-{seed}", name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            raise
