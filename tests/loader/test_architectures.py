"""Against transformers and diffusers: equal tensors and answers, after a load and an update."""

import contextlib
import copy
import json
import random

import pytest
import safetensors.torch
import torch

import architectures
import weighthost
from processes import Daemon

# Between them: fused experts, renamed keys, a tied head, tensors kept in float32, and diffusers.
QUICK = ("vit", "bart", "AutoencoderKL")
# These keep some tensors in float32. Switch converts its router in forward, which ends updates.
DTYPES = {
    "glm4_moe": torch.bfloat16,
    "t5": torch.float16,
    "WanTransformer3DModel": torch.bfloat16,
    "switch_transformers": torch.float32,
}
KINDS = [
    pytest.param(kind, marks=[] if kind in QUICK else [pytest.mark.slow], id=kind)
    for kind in (*architectures.TRANSFORMERS, *architectures.DIFFUSERS)
]


@pytest.fixture(scope="module")
def daemon():
    with contextlib.closing(Daemon("--device", "cpu")) as started:
        yield started.start()


def as_bin(folder):
    """transformers still reads these, but no longer writes them."""

    def renamed(name):
        name = name.replace(".safetensors", ".bin")
        return f"pytorch_{name}" if name.startswith("model") else name

    for path in list(folder.glob("*.safetensors*")):
        if path.suffix == ".json":
            index = json.loads(path.read_text())
            index["weight_map"] = {key: renamed(file) for key, file in index["weight_map"].items()}
            (folder / renamed(path.name)).write_text(json.dumps(index))
        else:
            torch.save(safetensors.torch.load_file(path), folder / renamed(path.name))
        path.unlink()


def save(kind, model, folder, rng):
    """Save it in one of many ways, and return the options that find it."""
    choices = {"variant": rng.choice([None, None, "ema"]), "subfolder": rng.choice(["", "", "net"])}
    folder = folder / choices["subfolder"]
    if choices["variant"]:
        architectures.build(kind).save_pretrained(folder)  # Other weights, as the default.
    sharded = rng.random() < 0.5
    model.save_pretrained(
        folder, variant=choices["variant"], max_shard_size=10**4 if sharded else 10**9
    )
    # diffusers cannot read its own shards as .bin files.
    if rng.random() < 0.4 and not (sharded and kind in architectures.DIFFUSERS):
        as_bin(folder)
    return {name: value for name, value in choices.items() if value}


def tensors_of(model):
    return model.state_dict() | dict(model.named_buffers())


def assert_alike(kind, ours, stock):
    torch.testing.assert_close(tensors_of(ours), tensors_of(stock), rtol=0, atol=0)
    # The copy's tensors are aligned as ours are, so that matrix routines round alike.
    expected = architectures.answer(kind, copy.deepcopy(stock))
    assert expected.isfinite().all()
    torch.testing.assert_close(architectures.answer(kind, ours), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_the_library_s_own(daemon, tmp_path, kind):
    rng, cls = random.Random(kind), architectures.class_of(kind)
    torch.manual_seed(0)
    saved = rng.choice([torch.float32, torch.float32, torch.bfloat16])
    converted = rng.choice([None, None, None, torch.bfloat16, torch.float16, torch.float32])
    converted = DTYPES.get(kind, converted)
    dtype = {"torch_dtype" if kind in architectures.DIFFUSERS else "dtype": converted or saved}

    def host(model, folder):
        choices = save(kind, model, folder, rng)
        daemon.client.load(folder, kind, dtype=converted, **choices)
        return cls.from_pretrained(folder, **choices, **dtype)

    stock = host(architectures.build(kind).to(saved), tmp_path / "first")
    with daemon.attach(kind) as model, daemon.attach(kind) as other:
        ours = [weighthost.from_pretrained(cls, model)]
        # Without --dtype, the library may widen some 16-bit tensors, which bind never does.
        if converted or saved == torch.float32:
            ours.append(other.bind(architectures.train(copy.deepcopy(stock))))
        for each in ours:
            assert_alike(kind, each, stock)

        trained = architectures.train(copy.deepcopy(stock))
        if rng.random() < 0.5:
            weighthost.publish(kind, trained, socket=daemon.socket)
        else:
            trained = host(trained, tmp_path / "second")
        assert model.refresh() and other.refresh()
        for each in ours:
            assert_alike(kind, each, trained)
    daemon.client.unload(kind, force=True)
