"""A client that speaks the wire protocol with sockets, ZeroMQ and msgpack alone."""

import socket
import struct

import msgpack
import psutil
import zmq


def router_of(daemon):
    """The subprocess that holds the daemon's ROUTER."""
    children = psutil.Process(daemon.process.pid).children()
    (router,) = (each for each in children if "weighthostd.api.router_process" in each.cmdline())
    return router


class Raw:
    def __init__(self, path, kind=zmq.DEALER, **options):
        self.plain = socket.socket(socket.AF_UNIX)
        self.plain.settimeout(30)
        self.plain.connect(f"{path}.fd")
        self.hello, _ = self.frame()
        self.dealer = zmq.Context.instance().socket(kind)
        self.dealer.linger, self.dealer.rcvtimeo = 0, 30_000
        for name, value in options.items():
            setattr(self.dealer, name, value)
        self.dealer.connect(f"ipc://{path}")

    def frame(self):
        prefix, descriptors, _, _ = socket.recv_fds(self.plain, 4, 253)
        return msgpack.unpackb(self.plain.recv(*struct.unpack(">I", prefix))), descriptors

    def send_descriptors(self, descriptors, request=7):
        body = msgpack.packb({"type": "Descriptors", "id": request})
        socket.send_fds(self.plain, [struct.pack(">I", len(body)) + body], descriptors)

    def reply(self):
        while (body := msgpack.unpackb(self.dealer.recv())["body"])["type"] == "Progress":
            pass
        return body

    def pack(self, body, **header):
        request = {"protocol": 1, "session": self.hello["session"], "id": 7, "body": body}
        return msgpack.packb(request | header)

    def ask(self, body, **header):
        self.dealer.send(self.pack(body, **header))
        return self.reply()

    def close(self):
        self.plain.close()
        self.dealer.close()
