"""Equal tensors are held once, across the models on a device."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stock
import weighthost
from processes import eventually
from weighthost._segments.spans import Span, equal
from weighthost.demo import memory

MiB = 1 << 20


def family(count, elements=MiB // 2):
    """A base of twenty tensors, and fine-tunes that differ from it in one each."""
    torch.manual_seed(0)
    base = {f"t{number:02}": torch.randn(elements) for number in range(20)}
    return [base, *(base | {f"t{number:02}": torch.randn(elements)} for number in range(count))]


def assert_hosts(daemon, name, weights):
    with daemon.attach(name) as model:
        views = model.state_dict()
    assert stock.digest({key: views[key].cpu() for key in weights}) == stock.digest(weights)


@pytest.mark.alone_on_a_gpu
def test_ten_fine_tunes(new_daemon, checkpoint, device):
    daemon, models = new_daemon().start(), family(10, (4 if device == "cuda" else 1) * MiB // 2)
    size = sum(tensor.nbytes for tensor in models[0].values())
    if device == "cuda":
        for _ in range(2):  # Loads the kernels that publishing uses, which take memory too.
            weighthost.publish("warm", models[0], device=device, socket=daemon.socket)
        torch.cuda.empty_cache()
        daemon.client.unload("warm")
        daemon.cool_down()
    idle = memory.gpu_bytes() if device == "cuda" else 0
    for number, weights in enumerate(models):
        if number % 3 == 2:
            weighthost.publish(f"m{number}", weights, device=device, socket=daemon.socket)
        else:
            daemon.client.load(checkpoint(f"m{number}", weights), device=device)
    status = daemon.client.status()
    assert status.resident_bytes == 1.5 * size and status.deduplicated_bytes == 9.5 * size
    if device == "cuda":
        torch.cuda.empty_cache()
        daemon.cool_down()
        assert size < memory.gpu_bytes() - idle <= 1.6 * size

    daemon.client.unload("m0")
    for number, weights in enumerate(models[1:], 1):
        assert_hosts(daemon, f"m{number}", weights)
        daemon.client.unload(f"m{number}")
    daemon.assert_holds_nothing()


def test_models_that_load_at_once_share_too(new_daemon, checkpoint, device):
    models = family(4)
    files = [checkpoint(f"m{number}", weights) for number, weights in enumerate(models)]
    entries = "\n".join(f'models.{file.name}.source = "{file}"' for file in files[:3])
    daemon = new_daemon("--device", "cpu" if device == "cpu" else "auto").configure(entries).start()
    with ThreadPoolExecutor() as pool:
        list(pool.map(daemon.client.load, files[3:]))
    for number, weights in enumerate(models):
        assert_hosts(daemon, f"m{number}", weights)
    # Twenty tensors and four more.
    assert daemon.client.status().resident_bytes == 24 * 2 * MiB


def test_a_small_model_does_not_keep_the_layout_of_a_large_one(daemon, checkpoint, device):
    (base,) = family(0)
    daemon.client.load(checkpoint("base", base), device=device)
    assert daemon.client.load(checkpoint("part", {"w": base["t07"]}), device=device).common_bytes
    model = daemon.attach("part")
    for number in range(2):
        weights = {"w": torch.randn(MiB // 2)}
        daemon.client.load(checkpoint(f"part{number}", weights), "part")
        assert model.refresh() and model.rebuilds == 1
        assert torch.equal(model.state_dict()["w"].cpu(), weights["w"])
        eventually(lambda: daemon.client.status().resident_bytes == 21 * 2 * MiB)


def test_only_the_very_same_bytes_are_shared(daemon, checkpoint, kind):
    base = {"same": torch.randn(MiB), "nearly": torch.randn(3 * MiB)}
    tune = {"renamed": base["same"].clone(), "nearly": base["nearly"].clone()}
    tune["nearly"][2 * MiB] += 1
    for name, weights in (("base", base), ("tune", tune)):
        loaded = daemon.client.load(
            checkpoint(name, weights), device=kind.device, handles=kind.handles
        )
    assert loaded.common_bytes == (0 if kind.name == "ipc" else 4 * MiB)
    assert_hosts(daemon, "tune", tune)


@pytest.mark.parametrize("size", [1, MiB, 2 * MiB + 1])
def test_one_other_byte_is_found_wherever_it_is(tmp_path, size):
    (tmp_path / "twice").write_bytes(2 * os.urandom(size))
    with open(tmp_path / "twice", "r+b") as file, ThreadPoolExecutor(3) as pool:
        left, right = (Span(file.fileno(), start, size) for start in (0, size))
        for threads in (None, pool):
            assert equal(left, right, threads)
            for at in {0, size // 2, size - 1}:
                byte = os.pread(file.fileno(), 1, at)
                os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)
                assert not equal(left, right, threads)
                os.pwrite(file.fileno(), byte, at)


def test_equal_tensors_of_one_model_do_not_become_tied(daemon, checkpoint):
    daemon.client.load(checkpoint("one", {"a": torch.ones(MiB)}), device="cpu")
    daemon.client.load(checkpoint("two", {key: torch.ones(MiB) for key in "ab"}), device="cpu")
    views = daemon.attach("two", private=["*"]).state_dict()
    views["a"].zero_()
    assert views["b"].sum() == daemon.attach("one").state_dict()["a"].sum() == MiB


def test_a_crumb_does_not_keep_a_whole_segment_alive(daemon, checkpoint):
    for name in "ab":
        loaded = daemon.client.load(
            checkpoint(name, {"norm": torch.ones(64), "w": torch.randn(MiB)})
        )
    assert loaded.common_bytes == 0


def test_models_for_different_users_share_nothing(new_daemon, checkpoint):
    daemon = new_daemon().configure("models.secret.attach_users = [4242]").start()
    file = checkpoint("w", {"w": torch.randn(MiB)})
    common = [daemon.client.load(file, name).common_bytes for name in ("a", "secret", "b")]
    assert common == [0, 0, 4 * MiB]


def test_published_tensors_are_found_by_their_starts_as_loaded_ones_are(daemon, checkpoint, device):
    sizes = (1, 255, 256, 257, 3 * MiB, 30 * MiB)
    weights = {f"t{size}": torch.randint(256, (size,), dtype=torch.uint8) for size in sizes}
    daemon.client.load(checkpoint("loaded", weights), device=device)
    there = {name: tensor.to(device) for name, tensor in weights.items()}
    there["t257"] = torch.cat([there["t256"], there["t257"]])[256:]
    assert weighthost.publish("published", there, socket=daemon.socket).common_bytes == sum(sizes)
    assert_hosts(daemon, "published", weights)
