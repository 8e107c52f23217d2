"""A source that reaches the loader through its client. Needs no object storage."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from processes import eventually
from weighthost._protocol import messages
from weighthost._rpc.connection import Connection
from weighthost._source.streams import StreamServer
from weighthost.errors import SourceError
from weighthostd.loader import formats


def serving(read):
    return StreamServer(read, confirm=lambda: None)


def load(daemon, data, read=None, on_progress=None, **options):
    def plain(index, offset, size):
        return [data[offset : offset + size]]

    origin = messages.Origin("s3://b/m", fingerprint=b"1", sizes=(len(data),))
    with serving(read or plain) as server, Connection(daemon.socket) as connection:
        request = messages.Load("m", origin, **options)
        return connection.request(
            request, messages.Loaded, fds=[server.fd], on_progress=on_progress
        )


def test_large_and_small_tensors_arrive(daemon, kind):
    sizes = [0, 1, 3, 16383, 16384, 16385, 5_000_001, 9_000_000, *range(100, 3000), *[1 << 17] * 9]
    tensors = {f"t{index}": torch.randn(size) for index, size in enumerate(sizes)}
    data, asked = safetensors.torch.save(tensors), []

    def read(index, offset, size):
        asked.append(size)
        return [data[offset : offset + size]]

    load(daemon, data, read, devices=["cuda:0" if kind.handles else "cpu"], handles=kind.handles)
    with daemon.attach("m") as model:
        hosted = model.state_dict()
        assert all(torch.equal(hosted[name].cpu(), tensors[name]) for name in tensors)
    # Small tensors share their requests, and little is fetched twice.
    assert len(asked) < len(sizes) / 5
    assert sum(asked) < 1.1 * len(data)


def test_streamed_and_local_models_share_their_equal_tensors(daemon, checkpoint):
    tensors = {f"t{index:03}": torch.randn(20_000 + index % 2 * 480) for index in range(400)}
    data = safetensors.torch.save(tensors)
    load(daemon, data, devices=["cpu"])
    # The hashes that were taken on the way are those that a file has.
    local = daemon.client.load(checkpoint("local", tensors), device="cpu")
    assert local.common_bytes == local.bytes
    daemon.client.unload("m")

    tensors["t007"] = torch.randn(9)
    (tuned,) = load(daemon, safetensors.torch.save(tensors), devices=["cpu"]).models
    assert tuned.common_bytes > 0.99 * tuned.bytes
    with daemon.attach("m") as model:
        assert all(torch.equal(each, tensors[name]) for name, each in model.state_dict().items())


def test_a_conversion_reads_little_at_a_time():
    tensor, asked = torch.randn(6_000_001), []
    data = safetensors.torch.save({"w": tensor})

    def read(index, offset, size):
        asked.append(size)
        return [data[offset : offset + size]]

    origin = messages.Origin("s3://b/m", sizes=(len(data),))
    with serving(read) as server:
        (view,) = formats.read(messages.Load("m", origin, dtype="bfloat16"), [server.fd]).views
        view.storage.span.read_into(memoryview(result := bytearray(view.size)))
    assert torch.equal(torch.frombuffer(result, dtype=torch.bfloat16), tensor.bfloat16())
    assert max(asked) < len(data) / 2


def test_a_load_outlives_the_client_whose_stream_it_shared(daemon):
    data, gone = safetensors.torch.save({"w": torch.ones(1 << 20)}), threading.Event()

    def stall(index, offset, size):
        if size < 1 << 20:
            return [data[offset : offset + size]]
        assert gone.wait(60)
        return []

    with ThreadPoolExecutor() as pool:
        first = pool.submit(load, daemon, data, stall, devices=["cpu"])
        eventually(lambda: daemon.states() == {"m@1": "loading"})
        # The first load's progress reaches it, which says that it is waiting for that load.
        second = pool.submit(load, daemon, data, None, lambda *_: gone.set(), devices=["cpu"])
        with pytest.raises(SourceError, match="the process that fetches it has stopped"):
            first.result()
        assert gone.is_set() and second.result().changed


@pytest.mark.parametrize("sizes", [(1, 2), (-1,)])
def test_sizes_must_fit_the_files(daemon, sizes):
    request = messages.Load("m", messages.Origin("s3://b/m", sizes=sizes))
    with serving(lambda *range: []) as server, Connection(daemon.socket) as connection:
        with pytest.raises(SourceError, match="one size for each"):
            connection.request(request, messages.Loaded, fds=[server.fd])
        with open(os.devnull) as other, pytest.raises(SourceError, match="not a regular file"):
            connection.request(request, messages.Loaded, fds=[other.fileno()])
