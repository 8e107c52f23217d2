"""The warm loaders: staying, going, being replaced, and the host copies that they keep pinned."""

import contextlib
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import weighthost
import zoo
from processes import eventually

MiB = 1 << 20


def weights(number, elements=MiB):
    return {"w": torch.full((elements,), float(number))}


def holds(daemon, name, number):
    with daemon.attach(name) as model:
        right = bool((model.state_dict()["w"] == number).all())
    eventually(lambda: not daemon.pids(name))
    return right


def warm(daemon, count=1):
    eventually(lambda: len(daemon.idle_loaders()) == count and not daemon.children())
    # One that has host copies comes last. Ids say nothing, since they wrap around.
    return sorted(daemon.idle_loaders(), key=lambda each: len(memfds(each)))


def memfds(process):
    """The inodes of the host copies that the process has mapped."""
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    return set(re.findall(r"(\d+) +/memfd:weighthost-parked", maps))


def test_one_loader_does_load_after_load_and_then_goes(new_daemon, checkpoint, device):
    daemon = new_daemon().configure("").start()
    daemon.client.load(checkpoint("a", weights(1)), device=device)
    (loader,) = warm(daemon)
    daemon.client.load(checkpoint("b", weights(2)), device=device)
    assert warm(daemon) == [loader] and holds(daemon, "b", 2)
    contexts = [each.loader_bytes for each in daemon.client.status().devices]
    assert (max(contexts) > 32 * MiB) == (device == "cuda")

    daemon.configure("loader_idle = 0.2")
    daemon.client.load(checkpoint("c", weights(3)), device=device)
    eventually(lambda: not daemon.all_children())
    assert not any(each.loader_bytes for each in daemon.client.status().devices)


def test_a_loader_is_replaced_after_a_kill_or_a_bad_file(daemon, checkpoint, tmp_path):
    daemon.client.load(checkpoint("a", weights(1)))
    (killed,) = warm(daemon)
    killed.kill()
    daemon.client.load(checkpoint("b", weights(2)))
    (failed,) = warm(daemon)
    (tmp_path / "bad").write_bytes(b"no weights")
    with pytest.raises(weighthost.SourceError):
        daemon.client.load(tmp_path / "bad")
    assert not failed.is_running() and not killed.is_running()
    daemon.client.load(checkpoint("c", weights(3)))
    assert holds(daemon, "b", 2) and holds(daemon, "c", 3)


def test_a_digest_is_taken_again_after_its_loader_is_killed(daemon):
    weighthost.publish("net", weights(1), device="cpu", socket=daemon.socket)
    for loader in eventually(daemon.children):
        with contextlib.suppress(psutil.NoSuchProcess):
            loader.kill()
    eventually(lambda: daemon.client.show("net").digest and daemon.client.show("net").on_disk)


def test_a_loader_keeps_no_unpacked_archive(daemon, package, tmp_path):
    with (
        zipfile.ZipFile(package("relu", "cpu")) as stored,
        zipfile.ZipFile(tmp_path / "packed.pt2", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    daemon.client.load(tmp_path / "packed.pt2")
    eventually(lambda: not daemon.all_children())


def test_loads_run_a_bounded_number_at_a_time(new_daemon, checkpoint):
    daemon = new_daemon("--device", "cpu").configure("limits.loads = 2").start()
    # Their first bytes are equal, so each also waits for the loads before it.
    files = [checkpoint(f"m{n}", weights(0, 1024) | {"own": torch.tensor([n])}) for n in range(12)]
    most = 0
    with ThreadPoolExecutor(len(files)) as pool:
        loads = [pool.submit(daemon.client.load, file) for file in files]
        while not all(each.done() for each in loads):
            rows = daemon.client.list()
            most = max(most, sum(row.state == "loading" and row.bytes > 0 for row in rows))
            # Two read files, and two may be taking digests.
            assert len(daemon.all_children()) <= 4
    assert most <= 2 and {each.result().state for each in loads} == {"ready"}


def test_a_load_that_needs_another_load_does_not_wait_for_ever(new_daemon, package, checkpoint):
    daemon = new_daemon().configure("limits.loads = 1").start()
    daemon.client.load(package("relu", "cpu"))
    daemon.client.park("relu")
    # New weights need the package's code, which has to be read again first.
    assert daemon.client.load(checkpoint("new", zoo.Mlp().state_dict()), "relu").version == 2


@pytest.fixture
def switching(new_daemon, checkpoint, cuda):
    """Two models of three segments each, under a budget for one and the loaders' contexts."""

    def start(configuration=""):
        daemon = new_daemon("--budget", "3000MiB").supervised().configure(configuration).start()
        for number, name in enumerate("ab", 1):
            tensors = {key: torch.full((176 * MiB,), float(number)) for key in "uvw"}
            daemon.client.load(file := checkpoint(name, tensors))
            file.unlink()
        return daemon

    return start


def serves_all(daemon, name, number):
    with daemon.attach(name) as model:
        right = all(each.min() == each.max() == number for each in model.state_dict().values())
    eventually(lambda: not daemon.pids(name))
    assert daemon.client.status().resident_bytes == 3 * 704 * MiB
    return right


def test_a_model_that_returns_keeps_its_host_copy_on_cuda(switching):
    daemon = switching()
    assert serves_all(daemon, "a", 1)
    _, mover = warm(daemon, 2)
    assert len(copies := memfds(mover)) == 6
    assert serves_all(daemon, "b", 2) and serves_all(daemon, "a", 1)
    assert memfds(mover) == copies

    # The daemon holds the copies, so another loader finds them.
    mover.kill()
    assert serves_all(daemon, "b", 2) and serves_all(daemon, "a", 1)
    _, mover = warm(daemon, 2)
    assert memfds(mover) == copies
    daemon.client.unload("a")
    eventually(lambda: len(memfds(mover)) == 3)
    assert serves_all(daemon.kill().start(), "b", 2)
    daemon.client.unload("b")
    daemon.assert_holds_nothing()


def test_host_copies_keep_to_the_budget_for_parked_models_on_cuda(switching):
    daemon = switching("budget.parked = '2200MiB'")
    for name, number in (("a", 1), ("b", 2), ("a", 1)):
        assert serves_all(daemon, name, number)
        eventually(lambda: len(memfds(warm(daemon, 2)[1])) == 3)
    assert "to be read again" not in daemon.log


def test_a_switch_moves_only_what_it_must_packed_on_cuda(new_daemon, cuda):
    daemon = new_daemon("--budget", "6200MiB").configure("state_limit = 0").supervised().start()
    models = {
        name: {key: torch.randn(352 * MiB, device="cuda").bfloat16() for key in "uvwxyz"}
        for name in "ab"
    }

    def serves(name):
        with daemon.attach(name) as model:
            right = all(map(torch.equal, model.state_dict().values(), models[name].values()))
        eventually(lambda: not daemon.pids(name))
        return right

    for name, tensors in models.items():
        weighthost.publish(name, tensors, device="cuda", socket=daemon.socket)
    # For 2.2 GiB too many and the loaders, five of the six segments go. The other model's copies
    # are made before anyone asks.
    assert daemon.client.status().resident_bytes == 7 * 704 * MiB
    (mover,) = warm(daemon)
    eventually(lambda: len(memfds(mover)) == 10)
    copies = memfds(mover)
    assert all(map(serves, "abab")) and memfds(mover) == copies
    maps = [each for each in mover.memory_maps() if "weighthost-parked" in each.path]
    assert sum(each.size for each in maps) < 0.79 * 10 * 704 * MiB
    daemon.kill().start()
    assert all(map(serves, "ab"))


def test_a_budget_allows_for_the_loaders_contexts_on_cuda(new_daemon, checkpoint, cuda):
    daemon = new_daemon().configure("").start()
    daemon.client.load(checkpoint("a", weights(1, 128 * MiB)))
    (reader,) = warm(daemon)
    context = max(each.loader_bytes for each in daemon.client.status().devices)
    daemon.configure(f"budget.default = {1024 * MiB + context - 1}")
    daemon.client.load(checkpoint("b", weights(2, 128 * MiB)))
    assert daemon.states() == {"a@1": "parked", "b@1": "ready"}
    # Where parking cannot make room for the loaders, they go until the rest fit.
    with daemon.attach("b"):
        assert holds(daemon, "a", 1)
        eventually(lambda: not reader.is_running())
        assert max(each.loader_bytes for each in daemon.client.status().devices) < context


@pytest.mark.alone_on_a_gpu  # Each job would queue for the driver behind the other tests.
@pytest.mark.slow
def test_a_thousand_jobs_leave_the_warm_loaders_flat(new_daemon, checkpoint, device):
    daemon = new_daemon().start()
    files = [checkpoint(f"m{n}", weights(n) | {"own": torch.ones(n + 1)}) for n in range(2)]
    daemon.client.load(files[0], device=device)
    count = 2 if device == "cuda" else 1

    def run(jobs):
        # A version's first park starts a process for its digest, which takes most of the time.
        for _ in range(jobs // 20):
            for _ in range(9):
                daemon.client.load(files[1], device=device)
                daemon.client.unload("m1")
            daemon.client.load(files[1], device=device)
            # Each return is a job. On a GPU, so are the first park and the unload.
            for _ in range(8 if device == "cuda" else 10):
                daemon.client.park("m1")
                daemon.client.load(files[1], device=device)
            daemon.client.unload("m1")
        loaders = warm(daemon, count)
        eventually(lambda: not any(map(memfds, loaders)))
        return sorted((each.pid, each.num_fds(), each.memory_info().rss) for each in loaders)

    before, after = run(60), run(1000)
    print(before, after)
    for (*same, rss), (*still, later) in zip(before, after, strict=True):
        assert same == still and later - rss < 8 * MiB
