"""Which files of a folder or a repository are taken."""

import contextlib
import http.server
import json
import os
import threading

import pytest
import safetensors.torch
import torch

import weighthost
from processes import assert_fails, weightctl
from weighthost._protocol import MAX_FILES, MAX_REQUEST_BYTES, messages
from weighthost._protocol.loading import MAX_SMALL_BYTES, MAX_SMALL_FILES
from weighthost._source import open_source
from weighthost._source.request import load_request
from weighthostd.loader import formats


def weights(value):
    return safetensors.torch.save({"w": torch.full((2,), float(value))})


def make(folder, files):
    """Each of `files` is a name alone, which gets weights, or a name with its contents."""
    for number, file in enumerate(files):
        name, data = (file, weights(number)) if isinstance(file, str) else file
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return folder


def index(shard):
    return {"weight_map": {"w": shard}}


def taken(source, **options):
    """The request, its tensors' names, its notes, and its other files, as the loader reads them."""
    with load_request(source, **options) as (request, fds):
        found = formats.read(request, fds)
        files = {name: span.read() for name, span in found.small_files + found.files}
    return request, [view.name for view in found.views], " ".join(found.notes), files


SHARD = "model.fp16-00001-of-00002.safetensors"
RANKS = [f"shard-0000{rank}-model-00001-of-00001.safetensors" for rank in (1, 2)]
NAMED = ("config.json", {"transformers_weights": "b.safetensors"})


@pytest.mark.parametrize(
    ("files", "options", "note"),
    [
        (["NET.SAFETENSORS"], {}, ""),
        (["last.ckpt", "optimizer.pt", "rng_state_0.pth", "training_args.bin"], {}, ""),
        (["net.safetensors", ("._net.safetensors", b"\0\5")], {}, ""),
        (["consolidated.safetensors", "old.pt"], {}, "also holds old.pt"),
        (["b.safetensors", "model.safetensors", NAMED], {}, ""),
        (["model.safetensors", "model.ema.safetensors"], {}, "variant ema; --variant"),
        (["model.ema.safetensors", "model.safetensors"], {"variant": "ema"}, ""),
        (["diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors"], {}, "fp16"),
        (["model.fp16.safetensors"], {}, ""),
        (["model.safetensors", "pytorch_model.bin"], {}, ""),
        (
            ["model.safetensors", ("model.safetensors.index.json", index(SHARD)), SHARD],
            {},
            "also holds model.safetensors.index.json; name a file",
        ),
        (["model.bin", "model.ema.safetensors"], {}, "variant ema"),
        ([("model.safetensors.index.fp16.json", index(SHARD)), SHARD], {}, ""),
        (
            [("model.safetensors.fp16.index.json", index(SHARD)), SHARD, "model.safetensors"],
            {"variant": "fp16"},
            "",
        ),
        (["unet/model.safetensors", "model.safetensors"], {"subfolder": "unet"}, ""),
    ],
)
def test_the_first_file_is_the_one_taken(tmp_path, files, options, note):
    request, names, notes, _ = taken(make(tmp_path, files), **options)
    first = files[0] if isinstance(files[0], str) else files[0][0]
    assert (os.path.join(request.source.path, request.source.files[0]), names) == (
        str(tmp_path / first),
        ["w"],
    )
    assert note in notes if note else not notes


@pytest.mark.parametrize(
    ("files", "inside", "options", "phrase"),
    [
        (["a.ckpt", "b.ckpt"], "", {}, "a.ckpt, b.ckpt; name the one"),
        ([SHARD], "", {}, "but no index"),
        ([SHARD], SHARD, {}, "one shard of several"),
        (["consolidated.00.pth", "consolidated.01.pth"], "consolidated.00.pth", {}, "one rank's"),
        (["consolidated.01.pth"], "", {}, "one rank's"),
        (RANKS, "", {}, "one rank's part.*enable_consolidation"),
        (RANKS[:1], RANKS[0], {}, "one rank's part.*enable_consolidation"),
        (["shard-00001-model-00001-of-00002.safetensors"], "", {}, "enable_consolidation"),
        ([".metadata"], ".metadata", {}, r"no \.distcp files"),
        (["model.a.bin", "model.b.safetensors"], "", {}, "only the variants a, b"),
        (["model.safetensors", "model.a.bin"], "", {"variant": "b"}, "no variant 'b'; it has a"),
        (["model.safetensors"], "model.safetensors", {"variant": "a"}, "within a folder"),
        (["b.safetensors", NAMED], "", {"variant": "a"}, "leave --variant out"),
        ([("config.json", {"transformers_weights": "../x"})], "", {}, "outside its own folder"),
        (["vae/a.bin"], "", {}, "has some in vae; take one with --subfolder"),
        (["vae/a.bin"], "", {"subfolder": "unet"}, "no 'unet'; there are weights in vae"),
        (["vae/a.bin"], "vae", {"subfolder": ".."}, "not inside the source"),
        (["__0_0.distcp"], "", {}, "hidden file .metadata"),
        (["a.bin", ("config.json", b"")], "", {}, "config.json is not valid JSON"),
        (["a.bin"], "missing/../a.bin", {}, "No such file"),
        (["a.bin"], "a\0", {}, "null character"),
    ],
)
def test_a_doubt_is_refused(tmp_path, files, inside, options, phrase):
    with pytest.raises(weighthost.WeightHostError, match=phrase):
        taken(make(tmp_path, files) / inside, **options)


def test_a_path_through_a_link_is_resolved_as_by_open(tmp_path):
    make(tmp_path, ["a.bin", "runs/a.bin", "runs/7/b.bin"])
    (tmp_path / "latest").symlink_to("runs/7")
    with load_request(path := tmp_path / "latest/../a.bin") as (request, (fd,)):
        assert os.pread(fd, 999, 0) == path.read_bytes() == weights(1)
        assert request.source.path == str(tmp_path / "runs/a.bin")


HOSTED = {
    "config.json": b'{"top": 1}',
    "tokenizer.json": b"{}",
    "spiece.model": b"\0",
    "modeling_net.py": b"raise SystemExit",
    "1_Pooling/config.json": b'{"top": 0}',
    "additional_chat_templates/tools.jinja": b"{{ x }}",
}
IGNORED = ("credentials.json", ".env", "README.md", "checkpoint-5/tokenizer.json", ".git/a.py")


def test_small_files(tmp_path):
    make(tmp_path, ["model.safetensors", "net.pt", *IGNORED, *HOSTED.items()])
    make(tmp_path, [("generation_config.json", b"\n"), ("tokenizer.json", b"\xef\xbb\xbf{}")])
    for source in (tmp_path, tmp_path / "model.safetensors"):
        _, _, notes, files = taken(source)
        assert files == HOSTED and "generation_config.json is empty" in notes
        # What a released client makes of them.
        assert {os.path.basename(n): d for n, d in files.items()}["config.json"] == b'{"top": 1}'
    assert taken(tmp_path / "net.pt")[3] == {}
    with open_source(tmp_path) as without:  # The daemon stores the fingerprint.
        assert without.origin == taken(tmp_path)[0].source and not without.small_files


def test_small_files_beyond_the_limits_are_named(tmp_path):
    shards = [f"model-{number:05}-of-{MAX_FILES:05}.safetensors" for number in range(MAX_FILES)]
    many = [(f"sub/{number:0110}.py", b"") for number in range(MAX_SMALL_FILES)]
    listed = ("model.safetensors.index.json", {"weight_map": dict(enumerate(shards))})
    make(tmp_path, [listed, *((s, b"") for s in shards), ("config.json", {}), "vocab.txt", *many])
    os.truncate(tmp_path / "vocab.txt", MAX_SMALL_BYTES + 1)
    with load_request(tmp_path) as (request, _):
        assert request.small_files == tuple(name for name, _ in many[:-1])
        assert f"vocab.txt, {many[-1][0]}" in request.source.notes[0]
        assert len(messages.REQUEST.pack(messages.Request(1, b"", 1, request))) < MAX_REQUEST_BYTES


def test_small_files_reach_a_client_and_outlast_an_update(daemon, tmp_path):
    make(tmp_path, ["m/model.safetensors", "new", *((f"m/{n}", d) for n, d in HOSTED.items())])
    assert "model.safetensors" in daemon.ctl("load", tmp_path / "m").stdout
    assert "already loaded" in daemon.ctl("load", tmp_path / "m").stdout
    for version in (1, 2):
        with daemon.attach("m") as model:
            assert (model.version, model._attached.lease.files()) == (version, HOSTED)
        daemon.client.load(tmp_path / "new", "m")
    before = daemon.client.load(tmp_path / "m", "m").version
    (tmp_path / "m/tokenizer.json").write_text("[]")
    assert daemon.client.load(tmp_path / "m", "m").version == before + 1


PIPELINE = [
    ("model_index.json", {"unet": ["diffusers", "U"], "text": ["t", "T"], "off": [None, None]}),
    "unet/diffusion_pytorch_model.safetensors",
    "unet/diffusion_pytorch_model.fp16.safetensors",
    ("text/model.safetensors.index.json", index("part")),
    "text/part",
    "off/model.safetensors",
    "all-in-one.safetensors",
    ("scheduler/scheduler_config.json", {}),
]


def test_a_pipeline_is_its_components(tmp_path):
    request, names, _, files = taken(make(tmp_path, PIPELINE), variant="fp16")
    assert request.source.files[-1] == "unet/diffusion_pytorch_model.fp16.safetensors"
    assert names == ["text.w", "unet.w"]
    assert files.keys() == {"model_index.json", "scheduler/scheduler_config.json"}
    assert taken(tmp_path)[0].source.notes == (
        "unet: it also has the variant fp16; --variant takes one",
        "it also has weights in off; --subfolder takes one",
    )
    with pytest.raises(weighthost.SourceError, match="has the variant 'ema'"):
        taken(tmp_path, variant="ema")


COMMIT = "c0ffee".ljust(40, "0")


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the server's `folder` as org/net. `errors` has a status by file, or for the list."""

    def do_GET(self):
        folder, errors = self.server.folder, self.server.errors
        if self.path.startswith("/api/models/org/net"):
            names = [str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()]
            listed = {"id": "org/net", "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}
            status, data = errors.get("list", 200), json.dumps(listed).encode()
        else:
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            status = errors.get(name, 200 if (folder / name).is_file() else 404)
            data = (folder / name).read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": abs(hash(data)), "Content-Length": len(data)}
        for header, value in (
            headers | {"X-Error-Code": "EntryNotFound" * (status == 404)}
        ).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub))
        server.folder, server.errors = tmp_path / "hub", {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        address = f"http://127.0.0.1:{server.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        yield server


def test_paths_and_choices_on_the_hub(hub):
    make(hub.folder, ["consolidated.safetensors", *HOSTED.items()])
    request, _, _, files = taken("hf://org/net")
    assert (request.name, request.source.commit, files) == ("net", COMMIT, HOSTED)
    make(hub.folder / "sd", PIPELINE)
    assert taken("hf://org/net/sd")[1:3] == taken(hub.folder / "sd")[1:3]
    make(hub.folder, ["dcp/__0_0.distcp"])
    with pytest.raises(weighthost.SourceError, match="without its hidden file"):
        taken("hf://org/net/dcp/__0_0.distcp")
    for address in ("hf://org/net/sd/all-in-one.safetensors", "hf://org/net@main/sd/text"):
        assert taken(address)[1] == ["w"]
    request = taken("hf://org/net/sd@main", subfolder="unet", variant="fp16")[0]
    assert (request.name, request.source.path) == ("unet", "hf://org/net/sd/unet@main")
    assert request.source.files == ("diffusion_pytorch_model.fp16.safetensors",)
    with pytest.raises(weighthost.SourceError, match=r"no 'vae'; there are weights in sd"):
        taken("hf://org/net/vae")


@pytest.mark.parametrize("failing", ["config.json", "tokenizer.json", "model.safetensors", "list"])
def test_only_not_found_leaves_a_file_out(hub, failing):
    make(hub.folder, ["model.safetensors", "pytorch_model.bin", *HOSTED.items()])
    hub.errors[failing] = 503
    with pytest.raises(weighthost.SourceError, match=r"cannot download hf://org/net.*try later"):
        taken("hf://org/net")
    hub.errors.clear()
    assert taken("hf://org/net")[3] == HOSTED
    hub.errors = dict.fromkeys(("list", *HOSTED, "model.safetensors"), 503)
    _, _, notes, files = taken("hf://org/net")
    assert files == HOSTED and "cached" in notes


def test_a_mirror_that_lists_nothing(hub):
    make(hub.folder, ["pytorch_model.bin", ("config.json", {})])
    hub.errors = {"list": 404, "config.json": 503}
    with pytest.raises(weighthost.SourceError, match="cannot download"):
        taken("hf://org/net")
    del hub.errors["config.json"]
    assert taken("hf://org/net")[0].source.files == ("pytorch_model.bin", "config.json")


def test_weightctl_takes_the_choices(tmp_path):
    make(tmp_path, [("a/model.ema.bin", safetensors.torch.save({"x.w": torch.ones(1)}))])
    done = weightctl("inspect", tmp_path, "--json", "--subfolder=a", "--variant=ema", "--key=x")
    assert done.returncode == 0, done.stderr
    assert [tensor["name"] for tensor in json.loads(done.stdout)["tensors"]] == ["w"]
    assert_fails(weightctl("inspect", tmp_path / "a", "--key=y"), "under 'y'; --key takes '.', 'x'")
