"""`from_pretrained`, against transformers' own loading."""

import importlib
import json
import shutil
import sys

import pytest
import torch
import transformers

import hub
import programs
import weighthost
from processes import together
from weighthost.demo import memory
from weighthost.integrations._huggingface.belongings import differing_settings

MiB = 1 << 20

OWN_BYTES = """
    def own_bytes():
        import ctypes, gc, re
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # For the activations.
        sizes = re.findall(r"Anonymous: +(\\d+)", open("/proc/self/smaps").read())
        return 1024 * sum(map(int, sizes))
"""


# These take long to compute an answer.
SLOW = "openai/whisper-tiny", "google-bert/bert-base-uncased", "google-t5/t5-small"


@pytest.mark.parametrize(
    "repository",
    [pytest.param(each, marks=pytest.mark.slow) if each in SLOW else each for each in hub.MODELS],
)
@pytest.mark.downloads
def test_models_from_the_hub(new_daemon, new_worker, repository):
    daemon = new_daemon("--device", "cpu").start()
    hosted = daemon.client.load(f"hf://{repository}")
    # Neither the hub nor its cache: the configuration comes from the daemon.
    worker = new_worker(daemon.socket, **programs.WITH_LIBRARIES)
    worker.send(f"import hub; cls = hub.class_of({repository!r})")
    original = hub.class_of(repository).from_pretrained(repository)
    # transformers leaves tensors at the file's odd offsets, where the BLAS rounds differently.
    for parameter in original.parameters():
        parameter.data = parameter.data.clone()
    expected = hub.answer(original)
    worker.result()
    worker(OWN_BYTES)
    attach = f"weighthost.from_pretrained(cls, {hosted.name!r})"
    # The first also pays for importing and running the model's code.
    assert worker(f"hub.answer(first := {attach})") == expected
    before = worker("own_bytes()")
    assert worker(f"hub.answer(second := {attach})") == expected
    assert worker("own_bytes()") - before < 0.05 * hosted.bytes
    assert worker(f"""
        own = own_bytes()
        copies = [each.clone() for each in second.parameters()]
        own_bytes() - own > 0.8 * {hosted.bytes}
    """)


def test_a_sharded_folder_with_options(daemon, kind, tmp_path):
    hub.llama("cpu", **hub.SMALL).save_pretrained(tmp_path / "tiny", max_shard_size="1MB")
    cls, options = transformers.AutoModelForCausalLM, {"attn_implementation": "eager"}
    expected = hub.answer(cls.from_pretrained(tmp_path / "tiny", **options).to(kind.device))
    daemon.client.load(tmp_path / "tiny", device=kind.device, handles=kind.handles)
    model = weighthost.from_pretrained(cls, "tiny", socket=daemon.socket, **options)
    assert (model.dtype, model.device.type) == (torch.bfloat16, kind.device)
    assert hub.answer(model) == expected
    for device_map in ("auto", kind.device, {"": kind.device}):
        placed = weighthost.from_pretrained(
            cls, "tiny", socket=daemon.socket, device_map=device_map
        )
        assert placed.device == model.device and programs.private_share(placed) < 0.01
    with pytest.raises(weighthost.UsageError, match="names the disk"):
        weighthost.from_pretrained(cls, "tiny", socket=daemon.socket, device_map={"": "disk"})
    with pytest.raises(weighthost.UsageError, match="not the variant 'fp16'"):
        weighthost.from_pretrained(cls, "tiny", socket=daemon.socket, variant="fp16")
    with pytest.raises(weighthost.UsageError, match="no subfolder 'unet'"):
        weighthost.from_pretrained(cls, "tiny", socket=daemon.socket, subfolder="unet")
    with daemon.attach("tiny") as held, pytest.raises(weighthost.UsageError, match="pass follow"):
        weighthost.from_pretrained(cls, held, follow=True)
    with pytest.raises(weighthost.UsageError, match="hosted without a tokenizer"):
        weighthost.from_pretrained(transformers.AutoTokenizer, "tiny", socket=daemon.socket)
    with pytest.raises(weighthost.UsageError, match="takes a class of transformers"):
        weighthost.from_pretrained(torch.nn.Linear, "tiny", socket=daemon.socket)
    with pytest.raises(weighthost.ModelNotFoundError, match="if you mean tiny, use that name"):
        weighthost.from_pretrained(cls, "org/tiny", socket=daemon.socket)


def test_a_published_model_brings_its_configuration(daemon, device):
    original, cls = hub.llama(device, **hub.SMALL), transformers.AutoModelForCausalLM
    weighthost.publish("whole", original, socket=daemon.socket)
    model = weighthost.from_pretrained(cls, "whole", socket=daemon.socket)
    assert hub.answer(model) == hub.answer(original)
    weighthost.publish("bare", original.state_dict(), socket=daemon.socket)
    with pytest.raises(weighthost.UsageError, match=r"without a config\.json"):
        weighthost.from_pretrained(cls, "bare", socket=daemon.socket)


@pytest.mark.alone
def test_four_clients_of_seven_billion_parameters_on_cuda(daemon, new_worker, tmp_path, cuda):
    workers = [new_worker() for _ in range(4)]
    for worker in workers:
        worker.send(
            "import hub, torch; float((torch.ones(8, 8).cuda() @ torch.eye(8).cuda()).sum())"
        )
    original = hub.llama("cuda")
    assert original.num_parameters() > 7e9
    original.save_pretrained(tmp_path / "llama", max_shard_size="4GB")
    expected = hub.answer(original)
    del original
    torch.cuda.empty_cache()
    for worker in workers:
        worker.result()

    with memory.sampling("cuda", memory.gpu_bytes) as samples:
        size = daemon.client.load(tmp_path / "llama").bytes
        attach = "weighthost.from_pretrained(hub.transformers.AutoModelForCausalLM, 'llama')"
        assert together(workers, f"hub.answer(model := {attach})") == [expected] * 4
    print(f"{size // MiB} MiB of weights; peak rise {(max(samples) - samples[0]) // MiB}")
    assert size <= samples[-1] - samples[0] <= max(samples) - samples[0] < 1.08 * size


AUTO, IDS = transformers.AutoModelForCausalLM, torch.tensor([[5, 6, 7]])


def assert_same(ours, stock):
    torch.testing.assert_close(
        ours(IDS.to(ours.device)).logits.cpu(), stock(IDS).logits, rtol=1e-3, atol=1e-4
    )


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("make", [gpt2, programs.mixtral])
def test_updates_from_a_trainer_with_other_names(daemon, tmp_path, device, make):
    """The first version has older names without the head, or experts that are not yet fused."""
    trainer = make()
    (trainer.base_model if make is gpt2 else trainer).save_pretrained(tmp_path / "0")
    daemon.client.load(tmp_path / "0", "lm", device=device)
    worker = weighthost.from_pretrained(AUTO, model := daemon.attach("lm"))
    for step, way in enumerate(["publish", "save", "save", "publish", "publish"], 1):
        assert_same(worker, trainer)
        assert programs.private_share(worker) < 0.05
        trainer = make()
        if way == "publish":
            weighthost.publish("lm", trainer, socket=daemon.socket)
        else:
            trainer.save_pretrained(tmp_path / str(step))
            daemon.client.load(tmp_path / str(step), "lm", device=device)
        assert model.refresh()
    assert_same(worker, trainer)
    state = trainer.state_dict()
    norm = next(key for key in state if key.endswith(("ln_f.weight", "model.norm.weight")))
    for changed, fault in (
        ({key: each for key, each in state.items() if key != norm}, "are missing"),
        (state | {"further": torch.ones(1)}, "further tensors further"),
        (state | {norm: torch.ones(3)}, "cannot load"),
    ):
        weighthost.publish("lm", changed, socket=daemon.socket)
        with pytest.raises(weighthost.MismatchError, match=fault):
            model.refresh()
    assert_same(worker, trainer)


def test_converted_tensors_are_built_once(daemon, tmp_path, device):
    (stock := programs.mixtral()).save_pretrained(tmp_path / "moe")
    daemon.client.load(tmp_path / "moe", device=device)
    workers = [weighthost.from_pretrained(AUTO, "moe", socket=daemon.socket) for _ in range(2)]
    for worker in workers:
        assert_same(worker, stock)
        assert programs.private_share(worker) == 0
    halved = weighthost.from_pretrained(AUTO, "moe", socket=daemon.socket, dtype=torch.float16)
    assert halved.dtype == torch.float16 and programs.private_share(halved) == 0
    assert daemon.log.count("was published") == 2


@pytest.mark.slow
def test_what_the_library_keeps_in_float32_stays_so(daemon, tmp_path):
    sizes = {
        "vocab_size": 64,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
    }
    cls = transformers.T5ForConditionalGeneration
    cls(transformers.T5Config(**sizes)).save_pretrained(tmp_path / "t5")
    expected = cls.from_pretrained(tmp_path / "t5", dtype=torch.float16).state_dict()
    assert {each.dtype for each in expected.values()} == {torch.float16, torch.float32}
    daemon.client.load(tmp_path / "t5", device="cpu", dtype="float16")
    ours = weighthost.from_pretrained(cls, "t5", socket=daemon.socket).state_dict()
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_a_path_is_loaded_on_demand(daemon, tmp_path, device):
    (stock := programs.llama()).save_pretrained(tmp_path / "repo/inner", variant="ema")
    options = {
        "socket": daemon.socket,
        "subfolder": "inner",
        "variant": "ema",
        "device_map": device,
    }
    for _ in range(2):
        model = weighthost.from_pretrained(AUTO, tmp_path / "repo", **options)
        assert_same(model, stock)
        assert model.device.type == device and programs.private_share(model) == 0
    assert [each.transient for each in daemon.client.list()] == [True]
    assert daemon.log.count("loading ") == 1


@pytest.mark.downloads
def test_a_hub_model_by_its_address_and_its_id(new_daemon):
    daemon, repository = new_daemon("--device", "cpu").start(), "distilbert/distilgpt2"
    options = {"socket": daemon.socket, "device_map": "cpu"}
    first = weighthost.from_pretrained(AUTO, f"hf://{repository}", **options)
    assert hub.answer(weighthost.from_pretrained(AUTO, repository, **options)) == hub.answer(first)
    tokenizer = weighthost.from_pretrained(
        transformers.AutoTokenizer, repository, socket=daemon.socket
    )
    assert tokenizer("Hello").input_ids == [15496] and daemon.log.count("loading ") == 1


@pytest.mark.downloads
def test_a_tokenizer_s_revision_is_not_answered_with_the_hosted_one(daemon, tmp_path):
    address, commit = "hf://distilbert/distilgpt2", "a" * 40
    daemon.client.load(address, device="cpu")
    # The hub's cache has another revision, with other words.
    programs.make(tmp_path, "bert")
    cached = tmp_path / "cache/models--distilbert--distilgpt2"
    shutil.copytree(tmp_path / "bert", cached / "snapshots" / commit)
    options = {"socket": daemon.socket, "cache_dir": tmp_path / "cache", "local_files_only": True}

    def ids(revision, name=address):
        cls = transformers.AutoTokenizer
        tokenizer = weighthost.from_pretrained(cls, name, revision=revision, **options)
        return tokenizer("hello").input_ids

    assert ids(commit) == ids(commit, "distilbert/distilgpt2") == [2, 5, 3]
    assert ids(None) == ids("main") == [31373]


@pytest.mark.downloads
def test_a_name_comes_before_a_repository_s_id_and_an_id_outlasts_an_update(daemon, tmp_path):
    repository = "distilbert/distilgpt2"

    def vocabulary(name):
        cls = transformers.AutoConfig
        return weighthost.from_pretrained(cls, name, socket=daemon.socket).vocab_size

    daemon.client.load(f"hf://{repository}", "lm", device="cpu")
    programs.llama(vocab_size=32).save_pretrained(tmp_path / "later")
    daemon.client.load(tmp_path / "later", "lm", device="cpu")
    assert vocabulary(repository) == 32
    programs.make(tmp_path, "llama")
    daemon.client.load(tmp_path / "llama", repository, device="cpu")
    assert vocabulary(repository) == vocabulary(f"{repository}@1") == 64


def test_the_socket_is_enough_for_a_tokenizer_and_a_sentence_transformer(daemon, tmp_path, device):
    library = pytest.importorskip("sentence_transformers")
    programs.make(tmp_path, "bert")
    stock = library.SentenceTransformer(str(tmp_path / "bert"), device=device)
    stock.append(importlib.import_module("sentence_transformers.models").Dense(128, 4).to(device))
    stock.save(str(tmp_path / "encoder"))
    daemon.client.load(tmp_path / "encoder", device=device)
    shutil.rmtree(tmp_path / "encoder")
    model = weighthost.from_pretrained(library.SentenceTransformer, "encoder", socket=daemon.socket)
    torch.testing.assert_close(
        model.encode(["hello"]), stock.encode(["hello"]), rtol=1e-4, atol=1e-5
    )
    assert programs.private_share(model) < 0.05
    weighthost.publish("encoder", stock[0].auto_model, socket=daemon.socket)
    tokenizer = weighthost.from_pretrained(
        transformers.AutoTokenizer, "encoder", socket=daemon.socket
    )
    assert tokenizer("hello").input_ids == [2, 5, 3]


def test_a_diffusers_pipeline_and_its_parts(daemon, tmp_path, device):
    diffusers = pytest.importorskip("diffusers")
    programs.make(tmp_path, "ddpm")
    daemon.client.load(tmp_path / "ddpm", device=device)
    pipe = weighthost.from_pretrained(diffusers.DiffusionPipeline, "ddpm", socket=daemon.socket)
    options = {"subfolder": "unet"}
    unet = weighthost.from_pretrained(
        diffusers.UNet2DModel, "ddpm", socket=daemon.socket, **options
    )
    expected = diffusers.UNet2DModel.from_pretrained(tmp_path / "ddpm", **options).to(device)
    for ours in (pipe.unet, unet):
        torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert programs.private_share(ours) == 0
    scheduler = weighthost.from_pretrained(
        diffusers.DDPMScheduler, "ddpm", socket=daemon.socket, subfolder="scheduler"
    )
    assert scheduler.config.num_train_timesteps == 1000


def test_quantising_a_hosted_model(daemon, tmp_path, device):
    quantization = pytest.importorskip("torchao.quantization")
    programs.make(tmp_path, "llama")

    def options():
        # By default torchao 0.17 would turn TF32 on, for all later tests in this process.
        config = quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
        int8 = transformers.TorchAoConfig(config)
        return {"quantization_config": int8, "device_map": device}

    stock = AUTO.from_pretrained(tmp_path / "llama", **options())
    for _ in range(2):
        model = weighthost.from_pretrained(
            AUTO, tmp_path / "llama", socket=daemon.socket, **options()
        )
        torch.testing.assert_close(model(IDS.to(device)).logits, stock(IDS.to(device)).logits)
        assert programs.private_share(model) == 0
    assert daemon.log.count("was published") == 1


def test_an_adapter_is_not_taken_for_a_model(daemon, tmp_path):
    pytest.importorskip("peft")
    programs.make(tmp_path, "lora")
    daemon.client.load(tmp_path / "lora", device="cpu")
    with pytest.raises(weighthost.UsageError, match="is an adapter"):
        weighthost.from_pretrained(AUTO, "lora", socket=daemon.socket)


OWN_CODE = """
import pathlib, torch, transformers

pathlib.Path({witness!r}).touch()

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"

class Own(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2, bias=False)
        self.post_init()
"""


def test_a_repository_s_code_runs_only_if_trusted(daemon, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    (folder := tmp_path / "own").mkdir()
    (folder / "own.py").write_text(OWN_CODE.format(witness=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.Own"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    checkpoint("own/model.safetensors", {"layer.weight": torch.eye(2)})
    daemon.client.load(folder, device="cpu")
    options = {"socket": daemon.socket}
    with pytest.raises(weighthost.SourceError, match="trust_remote_code=True"):
        weighthost.from_pretrained(transformers.AutoModel, "own", **options)
    assert not (tmp_path / "ran").exists()
    model = weighthost.from_pretrained(
        transformers.AutoModel, "own", trust_remote_code=True, **options
    )
    assert torch.equal(model.layer.weight, torch.eye(2)) and (tmp_path / "ran").exists()


def test_configurations_with_an_infinity_are_compared_by_their_settings():
    def saved(**settings):
        return transformers.Mamba2Config(**settings).to_json_string().encode()

    assert b"Infinity" in (first := saved())
    assert differing_settings(first, saved(use_cache=False)) == []
    assert differing_settings(first, saved(vocab_size=7)) == ["vocab_size"]
