"""The files that a folder brings beside its weights: an object gets them right, or an error."""

import importlib
import json
import shutil

import pytest
import torch
import transformers

import programs
import weighthost
from buckets import WebServer
from processes import eventually

library = pytest.importorskip("sentence_transformers")
Encoder, AUTO = library.SentenceTransformer, transformers.AutoModelForCausalLM
TEXTS = ["hello", "hello hello"]


@pytest.fixture
def stock(tmp_path):
    """Saved as `encoder`, with its body's weights also in a file of their own."""
    programs.make(tmp_path, "bert")
    modules = importlib.import_module("sentence_transformers.models")
    stock = Encoder(str(tmp_path / "bert"), device="cpu")
    stock.extend([modules.Dense(128, 4), modules.Normalize()])
    stock.save(str(tmp_path / "encoder"))
    shutil.copy(tmp_path / "encoder/model.safetensors", tmp_path / "alone.safetensors")
    return stock


def hosted(daemon, cls=Encoder, **options):
    return weighthost.from_pretrained(cls, "encoder", socket=daemon.socket, **options)


def assert_same(ours, stock):
    torch.testing.assert_close(ours.encode(TEXTS), stock.encode(TEXTS), rtol=1e-4, atol=1e-5)


def train(stock):
    stock[0].auto_model.embeddings.LayerNorm.bias.data.normal_()


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def restart(daemon):
    eventually(lambda: all(each.digest for each in daemon.client.history("encoder")))
    daemon.stop()
    daemon.start()


@pytest.mark.parametrize("way", ["load", "publish"])
@pytest.mark.parametrize("away", ["park", "restart"])
def test_weights_alone_keep_the_small_files_of_a_parked_model(
    new_daemon, stock, tmp_path, away, way
):
    daemon, tokenizer = new_daemon("--device", "cpu").start(), tmp_path / "encoder/tokenizer.json"
    tokenizer.write_bytes(b"\xef\xbb\xbf" + tokenizer.read_bytes())
    daemon.client.load(tmp_path / "encoder")
    daemon.client.park("encoder") if away == "park" else restart(daemon)
    if way == "load":
        assert not daemon.client.load(tmp_path / "alone.safetensors", "encoder").notes
    else:
        train(stock)
        weighthost.publish("encoder", stock[0].auto_model, socket=daemon.socket)
    assert_same(hosted(daemon), stock)
    assert "again in" not in daemon.log  # The earlier weights were not read for this.


def test_inherited_files_outlast_a_restart_or_are_missed_aloud(new_daemon, stock, tmp_path):
    daemon = new_daemon("--device", "cpu").start()
    daemon.client.load(tmp_path / "encoder")
    daemon.client.load(tmp_path / "alone.safetensors", "encoder")
    restart(daemon)
    # It keeps no lease, and so hands nothing back after the next restart.
    assert hosted(daemon, transformers.AutoTokenizer)("hello").input_ids == [2, 5, 3]
    shutil.rmtree(tmp_path / "encoder")
    restart(daemon)
    with pytest.raises(weighthost.UsageError, match="hosted without a tokenizer"):
        hosted(daemon)
    assert "lacks the small files" in daemon.ctl("show", "encoder").stdout


def test_a_load_says_that_it_cannot_keep_the_small_files(daemon, stock, tmp_path):
    daemon.client.load(tmp_path / "encoder", device="cpu")
    eventually(lambda: daemon.client.history("encoder")[0].digest)
    daemon.client.park("encoder")
    pooling = tmp_path / "encoder/1_Pooling/config.json"
    pooling.write_text(pooling.read_text().replace("128", "256"))
    done = daemon.ctl("load", tmp_path / "alone.safetensors", "--name", "encoder")
    assert "lacks the small files" in done.stdout + done.stderr
    for cls in (Encoder, transformers.AutoTokenizer, transformers.AutoProcessor):
        with pytest.raises(weighthost.UsageError, match="hosted without a tokenizer"):
            hosted(daemon, cls)
    assert hosted(daemon, transformers.AutoModel).config.hidden_size == 128
    assert not daemon.client.load(tmp_path / "bert", "encoder").notes


def test_a_tokenizer_s_settings_are_not_its_words(daemon, stock, tmp_path):
    for name in ("tokenizer.json", "vocab.txt"):
        (tmp_path / "encoder" / name).unlink(missing_ok=True)
    daemon.client.load(tmp_path / "encoder", device="cpu")
    with pytest.raises(weighthost.UsageError, match="hosted without a tokenizer"):
        hosted(daemon, transformers.AutoTokenizer)
    assert hosted(daemon, transformers.ByT5Tokenizer)("a").input_ids


@pytest.mark.parametrize(
    "file", ["2_Dense/model.safetensors", "1_Pooling/config.json", "modules.json", "tokenizer.json"]
)
def test_a_follower_refuses_a_change_that_it_cannot_take(daemon, stock, tmp_path, file):
    daemon.client.load(tmp_path / "encoder", device="cpu")
    follower, before = hosted(daemon, follow=True), stock.encode(TEXTS)
    body = weighthost.from_pretrained(transformers.AutoModel, model := daemon.attach("encoder"))
    train(stock)
    if "Dense" in file:
        stock[2].linear.weight.data.neg_()
    stock.save(str(later := tmp_path / "later"))
    if "Pooling" in file:
        edit(later / file, include_prompt=False)
    elif file == "modules.json":
        (later / file).write_text(json.dumps(json.loads((later / file).read_text())[:-1]))
    elif file == "tokenizer.json":
        (later / file).write_text((later / file).read_text().replace('"hello"', '"howdy"'))
    daemon.client.load(later, "encoder")
    with pytest.warns(weighthost.UpdateWarning, match=f"has changed in {file};"):
        torch.testing.assert_close(follower.encode(TEXTS), before, rtol=1e-4, atol=1e-5)
    eventually(lambda: file in daemon.ctl("show", "encoder").stdout.partition("has changed")[2])
    if file == "tokenizer.json":  # The body's inputs come from a tokenizer too.
        with pytest.raises(weighthost.MismatchError, match=file):
            model.refresh()
    else:
        assert model.refresh()
        torch.testing.assert_close(body.state_dict(), stock[0].auto_model.state_dict())


def test_a_follower_takes_a_version_whose_other_files_decide_nothing(daemon, stock, tmp_path):
    daemon.client.load(tmp_path / "encoder", device="cpu")
    follower = hosted(daemon, follow=True)
    stock.encode(TEXTS)  # A tokenizer saves the padding of its last call.
    stock.save(str(later := tmp_path / "later"))
    stock = Encoder(str(later), device="cpu")
    train(stock)
    stock.save(str(later))
    edit(later / "config_sentence_transformers.json", __version__={})
    for name in ("README.md", "generation_config.json", "training_config.json", "plot.py"):
        (later / name).write_text("{}")
    daemon.client.load(later, "encoder")
    assert_same(follower, stock)
    train(stock)
    weighthost.publish("encoder", stock[0].auto_model, socket=daemon.socket)
    assert_same(follower, stock)


@pytest.mark.slow
def test_a_program_that_reads_the_other_modules_itself_refuses_too(
    daemon, new_worker, stock, tmp_path
):
    daemon.client.load(tmp_path / "encoder", device="cpu")
    worker = new_worker(**programs.WITH_LIBRARIES)
    worker("weighthost.install(follow=True); import sentence_transformers as library")
    worker(f"model = library.SentenceTransformer({str(tmp_path / 'encoder')!r}, device='cpu')")
    before = worker(answer := "model.encode('hello').tolist()")
    train(stock)
    stock[2].linear.weight.data.neg_()
    stock.save(str(tmp_path / "later"))
    daemon.client.load(tmp_path / "later", "encoder")
    worker("import warnings; warnings.simplefilter('ignore')")
    assert worker(answer) == before
    eventually(lambda: "has changed in 2_Dense" in daemon.ctl("show", "encoder").stdout)


def test_a_pipeline_refuses_another_scheduler(daemon, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    programs.make(tmp_path, "ddpm")
    daemon.client.load(tmp_path / "ddpm", device="cpu")
    pipe = weighthost.from_pretrained(diffusers.DiffusionPipeline, model := daemon.attach("ddpm"))
    edit(settings := tmp_path / "ddpm/scheduler/scheduler_config.json", _diffusers_version="0.1")
    daemon.client.load(tmp_path / "ddpm", "ddpm")
    assert model.refresh()
    edit(settings, beta_end=0.5)
    daemon.client.load(tmp_path / "ddpm", "ddpm")
    with pytest.raises(weighthost.MismatchError, match="changed in scheduler/scheduler_config"):
        model.refresh()
    assert pipe.scheduler.config.beta_end == 0.02


@pytest.mark.parametrize("is_served", [False, True])
def test_an_adapter_beside_whole_weights_is_named(daemon, tmp_path, is_served):
    pytest.importorskip("peft")
    programs.make(tmp_path, "llama", "lora")
    (tmp_path / "llama/tokenizer_config.json").write_text("{}")
    daemon.client.load(tmp_path / "llama", device="cpu")
    plain = weighthost.from_pretrained(AUTO, model := daemon.attach("llama"))
    shutil.copytree(tmp_path / "lora", tmp_path / "llama", dirs_exist_ok=True)
    with WebServer(tmp_path) as server:
        source = f"{server.url}/llama" if is_served else tmp_path / "llama"
        assert "PEFT adapter is not applied" in str(daemon.client.load(source, "llama").notes)
    with pytest.raises(weighthost.UsageError, match=r"has a PEFT adapter.*PeftModel"):
        weighthost.from_pretrained(AUTO, "llama", socket=daemon.socket)
    with pytest.raises(weighthost.MismatchError, match="adapter_config"):
        model.refresh()
    del plain

    for file in (tmp_path / "lora").iterdir():
        (tmp_path / "llama" / file.name).unlink()
    assert "PEFT" not in str(daemon.client.load(tmp_path / "llama", "llama").notes)
    assert weighthost.from_pretrained(AUTO, "llama", socket=daemon.socket).config.vocab_size


def test_a_module_whose_files_are_not_hosted_is_named(daemon, stock, tmp_path):
    with WebServer(tmp_path) as server:
        daemon.client.load(f"{server.url}/encoder", device="cpu")
    with pytest.raises(weighthost.SourceError, match=r"files of 2_Dense, which.*download it"):
        hosted(daemon)
    (tmp_path / "encoder/2_Dense/model.safetensors").unlink()
    daemon.client.load(tmp_path / "encoder", "encoder")
    with pytest.raises(weighthost.SourceError, match="files of 2_Dense, which"):
        hosted(daemon)


def test_a_follower_with_fused_projections_refuses(daemon, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    programs.make(tmp_path, "ddpm")
    daemon.client.load(tmp_path / "ddpm", device="cpu")
    model = daemon.attach("ddpm")
    unet = weighthost.from_pretrained(diffusers.DDPMPipeline, model).unet
    unet.mid_block.attentions[0].fuse_projections()
    shutil.copytree(tmp_path / "ddpm", tmp_path / "later")
    daemon.client.load(tmp_path / "later", "ddpm")
    with pytest.raises(weighthost.MismatchError, match=r"has got mid_block.*to_qkv"):
        model.refresh()


def test_adding_a_tokenizer_changes_the_source(daemon, tmp_path):
    programs.make(tmp_path, "bert")
    (folder := tmp_path / "encoder").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tmp_path / "bert" / name, folder)
    assert [daemon.client.load(folder, "encoder").version for _ in range(2)] == [1, 1]
    transformers.AutoTokenizer.from_pretrained(tmp_path / "bert").save_pretrained(folder)
    assert daemon.client.load(folder, "encoder").version == 2
    assert hosted(daemon, transformers.AutoTokenizer)("hello").input_ids == [2, 5, 3]


def test_a_program_is_not_given_a_newer_body_for_its_older_layers(
    daemon, stock, tmp_path, new_worker
):
    before = stock.encode(TEXTS)
    daemon.client.load(tmp_path / "encoder", device="cpu")
    train(stock)
    stock[2].linear.bias.data.normal_()
    stock.save(str(tmp_path / "newer"))
    daemon.client.load(tmp_path / "newer", "encoder")
    (worker := new_worker(**programs.WITH_LIBRARIES))(f"""
        import warnings, sentence_transformers as library
        weighthost.install(follow=True)
        with warnings.catch_warnings(record=True) as seen:
            model = library.SentenceTransformer({str(tmp_path / "encoder")!r}, device="cpu")
    """)
    assert "another 2_Dense/model.safetensors" in worker("str([str(w.message) for w in seen])")
    answer = torch.tensor(worker(f"model.encode({TEXTS}).tolist()"))
    torch.testing.assert_close(answer, torch.from_numpy(before), rtol=1e-4, atol=1e-5)
