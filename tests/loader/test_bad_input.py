"""Each bad input gets an error that names its cause, and harms nothing."""

import os
import struct
import zipfile

import pytest

import stock
import tamper
import weighthost
from processes import assert_fails, weightctl
from weighthost._common import host_memory


@pytest.fixture
def good(package):
    return package("relu", "cpu")


def test_no_daemon(good):
    for command in (["list"], ["status"], ["show", "a"], ["unload", "a"], ["load", good]):
        assert_fails(weightctl(*command), "no daemon is listening at /tmp/", "start `weighthostd`")
    with pytest.raises(weighthost.DaemonUnavailableError):
        weighthost.attach("relu")
    with pytest.raises(weighthost.WaitTimeoutError, match="no daemon"):
        weighthost.attach("relu", timeout=0.1)


def test_an_unknown_name(daemon, good):
    daemon.client.load(good)
    for command in ("show", "unload"):
        assert_fails(daemon.ctl(command, "rleu"), "no model called rleu", "loaded: relu")
    with pytest.raises(weighthost.ModelNotFoundError, match="weightctl load"):
        daemon.attach("rleu")
    for manage in (daemon.client.unload, daemon.client.park, daemon.client.rollback):
        with pytest.raises(weighthost.ModelNotFoundError, match=r"relu\); check the name$"):
            manage("rleu")
    for near in ("relu.pt2", "models/relu.pt2", "org/relu", "relu/"):
        with pytest.raises(weighthost.ModelNotFoundError, match=r"you mean relu, use that name$"):
            daemon.attach(near)
    for name in ("relu@latest", "relu@", "relu@1@2", "relu@-1"):
        with pytest.raises(weighthost.UsageError, match="not a version's number; write relu alone"):
            daemon.attach(name)


def cut(good, path, keep):
    path.write_bytes(good.read_bytes()[:keep])


def other_zip(good, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/readme.txt", "")


BAD_FILES = {
    "No such file": lambda good, path: None,
    "not a regular file": lambda good, path: os.mkfifo(path),
    "is empty": lambda good, path: path.touch(),
    "cut off or damaged (": lambda good, path: cut(good, path, 100_000),
    "cut off or damaged": lambda good, path: cut(good, path, -1),
    "not a .pt2 package": lambda good, path: path.write_bytes(b"\x01\x02" * 100),
    "no compiled model": other_zip,
    "0 compiled libraries": lambda good, path: tamper.repack(good, path, ".so", lambda _: None),
    "library is damaged": lambda good, path: tamper.repack(good, path, ".so", lambda _: b"?" * 99),
    "copy it again": lambda good, path: tamper.repack(good, path, ".so", lambda so: so[:90_000]),
    "which device": lambda good, path: tamper.repack(good, path, "metadata.json", lambda _: "[]"),
    "compiled for xpu": lambda good, path: tamper.with_metadata(good, path, AOTI_DEVICE_KEY="xpu"),
    "compiled for s390": lambda good, path: tamper.with_metadata(good, path, AOTI_MACHINE="s390"),
}


def test_bad_files(daemon, good, tmp_path):
    daemon.client.load(good)
    resident = daemon.client.status().resident_bytes
    for index, (phrase, make) in enumerate(BAD_FILES.items()):
        make(good, path := tmp_path / f"bad{index}.pt2")
        assert_fails(daemon.ctl("load", path), phrase, f"bad{index}")
        # Nor does a failed update disturb the version that is serving.
        with pytest.raises((weighthost.SourceError, weighthost.IncompatibleError)):
            daemon.client.load(path, "relu")
    assert daemon.client.status().resident_bytes == resident
    with daemon.attach("relu") as model:
        assert model.version == 1
        assert stock.answers(model, "relu", "cpu") == stock.expected(good, "relu", "cpu")
    daemon.client.unload("relu")
    daemon.assert_holds_nothing()


def test_a_cpu_package_is_not_for_a_gpu(daemon, good):
    assert_fails(daemon.ctl("load", good, "--device", "cuda:0"), "compiled for the CPU")
    assert_fails(daemon.ctl("load", good, "--handles", "ipc"), "leave --handles out")
    assert_fails(daemon.ctl("load", good, "--device", "gpu"), "'gpu' is not a device")


def test_a_cuda_package_where_there_is_no_gpu(daemon, good, tmp_path):
    path = tamper.with_metadata(good, tmp_path / "gpu.pt2", AOTI_DEVICE_KEY="cuda")
    failed = daemon.ctl("load", path)
    assert_fails(failed, "gpu was compiled for CUDA, but the daemon has no GPU")


def test_a_package_for_another_torch(daemon, good, tmp_path):
    def call_what_torch_lacks(library):
        return library.replace(b"aoti_torch_empty_strided\0", b"aoti_torch_later_feature\0")

    daemon.client.load(tamper.repack(good, tmp_path / "new.pt2", ".so", call_what_torch_lacks))
    with pytest.raises(weighthost.IncompatibleError, match="the torch that compiled it"):
        daemon.attach("new")
    assert daemon.pids("new") == []


def test_a_model_larger_than_the_free_host_memory(daemon, package, tmp_path):
    """A real package, whose last weight has been made huge by a hole in the file."""
    good, extra = package("appended", "cpu"), 2 * host_memory.available_bytes()
    library = bytearray(tamper.member(good, ".so"))
    header = library.index(library[-8:]) - 8
    (size,) = struct.unpack_from("<Q", library, header)
    struct.pack_into("<Q", library, header, size + extra)

    def grow(source):
        return source.replace(b"[3].data_size = 128;", b"[3].data_size = %d;" % (128 + extra))

    path = tamper.repack(good, tmp_path / "huge.pt2", "wrapper.cpp", grow)
    small = tamper.repack(path, tmp_path / "small.pt2", ".so", lambda _: None)
    with zipfile.ZipFile(good) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".so"))
    with (
        zipfile.ZipFile(small, "a") as archive,
        archive.open(name, "w", force_zip64=True) as member,
    ):
        member.write(library[:-8])
        archive.fp.seek(extra, os.SEEK_CUR)
        member._file_size += extra
        member.write(library[-8:])

    assert_fails(daemon.ctl("load", small), "not enough memory on cpu for small", "is free")
    daemon.assert_holds_nothing()


def test_a_container_s_memory_limit_counts(tmp_path):
    for name, text in {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": "0::/pod/container\n",
        "sys/fs/cgroup/pod/container/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "5000\n",
        "sys/fs/cgroup/pod/memory.current": "4000\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 3500\nactive_file 200\ninactive_file 300\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory.available_bytes(tmp_path) == 1500
    (tmp_path / "sys/fs/cgroup/pod/memory.max").write_text("max\n")
    assert host_memory.available_bytes(tmp_path) == 8000 * 1024
