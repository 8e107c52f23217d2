"""Loading from object storage, against a real S3 server, and from web servers."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import sys
import traceback
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import safetensors.torch
import torch

import buckets
import weighthost
from chart import cannot_run
from processes import Daemon, assert_fails, eventually, weightctl
from weighthost._source import address
from weighthost._source.request import load_request
from weighthost.errors import OutOfMemoryError, SourceError, UsageError, WeightHostError
from weighthostd.config.parse import Flags, read_settings
from weighthostd.loader import formats, streams

MIB = 1 << 20
AS_S3 = {"x-amz-request-id": "1"}


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    try:
        import botocore  # noqa: F401
        import obstore  # noqa: F401
    except ImportError:
        cannot_run("the storage extra is missing")
    with contextlib.closing(buckets.Minio(tmp_path_factory.mktemp("minio"))) as server:
        yield server.prepare()


@pytest.fixture(autouse=True)
def relay(minio, monkeypatch, tmp_path):
    """s3:// leads to MinIO, through this."""
    from weighthost._source.storage import clients

    buckets.isolate(monkeypatch, tmp_path)
    monkeypatch.setitem(clients.RETRIES, "backoff", {"max_backoff": timedelta(seconds=0.1)})
    with buckets.Relay(minio.port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", buckets.USER)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", buckets.PASSWORD)
        yield relay


@pytest.fixture(scope="module")
def shared_daemon():
    """It has no credentials."""
    with contextlib.closing(Daemon("--device", "cpu")) as daemon:
        yield daemon.start()


@pytest.fixture
def daemon(shared_daemon):
    yield shared_daemon
    for name in {model.name for model in shared_daemon.client.list()}:
        shared_daemon.client.unload(name, force=True)


@pytest.fixture
def web(tmp_path):
    with buckets.WebServer(tmp_path) as server:
        yield server


def weights(seed, size=1024):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.rand(size // 16, generator=generator) for name in "abcd"}


def saved(seed, size=1024):
    return safetensors.torch.save(weights(seed, size))


def assert_hosts(daemon, name, tensors):
    with daemon.attach(name) as model:
        hosted = model.state_dict()
        assert hosted.keys() == tensors.keys()
        assert all(torch.equal(hosted[key], tensors[key]) for key in tensors)


def read(source, **options):
    """All that a loader would make of it."""
    with load_request(source, **options) as (request, fds):
        found = formats.read(request, fds)
        tensors = {view.name: view.storage.span.read() for view in found.views}
        files = {name: span.read() for name, span in (*found.files, *found.small_files)}
        return request.name, request.source.files, tensors, files, found.notes


def write(folder, *names):
    """Each file has weights, or text, of its own."""
    for seed, name in enumerate(names):
        name, text = name if isinstance(name, tuple) else (name, {"seed": seed})
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            safetensors.torch.save_file({f"w{seed}": torch.full([3], seed)}, folder / name)
        elif name.endswith((".bin", ".pt")):
            torch.save({f"w{seed}": torch.full([3], seed)}, folder / name)
        else:
            (folder / name).write_text(json.dumps(text))
    return folder


def test_an_object_is_fetched_once_and_nothing_of_it_is_kept(minio, relay, daemon):
    source = minio.put("big.safetensors", saved(1, 48 * MIB))
    done = daemon.ctl("load", source)
    assert "big@1 is ready" in done.stdout, done.stderr
    assert_hosts(daemon, "big", weights(1, 48 * MIB))
    assert 48 * MIB < relay.sent < 49 * MIB
    assert daemon.client.history("big")[0].source == source
    # A loader that had made a temporary file would not have stayed.
    eventually(daemon.idle_loaders)
    links = [each for each in Path(f"/proc/{daemon.process.pid}/fd").iterdir() if each.is_file()]
    assert sum(each.stat().st_size for each in links) < 51 * MIB

    relay.sent = 0
    assert "big@1 is already loaded" in daemon.ctl("load", source).stdout
    assert "48.0 MiB in 4 tensor(s)" in weightctl("inspect", source).stdout
    assert relay.sent < MIB / 4

    minio.put("big.safetensors", saved(2, 48 * MIB))
    progress = []
    assert daemon.client.load(source, "big", progress=lambda *at: progress.append(at)).version == 2
    assert_hosts(daemon, "big", weights(2, 48 * MIB))
    assert progress[-1] == (48 * MIB, 48 * MIB)
    assert relay.sent < 53 * MIB


SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = ("model.safetensors.index.json", {"weight_map": {"w0": SHARDS[0], "w1": SHARDS[1]}})
LIBRARY = [*SHARDS, INDEX, "config.json", "tokenizer.json", "1_Pooling/config.json"]
PIPELINE = [
    ("model_index.json", {"unet": ["diffusers", "U"], "vae": ["diffusers", "V"]}),
    *("unet/diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors"),
    *("unet/config.json", "vae/diffusion_pytorch_model.bin"),
]
VARIANTS = ["model.safetensors", "model.fp16.safetensors", "config.json", "secret.txt", "._a.pt"]
FOLDERS = {
    "shards": ([*LIBRARY, "checkpoint-1/config.json", "a/b/c/config.json"], "", {}),
    "index": (LIBRARY, INDEX[0], {}),
    "one shard": (LIBRARY, SHARDS[0], {}),
    "default": (VARIANTS, "", {}),
    "variant": (VARIANTS, "", {"variant": "fp16"}),
    "no variant": (VARIANTS, "", {"variant": "int8"}),
    "usual name": (VARIANTS, "model.fp16.safetensors", {}),
    "own name": (["own.safetensors", "config.json"], "own.safetensors", {}),
    "choice in a file": (VARIANTS, "model.safetensors", {"variant": "fp16"}),
    "pipeline": (PIPELINE, "", {"variant": "fp16"}),
    "subfolder": (PIPELINE, "", {"subfolder": "./unet/"}),
    "no subfolder": (PIPELINE, "", {"subfolder": "text"}),
    "only below": (PIPELINE[1:], "", {}),
    "several": (["a.pt", "b.pt"], "", {}),
    "trainer": (["a.pt", "optimizer.pt"], "", {}),
    "ranks": (["consolidated.00.pth", "consolidated.01.pth"], "consolidated.00.pth", {}),
    "named": (["x/y.bin", ("config.json", {"transformers_weights": "x/y.bin"})], "", {}),
    "outside": ([("config.json", {"transformers_weights": "../y.bin"})], "", {}),
    "odd a+b%41#?é*[x]@": (["c d+%20#?ü.safetensors"], "", {}),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_a_bucket_gives_what_a_disk_gives(minio, tmp_path, case):
    names, inner, options = FOLDERS[case]
    folder = write(tmp_path / case, *names)
    prefix = minio.put(case, folder)
    minio.put(f"{case}/", b"")  # As a console's "create folder" does.
    minio.put(f"{case}-sibling/model.safetensors", saved(1))

    def outcome(root):
        try:
            return read(f"{root}/{inner}" if inner else root, **options)
        except WeightHostError as error:
            return type(error), str(error).replace(root, "ROOT")

    assert outcome(prefix) == outcome(str(folder))


@pytest.mark.slow
def test_a_distributed_checkpoint(minio, tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save(weights(1), checkpoint_id=tmp_path / "dcp", no_dist=True)
    source = minio.put("dcp", tmp_path / "dcp")
    assert read(f"{source}/") == read(f"{source}/__0_0.distcp") == read(tmp_path / "dcp")


@pytest.mark.slow
def test_a_listing_of_several_pages(minio, tmp_path):
    """A page has 1,000 names, and these come before the weights."""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: minio.put(f"paged/a{index}", b"."), range(1001)))
    folder = write(tmp_path / "paged", "z.safetensors")
    assert read(minio.put("paged", folder)) == read(folder)


def test_a_package_and_its_weights(minio, daemon, package, tmp_path):
    path = package("relu", "cpu")
    source, local = minio.put("mlp.pt2", path), daemon.client.load(path, "local")
    with (
        weighthost.load_package(source, socket=daemon.socket) as model,
        weighthost.load_package(source, socket=daemon.socket) as again,
    ):
        assert model.name == again.name != local.name
        digests = [daemon.client.history(name)[-1].digest for name in (model.name, "local")]
        assert digests[0] == digests[1]
        halved = {name: each / 2 for name, each in model.state_dict().items()}
    assert daemon.client.load(minio.put("half", safetensors.torch.save(halved)), "local").runners
    assert_hosts(daemon, "local", halved)


def test_a_wrong_key_or_a_missing_object_changes_nothing(minio, daemon, monkeypatch, tmp_path):
    source = minio.put("kept.safetensors", saved(1))
    daemon.client.load(source, "kept")
    write(tmp_path / "torn", *LIBRARY).joinpath(SHARDS[1]).unlink()
    for wrong, phrase in {
        "s3://models/absent": "s3://models/absent: it does not exist .404 Not Found, NoSuchKey",
        "s3://absent": "NoSuchBucket",
        "s3://": "write s3://bucket/key",
        "s3://models/a//b": "an empty part",
        minio.put("empty.pt", b""): "it is empty",
        minio.put("cut.safetensors", saved(1)[:-1]): "cut off",
        minio.put("torn", tmp_path / "torn"): f"{SHARDS[1]} is missing",
        "s3a://models/a": "use s3://",
        Path(source): "is a str, not a Path",
    }.items():
        with pytest.raises((SourceError, UsageError), match=phrase):
            daemon.client.load(wrong, "kept")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    done = daemon.ctl("load", source, "--name", "kept")
    assert_fails(done, "access was refused", "SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY")
    assert "a-wrong-secret" not in done.stderr
    assert daemon.states() == {"kept@1": "ready"}
    assert_hosts(daemon, "kept", weights(1))


def test_an_overwritten_object_is_an_error(minio, relay, daemon):
    daemon.client.load(minio.put("moving", saved(1)), "moving")
    source, other = minio.put("moving", saved(2, 24 * MIB)), [saved(3, 24 * MIB)]

    def overwrite(sent):
        """Part way through the tensors. One range is then asked for again."""
        return sent > 8 * MIB and other and minio.put("moving", other.pop())

    relay.cuts = overwrite
    with pytest.raises(SourceError, match="moving: it changed while it was being read"):
        daemon.client.load(source, "moving")
    assert_hosts(daemon, "moving", weights(1))
    daemon.client.load(source, "moving")
    assert_hosts(daemon, "moving", weights(3, 24 * MIB))


def test_dropped_connections_are_taken_up_again(minio, relay, daemon):
    source, marks = minio.put("flaky", saved(1, 24 * MIB)), [n * MIB for n in (20, 12, 6, 2, 0)]
    relay.cuts = lambda sent: marks and sent > marks[-1] and [marks.pop()]
    daemon.client.load(source, "flaky")
    assert relay.dropped == 5
    assert_hosts(daemon, "flaky", weights(1, 24 * MIB))

    relay.sent, relay.cuts = 0, lambda sent: sent > 8 * MIB
    resident = daemon.client.status().resident_bytes
    with pytest.raises(SourceError, match="the connection was dropped, again and again"):
        daemon.client.load(minio.put("flaky", saved(2, 24 * MIB)), "flaky")
    assert daemon.client.status().resident_bytes == resident
    assert_hosts(daemon, "flaky", weights(1, 24 * MIB))


def test_a_profile_is_found_as_the_aws_cli_finds_it(minio, relay, monkeypatch, tmp_path):
    source = minio.put("profiled", saved(1))
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[profile lab]\nendpoint_url = {relay.url}\n")
    keys = f"aws_access_key_id = {buckets.USER}\naws_secret_access_key = {buckets.PASSWORD}"
    (tmp_path / ".aws/credentials").write_text(f"[lab]\n{keys}\n")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert [*read(source)[2]] == [*"abcd"]
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(SourceError, match=r"profile \(absent\) could not be found"):
        read(source)


def test_a_public_folder_needs_no_keys_and_no_right_to_list(minio, monkeypatch, tmp_path):
    source = minio.put("open", folder := write(tmp_path / "open", *LIBRARY), "public")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    *found, (note,) = read(source)
    assert (*found, ()) == read(folder)
    assert "cannot be listed" in note


def test_gs(minio, monkeypatch, tmp_path):
    """MinIO speaks the XML interface that Google's storage has too."""
    minio.put("g", folder := write(tmp_path / "g", *PIPELINE), "public")
    account = {"gcs_base_url": minio.url, "disable_oauth": True}
    account |= dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    minio.allow_anybody("s3:GetObject", "s3:ListBucket")
    try:
        assert read("gs://public/g") == read(folder)
    finally:
        minio.allow_anybody("s3:GetObject")


def test_az(web, monkeypatch, tmp_path):
    folder = write(tmp_path / "container/z", *LIBRARY)
    key = base64.b64encode(b"made up").decode()
    settings = f"AccountName=lab;AccountKey={key};BlobEndpoint={web.url};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", settings)
    assert read("az://container/z") == read(folder)
    assert all(headers["authorization"].startswith("SharedKey lab:") for _, headers in web.requests)


def test_a_redirect_gets_no_sas_token(web, monkeypatch, tmp_path):
    folder = write(tmp_path / "container/z 1%41", *LIBRARY)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "lab")
    monkeypatch.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", web.url)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "?sig=secret%2B")
    with buckets.WebServer(tmp_path) as mirror:
        web.redirects = lambda request: mirror.url + request.path.replace("sig=secret%2B", "")
        assert read("az://container/z 1%41") == read(folder)
        with pytest.raises(SourceError, match=r"az://container/absent: .*404.*the address$"):
            read("az://container/absent")
    assert all("sig=secret%2B" in path for path, _ in web.requests)
    assert mirror.requests and "secret" not in repr(mirror.requests)


def test_https_checks_the_certificate_and_finds_a_folders_files(monkeypatch, tmp_path):
    certificate = buckets.self_signed(tmp_path)
    with buckets.WebServer(tmp_path, certificate) as web:
        with pytest.raises(SourceError, match="certificate is not trusted"):
            read(f"{web.url}/a")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        for name, files in (("a b", LIBRARY), ("pipeline", PIPELINE)):
            folder = write(tmp_path / name, *files)
            assert read(f"{web.url}/{urllib.parse.quote(name)}/?t=1")[:4] == read(folder)[:4]
        assert all(path.endswith("?t=1") for path, _ in web.requests)


@pytest.mark.parametrize("query", ["", "?signed"])
@pytest.mark.parametrize("tags", [True, False])
def test_a_server_that_ignores_conditions_gives_no_mixture(web, daemon, tmp_path, tags, query):
    (file := tmp_path / "w").write_bytes(saved(1, MIB))
    web.tags, count = tags, itertools.count()

    def overwrite(request):
        if next(count) == 4:
            (new := tmp_path / "new").write_bytes(saved(2, MIB))
            os.utime(new, (1, 1))
            new.replace(file)

    web.before = overwrite
    with pytest.raises(SourceError, match="it changed while it was being read"):
        daemon.client.load(f"{web.url}/w{query}")
    assert "http://, where others" in daemon.client.load(f"{web.url}/w").notes[0]
    assert_hosts(daemon, "w", weights(2, MIB))


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"ETag": 'W/"weak"'},
        {"ETag": f'"{"d41d8cd9" * 4}"'},
        {"ETag": '"1-100000"', **AS_S3},
        {"ETag": f'"{"0" * 32}-1"', **AS_S3},
    ],
)
def test_a_web_servers_word_does_not_prove_that_a_source_is_unchanged(
    web, daemon, tmp_path, monkeypatch, headers
):
    """nginx makes its tags of the date and the size, and Starlette of a hash of those.

    So do gateways that speak S3 for a file system, unless they give a constant.
    """
    monkeypatch.setattr("weighthost._source.storage.blocks._RANGE_BYTES", MIB // 2)
    web.tags, tensors = False, weights(1, MIB)
    web.headers = lambda request: headers
    for version in (1, 2):
        tensors["b"][-1] = version
        safetensors.torch.save_file(tensors, tmp_path / "w")
        os.utime(tmp_path / "w", (1, 1))
        for _ in range(2):
            assert daemon.client.load(f"{web.url}/w", tmp_path.name).version == version
        assert_hosts(daemon, tmp_path.name, tensors)
    assert "no strong ETag" in read(f"{web.url}/w")[-1][-1]


@pytest.mark.parametrize("request_number", [2, 4, 7])
def test_an_overwrite_that_keeps_the_size_date_and_tag_gives_no_mixture(
    web, tmp_path, monkeypatch, request_number
):
    """While the file is being hashed, and while the loader reads it."""
    monkeypatch.setattr("weighthost._source.storage.blocks._RANGE_BYTES", MIB // 2)
    monkeypatch.setattr("weighthost._source.storage.blocks.REQUESTS_AT_ONCE", 1)
    web.dates, web.headers = False, lambda request: {"ETag": '"same"'}
    (tmp_path / "w").write_bytes(saved(1, 2 * MIB))

    def overwrite(request):
        if len(web.requests) == 2 + request_number:
            (tmp_path / "w").write_bytes(saved(2, 2 * MIB))

    web.before = overwrite
    with pytest.raises(SourceError, match="it changed while it was being read"):
        read(f"{web.url}/w")
    assert read(f"{web.url}/w")[2] == read(tmp_path / "w")[2]


def test_a_folder_whose_upload_is_under_way_is_refused(minio, web, daemon, tmp_path):
    folder = write(tmp_path / "rising", *LIBRARY)
    source, first = minio.put("rising", folder), (folder / SHARDS[0]).read_bytes()
    second = safetensors.torch.save({"w0": torch.full([3], 7)})

    def load_after(place, name, change):
        """The change comes after the last read."""
        with load_request(place, "rising") as (request, fds):
            formats.read(request, fds)
            streams.confirm(request, fds)
            (folder / name).write_bytes(change)
            minio.put(f"rising/{name}", change)
            streams.confirm(request, fds)

    url = f"{web.url}/rising"
    for place, shard, new in ((source, second, "vocab.json"), (url, first, "merges.txt")):
        load_after(place, "train.log", shard)
        for name, change in ((SHARDS[0], shard), (new, b"{}")):
            with pytest.raises(SourceError, match=f"its {name} changed .* let its upload finish"):
                load_after(place, name, change)

    # Nothing changes during this load, but one shard is new and the other is on its way.
    daemon.client.load(source)
    minio.put(f"rising/{SHARDS[0]}", second)
    minio.admin.create_multipart_upload(Bucket="models", Key=f"rising/{SHARDS[1]}")
    with pytest.raises(SourceError, match=f"a newer {SHARDS[1]} is only partly uploaded"):
        daemon.client.load(source, "rising")
    assert daemon.states() == {"rising@1": "ready"}
    # That upload is given up, and another succeeds.
    minio.put(f"rising/{SHARDS[1]}", folder / SHARDS[1])
    assert daemon.client.load(source, "rising").version == 2


def test_an_object_stores_tag_spares_a_second_fetch_of_a_url(minio, relay, daemon):
    minio.put("anybodys", saved(1, 4 * MIB), "public")
    for _ in range(2):
        assert daemon.client.load(f"{relay.url}/public/anybodys").version == 1
    assert 4 * MIB < relay.sent < 5 * MIB


@pytest.mark.parametrize(("tags", "path"), [(False, "w"), (True, "w?signed")])
def test_a_dropped_connection_is_taken_up_again_where_obstore_does_not(web, tmp_path, tags, path):
    (tmp_path / "w").write_bytes(saved(1, MIB))
    count, web.tags = itertools.count(), tags
    web.drops = lambda body: len(body) > 1000 and next(count) % 3 < 2
    assert read(f"{web.url}/{path}")[2] == read(tmp_path / "w")[2]
    web.drops = lambda body: len(body) > 1000
    with pytest.raises(SourceError, match="the connection was dropped, again and again"):
        read(f"{web.url}/{path}")


def test_a_redirect_takes_no_secret_to_another_server(web, tmp_path):
    folder = write(tmp_path / "m", *LIBRARY)
    source = f"{web.url}/old?token=secret".replace("://", "://me:secret@")
    with buckets.WebServer(tmp_path) as mirror:

        def redirect(request):
            path, _, query = request.path.partition("?")
            if path.startswith("/old"):
                return f"{path.replace('/old', '/m')}?{query}"
            return f"{mirror.url}{path}?signature=own"

        web.redirects = redirect
        assert read(source)[1:4] == read(folder)[1:4]
    assert all("authorization" in headers for _, headers in web.requests)
    assert not any("authorization" in headers for _, headers in mirror.requests)
    assert "secret" not in repr(mirror.requests)


@pytest.mark.parametrize("headers", [{}, AS_S3])
@pytest.mark.parametrize("source", ["http://HOST/w?token=secret", "http://me:secret@HOST/w"])
def test_a_redirect_half_way_through_a_load_takes_no_secret_either(web, tmp_path, source, headers):
    (tmp_path / "w").write_bytes(saved(1, MIB))
    web.headers = lambda request: headers
    with (
        buckets.WebServer(tmp_path) as mirror,
        load_request(source.replace("HOST", web.url.removeprefix("http://"))) as (request, fds),
    ):
        web.redirects = lambda request: f"{mirror.url}/w"
        found = {view.name: view.storage.span.read() for view in formats.read(request, fds).views}
    assert found == read(tmp_path / "w")[2]
    assert mirror.requests and "secret" not in repr(mirror.requests)
    assert not any("authorization" in sent for _, sent in mirror.requests)


@pytest.mark.parametrize("folder", ["m", "moved"])
def test_connections_do_not_grow_with_the_number_of_shards(web, tmp_path, folder):
    shards = {f"w{at}": f"model-{at + 1}-of-60.safetensors" for at in range(60)}
    write(
        tmp_path / "m", *shards.values(), ("model.safetensors.index.json", {"weight_map": shards})
    )
    web.redirects = lambda request: "/moved/" in request.path and request.path.replace("moved", "m")
    before = len(os.listdir("/proc/self/fd"))
    with load_request(f"{web.url}/{folder}"):
        eventually(lambda: len(os.listdir("/proc/self/fd")) < before + 40)


def test_a_redirect_is_asked_for_again_once_it_has_expired(web, tmp_path):
    (tmp_path / "first").write_bytes(saved(1))
    web.redirects = lambda request: request.path == "/w" and f"/{next(tmp_path.iterdir()).name}"
    with load_request(f"{web.url}/w") as (request, fds):
        (tmp_path / "first").rename(tmp_path / "second")
        assert [view.name for view in formats.read(request, fds).views] == [*"abcd"]
    web.redirects = lambda request: "/w"
    with pytest.raises(SourceError, match="redirects again and again"):
        read(f"{web.url}/w")


@pytest.mark.parametrize("scheme", ["http", "s3", "hf", "ftp"])
@pytest.mark.parametrize(
    "password", ["se/cret", "se?cret", "se#cret", "/secret", "se/c@ret", "12/secret", "s@e/cret"]
)
def test_a_password_that_breaks_an_address_is_not_shown(web, scheme, password):
    source = f"{web.url}/w".replace("http://", f"{scheme}://me:{password}@")
    with pytest.raises(UsageError, match=rf"the password in {scheme}://\.\.\. cannot be used"):
        read(source)
    assert address.shown(source) == f"{scheme}://..." and not web.requests
    assert address.shown(plain := f"{web.url}/net@2/w") == plain


def test_secrets_from_elsewhere_are_not_shown(web, monkeypatch):
    """In a redirect, in a query that was pasted after a key, and in the hub's library's errors."""
    import huggingface_hub

    def fail(*arguments, **options):
        raise OSError("403 for 'https://me:secret@cdn.example/a?sig=secret', url: /a?Policy=secret")

    monkeypatch.setattr(huggingface_hub, "model_info", fail)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    web.redirects = lambda request: request.path == "/w" and web.url.replace("//", "//me:secret@")
    for source in (f"{web.url}/w", "s3://models/w?sv=1&sig=secret", "hf://org/name"):
        with pytest.raises(SourceError, match=r"40[34]") as caught:
            read(source)
        assert "secret" not in str(caught.value)


AZURE = "AZURE_STORAGE_CONNECTION_STRING"


@pytest.mark.parametrize(
    ("variable", "value", "endpoint"),
    [
        (AZURE, "AccountName=lab;EndpointSuffix=core.example", "https://lab.blob.core.example"),
        (AZURE, "defaultendpointsprotocol=http;endpointsuffix=example", "http://own.blob.example"),
        (AZURE, "BlobEndpoint=https://a.example;EndpointSuffix=b.example", "https://a.example"),
        ("AZURE_STORAGE_SERVICE_ENDPOINT", "https://c.example", "https://c.example"),
    ],
)
def test_another_clouds_keys_are_not_for_the_public_one(monkeypatch, variable, value, endpoint):
    """Makes a client, and no request."""
    from weighthost._source.storage import clients

    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "own")
    monkeypatch.setenv("AZURE_STORAGE_KEY", base64.b64encode(b"made up").decode())
    monkeypatch.setenv(variable, value)
    assert clients.bucket("az", "models").config["endpoint"] == endpoint


@pytest.mark.parametrize(
    ("profile", "endpoint"),
    [
        ("region = cn-north-1", "https://models.s3.cn-north-1.amazonaws.com.cn"),
        ("use_fips_endpoint = true", "https://models.s3-fips.us-east-1.amazonaws.com"),
        ("endpoint_url = http://lab.example", "http://lab.example/models"),
        (
            "endpoint_url = http://lab.example\ns3 =\n  addressing_style = virtual",
            "http://models.lab.example",
        ),
    ],
)
def test_a_buckets_address_is_the_aws_clis(monkeypatch, tmp_path, profile, endpoint):
    """Makes a client, and signs a URL. Neither is a request."""
    import obstore

    from weighthost._source.storage import clients

    monkeypatch.delenv("AWS_ENDPOINT_URL")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[default]\n{profile}\n")
    url = obstore.sign(clients.S3("models").store, "GET", "key", timedelta(minutes=1))
    assert url.startswith(f"{endpoint}/key?")


def test_an_endpoint_for_s3_alone(minio, relay, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", relay.url)
    assert [*read(minio.put("alone", saved(1)))[2]] == [*"abcd"]


@pytest.mark.skipif(os.getuid() != 0, reason="takes root, to become other users")
def test_one_users_word_for_an_object_binds_no_other(web, new_daemon, new_worker, tmp_path):
    daemon = new_daemon("--device", "cpu", "--load-group", "64000").start()
    daemon.directory.chmod(0o755)
    web.tags, web.headers = False, lambda request: {"ETag": f'"{"a" * 32}"', **AS_S3}

    def load(worker, seed):
        """Each user is served other bytes under the same address and tag."""
        (tmp_path / "w").write_bytes(saved(seed))
        return worker(f"weighthost.Client().load('{web.url}/w', 'w').version")

    root, first, second = (new_worker(daemon.socket) for _ in range(3))
    for uid, worker in enumerate((first, second), 64001):
        load(worker, 0)  # As root, since that user may not be able to read Python's modules.
        worker(f"os.setgroups([64000]); os.setgid({uid}); os.setuid({uid})")
    assert load(first, 1) == 1  # Root's word holds for everybody.
    daemon.client.unload("w")
    assert [load(first, 1), load(first, 1), load(second, 2), load(root, 3)] == [2, 2, 3, 4]
    assert_hosts(daemon, "w", weights(3))


def test_what_needs_a_listing_says_so(web, tmp_path):
    write(tmp_path, "dcp/.metadata", "dcp/__0_0.distcp", "own/a.pt", "hf/a.pt", "hf/config.json")
    write(tmp_path, "ranks/consolidated.00.pth", "ranks/consolidated.01.pth")
    for path in ("dcp", "dcp/.metadata", "dcp/__0_0.distcp"):
        with pytest.raises(SourceError, match=r"distributed checkpoint.*download the folder"):
            read(f"{web.url}/{path}")
    for path, phrase in {
        "own": "404.*cannot be listed.*name the weights' file",
        "hf": "no weights.*cannot be listed.*name the weights' file",
        "absent.pt": "check the address$",
        "ranks/consolidated.00.pth": "one rank's part",
    }.items():
        with pytest.raises(SourceError, match=phrase):
            read(f"{web.url}/{path}")


def test_servers_that_will_not_do(web, tmp_path):
    (tmp_path / "w").write_bytes(saved(1))
    web.tags = web.dates = False
    with pytest.raises(SourceError, match="no ETag or date"):
        read(f"{web.url}/w")
    web.ranges = False
    with pytest.raises(SourceError, match="sends no ranges"):
        read(f"{web.url}/w")


def test_secrets_in_a_url_are_never_shown_or_stored(minio, relay, web, new_daemon, tmp_path):
    minio.put("signed a+b.safetensors", saved(1))
    url = minio.presigned("signed a+b.safetensors")
    (tmp_path / "w").write_bytes(saved(2))
    with_password = f"{web.url}/w".replace("://", "://me:p%40ssword@")
    daemon = new_daemon("--device", "cpu")
    daemon.configure(f'[models.good]\nsource = "{url}"\n[models.bad]\nsource = "{url}0"').start()
    assert_hosts(daemon, "good", weights(1))
    assert daemon.client.load(url).name == "signed a+b"
    assert daemon.client.load(f"{url}#x").version == daemon.client.load(with_password).version == 1
    assert base64.b64decode(web.requests[0][1]["authorization"].split()[1]) == b"me:p@ssword"

    relay.cuts, said = lambda sent: True, []
    for wrong in (f"{url}0", url.replace(minio.url, relay.url), f"{url}\0", Path(url)):
        with pytest.raises(WeightHostError) as caught:
            daemon.client.load(wrong)
        said += traceback.format_exception(caught.value)
    for mistake in (
        f'source = "{url}',
        f'source = ["{with_password}"]',
        f"source = {url[:9]}?X-Amz",
    ):
        (tmp_path / "wrong.toml").write_text(f"[models.m]\n{mistake}\n")
        with pytest.raises(UsageError) as caught:
            read_settings(Flags(config=str(tmp_path / "wrong.toml")))
        said.append(str(caught.value))
    eventually(lambda: "has not expired" in daemon.log)
    said += daemon.log, repr([daemon.client.history("good"), daemon.client.list()])
    said += repr(daemon.client.status()), daemon.client.metrics()
    said += (repr(each.read_bytes()) for each in daemon.directory.rglob("*.model"))
    for secret in ("X-Amz", url[-20:], "ssword", buckets.USER):
        assert secret not in "".join(said)


def test_a_configured_model_is_fetched_again_only_if_need_be(minio, relay, new_daemon):
    source = minio.put("configured", saved(1, 4 * MIB))
    daemon = new_daemon("--device", "cpu").supervised()
    daemon.configure(f'[models.m]\nsource = "{source}"').start()
    assert_hosts(daemon, "m", weights(1, 4 * MIB))

    relay.sent = 0
    daemon.kill().start()
    eventually(lambda: relay.sent and not daemon.children())
    assert daemon.states() == {"m@1": "ready"}
    assert relay.sent < MIB

    minio.put("configured", saved(2, 4 * MIB))
    daemon.configure(f'[models.m]\nsource = "{source}"')
    eventually(lambda: daemon.states() == {"m@2": "ready"})

    daemon.stop()
    daemon.manager.close()
    daemon.manager = None  # And with it the memory.
    daemon.start().client.wait(ready=True)
    assert_hosts(daemon, "m", weights(2, 4 * MIB))


def test_the_budget_is_asked_before_the_download(minio, relay, new_daemon):
    daemon = new_daemon("--device", "cpu", "--budget", "12MiB").start()
    daemon.client.load(minio.put("first", saved(1, 8 * MIB)))
    relay.sent = 0
    with pytest.raises(OutOfMemoryError, match="came from object storage"):
        daemon.client.load(minio.put("second", saved(2, 8 * MIB)))
    assert relay.sent < MIB
    with pytest.raises(WeightHostError, match="came from object storage"):
        daemon.client.park("first")
    assert_hosts(daemon, "first", weights(1, 8 * MIB))


def test_a_full_temporary_directory_is_named(minio, monkeypatch, tmp_path):
    source = minio.put("p.pt", write(tmp_path, "p.pt") / "p.pt")
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(SourceError, match="larger TMPDIR"):
        read(source)


def test_a_forked_child_is_told_and_does_not_hang(minio):
    read(source := minio.put("forked", saved(1)))
    if not (child := os.fork()):
        try:
            read(source)
        finally:
            os._exit("forked after" not in str(sys.exception()))
    assert os.waitpid(child, 0)[1] == 0


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(SourceError, match="needs obstore; install weighthost's `storage` extra"):
        read("s3://models/a")


@pytest.mark.slow
def test_from_pretrained(minio, daemon, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)
    (model := transformers.GPT2Model(config).eval()).save_pretrained(tmp_path / "gpt")
    source, socket = minio.put("gpt", tmp_path / "gpt"), daemon.socket
    assert weighthost.from_pretrained(transformers.AutoConfig, source, socket=socket).n_embd == 8
    shared = weighthost.from_pretrained(transformers.AutoModel, source, socket=socket)
    tokens = torch.tensor([[1, 2]])
    torch.testing.assert_close(shared(tokens.to(shared.device))[0].cpu(), model(tokens)[0])
    assert len({each.name for each in daemon.client.list()}) == 1
