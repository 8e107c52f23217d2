"""Servers to load from: a real MinIO, a relay that cuts its connections, and a web server."""

import contextlib
import email.utils
import hashlib
import http.server
import json
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import urllib.parse
import urllib.request
from xml.sax.saxutils import escape

from chart import tool
from processes import eventually

USER, PASSWORD = "made-up-user", "made-up-secret"


def isolate(monkeypatch, home):
    """Nothing of the person's own accounts, and no look-up of a cloud's metadata address."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_")) or "PROXY" in name.upper():
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class Minio:
    """Has the bucket `models`, and `public`, which anybody may read but not list."""

    def __init__(self, directory):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        (directory / "models").mkdir()
        (directory / "public").mkdir()
        settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": directory}
        self.process = subprocess.Popen(
            [tool("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", directory],
            env=settings | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"},
            stdout=subprocess.DEVNULL,
        )

    def prepare(self):
        import botocore.session

        self.admin = botocore.session.Session().create_client(
            *("s3", "us-east-1"),
            endpoint_url=self.url,
            aws_access_key_id=USER,
            aws_secret_access_key=PASSWORD,
            config=botocore.config.Config(signature_version="s3v4", proxies={}),
        )

        def is_ready():
            with contextlib.suppress(OSError):
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                return direct.open(f"{self.url}/minio/health/cluster").close() or True

        eventually(is_ready)
        self.allow_anybody("s3:GetObject")
        return self

    def allow_anybody(self, *actions):
        resources = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.admin.put_bucket_policy(Bucket="public", Policy=policy)

    def put(self, key, data, bucket="models"):
        """`data` is bytes, a file or a folder. Returns its address."""
        if isinstance(data, bytes) or data.is_file():
            body = data if isinstance(data, bytes) else data.read_bytes()
            self.admin.put_object(Bucket=bucket, Key=key, Body=body)
        else:
            for each in data.iterdir():
                self.put(f"{key}/{each.name}", each, bucket)
        return f"s3://{bucket}/{key}"

    def presigned(self, key):
        return self.admin.generate_presigned_url("get_object", {"Bucket": "models", "Key": key})

    def close(self):
        self.process.kill()
        self.process.wait()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up."""


class Relay(_Server):
    """Counts what a server sends. `cuts` gets the count, and says whether to drop a connection."""

    def __init__(self, port):
        super().__init__(None)
        self.port, self.sent, self.dropped, self.cuts = port, 0, 0, lambda sent: False
        self._lock = threading.Lock()

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if ready is server:
                    with self._lock:
                        self.sent += len(data)
                        if self.cuts(self.sent):
                            self.dropped += 1
                            return
                (client if ready is server else server).sendall(data)


class WebServer(_Server):
    """Serves a folder, and ignores conditions. It also lists as Azure does, two names a page."""

    def __init__(self, root, certificate=None):
        super().__init__(_Files)
        self.root, self.requests, self.before = root, [], lambda request: None
        self.ranges = self.tags = self.dates = True
        # For a request: further headers, and where to redirect it. For a body: whether to cut it.
        self.headers, self.redirects, self.drops = lambda _: {}, lambda _: None, lambda _: False
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http", "https")


def _tag(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()[:32]


def _date(file):
    return email.utils.formatdate(file.stat().st_mtime, usegmt=True)


class _Files(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, url = self.server, urllib.parse.urlsplit(self.path)
        server.requests.append((self.path, {k.lower(): v for k, v in self.headers.items()}))
        server.before(self)
        if location := server.redirects(self):
            return self._send(302, b"", {"Location": location})
        file = server.root / urllib.parse.unquote(url.path).strip("/")
        query = dict(urllib.parse.parse_qsl(url.query))
        if query.get("comp") == "list":
            return self._send(200, self._listing(file, query).encode())
        if not file.is_file():
            return self._send(404, b"")
        data = file.read_bytes()
        headers = {"ETag": f'"{_tag(file)}"'} if server.tags else {}
        headers |= {"Last-Modified": _date(file)} if server.dates else {}
        headers |= server.headers(self)
        if not server.ranges:
            return self._send(200, data, headers)
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {start}-{min(last, len(data) - 1)}/{len(data)}"
        self._send(206, data[start : last + 1], headers)

    def _listing(self, container, query):
        folder, start = container / query.get("prefix", ""), int(query.get("marker", 0))
        everything = (each for each in folder.rglob("*") if each.is_file())
        found = sorted(folder.glob("*") if "delimiter" in query else everything)
        text = ""
        for each in found[start : start + 2]:
            name = escape(str(each.relative_to(container)))
            if each.is_dir():
                text += f"<BlobPrefix><Name>{name}/</Name></BlobPrefix>"
                continue
            text += (
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{_date(each)}</Last-Modified>"
                f"<Etag>{_tag(each)}</Etag><Content-Length>{each.stat().st_size}</Content-Length>"
                "<Content-Type>a/b</Content-Type></Properties></Blob>"
            )
        more = f"<NextMarker>{start + 2}</NextMarker>" * (start + 2 < len(found))
        return f"<EnumerationResults><Blobs>{text}</Blobs>{more}</EnumerationResults>"

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in (*dict(headers).items(), ("Content-Length", len(body))):
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = self.server.drops(body)
        self.wfile.write(body[: len(body) // 2] if self.close_connection else body)

    def log_message(self, *arguments):
        pass


def self_signed(directory):
    """A file with a certificate for 127.0.0.1, and its key."""
    file = directory / "server.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=t"
    )
    extensions = "subjectAltName=IP:127.0.0.1", "basicConstraints=critical,CA:FALSE"
    more = ["-addext", extensions[0], "-addext", extensions[1], "-keyout", file, "-out", file]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)
    return file
