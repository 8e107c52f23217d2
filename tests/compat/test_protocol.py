"""The wire protocol, spoken without the library and as docs/protocol.md gives it."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest
import torch
import zmq

import weighthost
import zoo
from manual import blocks
from processes import eventually
from raw_client import Raw

PAGE = (Path(__file__).parents[2] / "docs/protocol.md").read_text()


@pytest.fixture
def raw(daemon):
    with contextlib.closing(Raw(daemon.socket)) as connection:
        yield connection


def test_the_page_s_example_reads_a_tensor(daemon):
    weighthost.publish("net", {"w": torch.arange(4, dtype=torch.uint8)}, socket=daemon.socket)
    (example,) = (code for kind, code in blocks("docs/protocol.md") if kind == "python")
    for kind in ("zmq.REQ", "zmq.DEALER"):
        exec(example.replace("zmq.REQ", kind), names := {})
        assert names["read_tensor"](daemon.socket, "net", "w") == bytes(range(4))


def test_a_dealer_and_a_req_with_heartbeats_get_an_answer_that_takes_a_while(daemon):
    beating = {"heartbeat_ivl": 100, "heartbeat_timeout": 1500}
    peers = [
        Raw(daemon.socket, zmq.REQ, **beating),
        Raw(daemon.socket, zmq.REQ, req_correlate=1, req_relaxed=1, **beating),
        Raw(daemon.socket, zmq.DEALER, **beating),
    ]
    for peer in peers:
        peer.dealer.send(peer.pack({"type": "Find", "name": "net", "wait": True}))
    for _ in range(2):  # One comes at once, and one when the heartbeats' timeout is over.
        assert msgpack.unpackb(peers[-1].dealer.recv())["body"]["type"] == "Progress"
    weighthost.publish("net", {"w": torch.ones(4)}, socket=daemon.socket)
    for peer in peers:
        with contextlib.closing(peer):
            assert peer.reply()["models"][0]["name"] == "net"
            assert peer.ask({"type": "Show", "name": "other"})["code"] == "not_found"


@pytest.mark.parametrize("current", [False, True])
def test_show_gives_the_dtype(daemon, raw, current):
    weighthost.publish("net", {"w": torch.ones(4, dtype=torch.float16)}, socket=daemon.socket)
    assert raw.ask({"type": "Show", "name": "net", "current": current})["dtype"] == "float16"


def test_the_greeting_keeps_the_features_that_running_clients_look_for(raw):
    features = "builds key notices rollouts shards sleep small_files streams transfers"
    assert raw.hello["features"] == features.split()


def test_a_daemon_of_the_first_releases_is_told_apart_at_its_greeting(tmp_path_factory):
    path = tmp_path_factory.mktemp("old") / "s"
    hello = msgpack.packb({"type": "Hello", "session": b"", "protocols": [1], "version": "0.1.0"})
    with socket.socket(socket.AF_UNIX) as old, ThreadPoolExecutor() as pool:
        old.settimeout(30)
        old.bind(f"{path}.fd")
        old.listen()
        path.touch()
        asked = pool.submit(weighthost.Client(path).wait, timeout=30)
        with old.accept()[0] as session:
            session.sendall(len(hello).to_bytes(4) + hello)
            with pytest.raises(weighthost.IncompatibleError, match=r"0\.1\.0.*restart it"):
                asked.result()


def test_a_client_in_another_language_loads_attaches_and_reads_a_tensor(daemon, raw, package):
    assert 1 in raw.hello["protocols"]
    with open(package("relu", "cpu"), "rb") as file:
        raw.send_descriptors([file.fileno()])
    assert raw.ask({"type": "Load", "name": "net", "source": {"path": "relu.pt2"}})["changed"]
    (model,) = raw.ask({"type": "Find", "name": "net", "a later field": 1})["models"]
    attached = raw.ask({"type": "Attach", "name": "net", "version": model["version"]})
    frame, descriptors = raw.frame()
    assert (frame["id"], len(descriptors)) == (7, attached["descriptors"])

    described = msgpack.unpackb(attached["manifest"])
    (tensor,) = (each for each in described["tensors"] if each["name"] == "second.bias")
    segment = descriptors[described["segments"][tensor["segment"]]["descriptor"]]
    expected = zoo.build("relu", "cpu").second.bias.detach().numpy().tobytes()
    assert os.pread(segment, tensor["nbytes"], tensor["offset"]) == expected
    for descriptor in descriptors:
        with pytest.raises(OSError, match=r"not permitted|Bad file"):
            os.pwrite(descriptor, b"x", 0)
        os.close(descriptor)

    assert daemon.pids("net") == [os.getpid()]
    raw.plain.close()
    assert daemon.pids("net") == []


def test_a_direct_attach_is_answered_by_the_plain_socket_if_the_answer_fits(daemon, raw):
    many = {f"{'long' * 50}{number}": torch.ones(1) for number in range(400)}
    weighthost.publish("large", many, socket=daemon.socket)
    weighthost.publish("small", {"w": torch.ones(4)}, socket=daemon.socket)
    raw.dealer.send(raw.pack({"type": "Attach", "name": "small", "direct": True}))
    (_, descriptors), (attached, _) = raw.frame(), raw.frame()
    assert attached["descriptors"] == len(descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    assert raw.ask({"type": "Attach", "name": "absent", "direct": True})["code"] == "not_found"
    assert len(raw.ask({"type": "Attach", "name": "large", "direct": True})["manifest"]) > 1 << 16
    assert daemon.attach("large").state_dict().keys() == many.keys()


def test_malformed_requests_are_answered_and_harm_nothing(daemon, raw):
    for body, header, phrase in [
        ({"type": "Explode"}, {}, "expected one of Load"),
        ({"type": "Show"}, {}, "lacks its field 'name'"),
        ({"type": "Show", "name": 5}, {}, "name: expected str"),
        ({"type": "Show", "name": "a\nb"}, {}, "cannot be a model's name"),
        (
            {"type": "Load", "name": "a", "source": {"path": "/srv/a.pt2"}},
            {},
            "without its descriptors",
        ),
        ([], {}, "expected a map"),
        ({"type": "List"}, {"protocol": 99}, "not 99"),
        ({"type": "List"}, {"session": b"guess"}, "unknown session"),
    ]:
        failure = raw.ask(body, **header)
        assert failure["type"] == "Failure" and phrase in failure["message"]
    for parts in ([b""], [b"\xc1"], [b"\x91" * 5000], [b"\x80\x80"], [b"one", b"two"]):
        raw.dealer.send_multipart(parts)
        assert raw.reply()["code"] == "protocol"
    assert raw.ask({"type": "List"}) == {"type": "Models", "models": []}


def test_an_oversized_request_is_dropped(daemon, raw):
    raw.dealer.send(bytes(1 << 20))
    assert daemon.client.list() == []


@pytest.mark.parametrize(
    ("data", "phrase"),
    [(b"GET / HTTP/1.1\r\n", "over the limit"), (b"\0\0\0\1\xc1", "not valid msgpack")],
)
def test_a_malformed_frame_ends_its_session(daemon, raw, data, phrase):
    raw.plain.sendall(data)
    assert phrase in raw.frame()[0]["message"]
    assert "unknown session" in raw.ask({"type": "List"})["message"]
    assert daemon.client.list() == []


def test_descriptors_that_no_request_claims_are_not_kept(daemon, raw):
    before = daemon.descriptors()
    with open(os.devnull) as file:
        for request in range(5):
            raw.send_descriptors([file.fileno()] * 250, request)
    assert "await a request" in raw.frame()[0]["message"]
    eventually(lambda: daemon.descriptors() <= before + 1)
