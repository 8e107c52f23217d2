"""Under `--follow`: a trainer's checkpoint has more in it than one module's weights."""

import functools
from argparse import Namespace

import pytest
import safetensors.torch
import torch

import programs
import weighthost
from followers import Twice, shows_as_behind, start_following
from weighthost._run.fingerprints import fingerprint, is_progress


@pytest.fixture
def start(new_worker, tmp_path):
    return functools.partial(start_following, new_worker, tmp_path)


@pytest.fixture
def save(daemon, tmp_path):
    """As a trainer that writes one path again and again."""

    def save(entries, file="last.pt", hosted=True, **options):
        torch.save(entries, tmp_path / file)
        if hosted:
            return daemon.client.load(tmp_path / file, "net", **{"device": "cpu"} | options)

    return save


def weights(mark):
    return Twice(mark).state_dict()


def test_a_name_keeps_its_key(daemon, save):
    def mark():
        with daemon.attach("net") as model:
            return model.state_dict()["encoder.weight"].item()

    assert save({"model": weights(1), "ema": weights(2)}, key="ema").key == "ema"
    weighthost.publish("net", Twice(3), socket=daemon.socket)
    assert "as before" in save({"model": weights(4), "ema": weights(5)}).notes[0] and mark() == 5
    assert save({"model": weights(6)}).key == "model" and mark() == 6
    assert save({"model": weights(7), "ema": weights(8)}, key="model").key == "model"
    # These names only happen to begin with the key.
    flat = save({"model.weight": torch.ones(1), "head.weight": torch.ones(1)})
    assert flat.tensors == 2 and "lacks the name's --key" in flat.notes[0]
    save({"model": weights(1), "head": weights(2)}, key=".")
    assert save({"model": weights(3), "head": weights(4)}).tensors == 4


@pytest.mark.parametrize("change", ["state", "{key: each + 0 for key, each in state.items()}"])
def test_a_moving_average_never_gets_the_raw_weights(daemon, save, start, change):
    save({"model": (both := weights(1)), "ema": weights(1) | {k: v[:] for k, v in both.items()}})
    worker = start(f"state = torch.load('last.pt')['ema']; net.load_state_dict({change})")
    assert worker("ask()") == [1]
    save({"model": weights(2), "ema": weights(3)})
    assert worker("ask()") == [1]
    shows_as_behind(daemon, "without the module's --key, which is ema")


def test_a_follower_keeps_to_its_set_of_weights(daemon, save, start):
    save({"model": weights(1), "ema": weights(2)}, key="ema")
    save({"model": weights(3), "ema": weights(4)}, hosted=False)
    worker = start("all = torch.load('last.pt'); net.load_state_dict(all['ema'] or all['model'])")
    assert worker("ask()") == [2]
    save({"model": weights(5), "ema": weights(6)})
    assert worker("ask()") == [6]
    save({"model": weights(7), "ema": weights(8)}, "best-0.93", key="model")
    assert worker("ask()") == [6]
    shows_as_behind(daemon, "without the module's --key")


@pytest.mark.parametrize(
    ("old", "new"),
    [(["cat", "dog"], ["dog", "cat"]), (torch.zeros(3), torch.ones(3)), ({"t": 0.5}, {"t": 0.7})],
)
def test_what_the_program_reads_beside_the_weights_must_stay_the_same(
    daemon, save, start, tmp_path, old, new
):
    def entries(mark, beside):
        return {"model": weights(mark), "beside": beside, "epoch": mark, "unread_step": mark}

    save(entries(1, old))
    reads = "all = torch.load('last.pt'); kept = all['beside'], all['epoch']"
    worker = start(f"{reads}; net.load_state_dict(all['model'])")
    assert worker("ask()") == [1]
    save(entries(2, old), "next.pth")
    assert worker("ask()") == [2]
    save(entries(3, new))
    assert worker("ask()") == [2]
    shows_as_behind(daemon, "its checkpoint has another beside")
    assert start(f"{reads}; net.load_state_dict(all['model'])")("ask()") == [3]

    # The file is ahead of the hosted version, whose own value is gone.
    save(entries(4, old), hosted=False)
    assert start(f"{reads}; net.load_state_dict(all['model'])")("ask()") == [4]
    shows_as_behind(daemon, "last.pt has changed since")

    safetensors.torch.save_file(weights(5), tmp_path / "alone.safetensors")
    daemon.client.load(tmp_path / "alone.safetensors", "net")
    assert worker("ask()") == [5]


@pytest.mark.parametrize(
    ("nest", "form", "reads"),
    [
        ("run.", list, "state = all['run']['model']"),
        ("", list, "state, *others = all.values()"),
        ("", torch.tensor, "state, *others = all.values()"),
        ("", lambda values: {"w": torch.tensor(values)}, "state = all['model']; all['qz']"),
    ],
)
def test_an_entry_counts_however_the_program_gets_at_it(save, start, daemon, nest, form, reads):
    def entries(mark, beside):
        scaler = {"scale": 2.0**mark, "_growth_tracker": mark}
        critic = {"0.weight": torch.full([2], mark)}
        inner = {"model": weights(mark), "qz": form(beside), "qy": scaler, "qx": critic}
        return {"run": inner | {"step": mark}} if nest else inner

    save(entries(1, [0, 1]), key=f"{nest}model")
    worker = start(f"all = torch.load('last.pt'); {reads}; net.load_state_dict(state)")
    assert worker("ask()") == [1]
    save(entries(2, [0, 1]))
    assert worker("ask()") == [2]
    save(entries(3, [1, 0]))
    assert worker("ask()") == [2]
    shows_as_behind(daemon, f"its checkpoint has another {nest}qz;")


@pytest.mark.parametrize(
    "reads",
    [
        "state = safetensors.torch.load_file('net.bin')",
        "state = {key: file.get_tensor(key) for key in file.keys()}",
    ],
)
def test_what_a_safetensors_file_has_beside_the_weights_counts(daemon, start, tmp_path, reads):
    def save(mark, order, classes):
        tensors = weights(mark) | {"order": torch.tensor(order)}
        safetensors.torch.save_file(
            tensors, tmp_path / "net.bin", {"c": classes, "step": f"{mark}"}
        )
        daemon.client.load(tmp_path / "net.bin", "net", device="cpu")

    save(1, [0, 1], "ab")
    worker = start(f"""import safetensors.torch
with safetensors.safe_open("net.bin", "pt") as file:
    {reads}
    state.pop("order"), net.load_state_dict(state), file.metadata()
""")
    assert worker("ask()") == [1]
    save(2, [0, 1], "ab")
    assert worker("ask()") == [2]
    for changed, *beside in (("order", [1, 0], "ab"), ("__metadata__", [0, 1], "ba")):
        save(3, *beside)
        assert worker("ask()") == [2]
        shows_as_behind(daemon, f"its checkpoint has another {changed};")


def test_settings_with_a_cycle_can_be_compared():
    def settings(value):
        (cycle := [value]).append(cycle)
        return fingerprint(cycle)

    assert settings("a") == settings("a") != settings("b")


@pytest.mark.parametrize(
    ("key", "is_followed"),
    [
        *[(key, True) for key in ("best_val_acc", "optimizer_G", "global_step", "f1", "mAP")],
        *[
            (key, False)
            for key in ("score_threshold", "num_steps", "candidates", "noise_scheduler")
        ],
    ],
)
def test_progress_is_known_by_all_its_words(key, is_followed):
    assert is_progress(key) == is_followed


def test_progress_within_an_entry_does_not_count():
    def settings(epoch, metric):
        return fingerprint(Namespace(start_epoch=epoch, resume=f"{epoch}.pt", metric=metric))

    assert settings(1, "cosine") == settings(2, "cosine") != settings(2, "l2")


def test_a_key_counts_that_another_of_the_program_s_files_names(daemon, save, start, tmp_path):
    (tmp_path / "helper.py").write_text("def label(model, palette): return palette[0]")
    save({"model": weights(1), "palette": "ab"})
    worker = start("""import sys; sys.path.append("."); import helper
all = torch.load("last.pt"); net.load_state_dict(all["model"]); all.get("sharpness")
""")
    assert worker("ask(), helper.label(**all)") == ([1], "a")
    save({"model": weights(2), "palette": "ba"})
    assert worker("ask()") == [1]
    shows_as_behind(daemon, "has another palette")
    save({"model": weights(3), "palette": "ab", "sharpness": 2})
    assert worker("ask()") == [1]
    shows_as_behind(daemon, "also has sharpness")


def test_a_score_beside_wrapped_weights_does_not_hide_their_prefix(save, start):
    def entries(mark):
        wrapped = {f"module.{key}": each for key, each in weights(mark).items()}
        return {"state_dict": wrapped, "best_acc1": torch.tensor(mark)}

    save(entries(1))
    wrap = "torch.nn.ModuleDict({'module': (net := followers.Twice())})"
    worker = start(f"kept = {wrap}; kept.load_state_dict(torch.load('last.pt')['state_dict'])")
    save(entries(2))
    assert worker("ask()") == [2]


def test_two_modules_of_one_checkpoint_stay_on_one_version(daemon, save, start):
    save({"model": weights(1), "head": weights(1)})
    worker = start("""
all, head = torch.load("last.pt"), followers.Twice()
net.load_state_dict(all["model"]), head.load_state_dict(all["head"])
both = lambda: (ask(), sorted(followers.values(head(x))))
""")
    assert worker("both()") == ([1], [1])
    save({"model": weights(2), "head": weights(2)})
    assert worker("both()") == ([1], [1])
    shows_as_behind(daemon, "its checkpoint has another head")


def test_a_module_that_is_made_in_inference_mode_follows(daemon, save, start, device):
    save(weights(1), device=device)
    guard = "import guarded; guarded.turn_on()" if device == "cpu" else "pass"
    worker = start(f"""{guard}
with torch.inference_mode():
    net = followers.Twice().to({device!r})
    net.load_state_dict(torch.load("last.pt"))
torch.set_grad_enabled(False)
""")
    assert worker("ask()") == [1]
    save(weights(2), device=device)
    assert worker("ask()") == [2]
    worker("with torch.inference_mode(): net.encoder.weight.mul_(2)")
    assert worker("ask()") == [2, 4]
    with daemon.attach("net") as model:
        assert model.state_dict()["encoder.weight"].item() == 2


def test_views_that_are_garbage_do_not_keep_a_module_behind(daemon, save, start):
    save(weights(1))
    weighthost.publish("net", Twice(2), socket=daemon.socket)
    worker = start("""import gc; gc.disable()
net.load_state_dict(torch.load("last.pt"))
cycle = [net.encoder.weight[0]]; cycle.append(cycle); del cycle
""")
    assert worker("ask()") == [2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "load", ["peft.PeftModel.from_pretrained(load('llama'), 'adapter')", "load('adapter')"]
)
def test_a_hosted_adapter_shows_as_behind(daemon, start, tmp_path, load):
    peft = pytest.importorskip("peft")
    (base := programs.llama()).save_pretrained(tmp_path / "llama")
    base.name_or_path = "llama"
    peft.get_peft_model(base, peft.LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    for each in ("llama", "adapter"):
        daemon.client.load(tmp_path / each)
    imports = "import peft, transformers; load = transformers.AutoModelForCausalLM.from_pretrained"
    worker = start(f"{imports}; lm = {load}", **programs.WITH_LIBRARIES)
    shows_as_behind(daemon, "adapter is behind: no update reaches a PEFT adapter")
    assert daemon.pids("llama") == [worker.pid]


def test_a_tensor_that_was_read_can_be_swapped_as_on_stock(save, start):
    save(weights(3), hosted=False)
    worker = start("own, state = torch.ones(1), torch.load('last.pt')")
    assert worker("torch.utils.swap_tensors(own, state['encoder.weight']); own.item()") == 3
