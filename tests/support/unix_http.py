"""Asking a server that speaks JSON over HTTP on a Unix socket."""

import contextlib
import http.client
import json
import socket


def request(address, path, body=None, seconds=120):
    """The status and the answer: of a POST if there is a `body`, and else of a GET."""
    method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(seconds)
        connection.sock.connect(address)
        connection.request(method, path, text, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.load(response)
