"""Programs that have never heard of weighthost, their files, and how much of a model is private."""

import ast
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import torch

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "world"]

# Arguments for a Worker that has imported the libraries. See offline.py.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HOME": "/proc/nowhere"}
WITH_LIBRARIES = {"environment": OFFLINE, "imports": ("torch", "stock", "offline")}


def recipes():
    """By heading, the programs of both recipes.md, less the lines that they all begin with."""
    folders = Path(__file__).parents[2] / "docs", Path(__file__).parent
    text = "".join((folder / "recipes.md").read_text() for folder in folders)
    return dict(re.findall(r"### (.+)\n\n```python\n((?:.*\n)*?)```", text))


def net():
    return torch.nn.Sequential(torch.nn.Embedding(64, 128), torch.nn.Linear(128, 128))


def llama(**sizes):
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | sizes)).eval()


def mixtral():
    import transformers

    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(config).eval()


def _bert(path, cls="BertModel", **options):
    import transformers

    config = transformers.BertConfig(**SIZES, max_position_embeddings=32, **options)
    getattr(transformers, cls)(config).save_pretrained(path)
    (path / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizerFast.from_pretrained(path).save_pretrained(path)


def _lora(path):
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(llama(), lora).save_pretrained(path)


def _ddpm(path):
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(32, 32), layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler()).save_pretrained(path)


def _quantised(path):
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig

    llama().save_pretrained(plain := path.with_name("plain"))
    int8 = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    cls = transformers.AutoModelForCausalLM
    cls.from_pretrained(plain, quantization_config=int8, device_map="cpu").save_pretrained(path)


def _resnet(path):
    import timm

    torch.save(timm.create_model("test_resnet").state_dict(), path)


def _net(path):
    import safetensors.torch

    safetensors.torch.save_file(net().state_dict(), path)


FILES = {
    "llama": lambda path: llama().save_pretrained(path),
    "mixtral": lambda path: mixtral().save_pretrained(path),
    "bert": _bert,
    "reranker": lambda path: _bert(path, "BertForSequenceClassification", num_labels=1),
    "lora": _lora,
    "ddpm": _ddpm,
    "llama-int8": _quantised,
    "resnet.pt": _resnet,
    "net.safetensors": _net,
    "net.pt": lambda path: torch.save(net().state_dict(), path),
    "script.pt": lambda path: torch.jit.script(net()).save(path),
    "lstm.pt": lambda path: torch.save(torch.nn.LSTM(64, 64, num_layers=2).state_dict(), path),
    "conv.pt": lambda path: torch.save(torch.nn.Conv2d(32, 64, 3).state_dict(), path),
}


def make(folder, *names):
    for name in names:
        torch.manual_seed(0)
        FILES[name](Path(folder, name))


def _plain(tensor):
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    else:
        yield tensor
        if state := getattr(tensor, "quant_state", None):
            yield state.absmax


def _is_own_page(pagemap, address):
    """Bits 63, 62 and 61: present, swapped, and a file's or shared."""
    entry = int.from_bytes(os.pread(pagemap.fileno(), 8, address // 4096 * 8), "little")
    return entry >> 62 and not entry >> 61 & 1


def private_share(module):
    """Of the parameters' bytes, as the kernel and the allocator tell it."""
    tensors = [each for parameter in module.parameters() for each in _plain(parameter)]
    own = 0
    if any(tensor.is_cuda for tensor in tensors):
        blocks = [(s["address"], s["total_size"]) for s in torch.cuda.memory_snapshot()]
        for tensor in tensors:
            allocated = any(0 <= tensor.data_ptr() - start < size for start, size in blocks)
            own += tensor.nbytes * (tensor.is_cpu or allocated)
        return own / sum(tensor.nbytes for tensor in tensors)
    # With a GPU about, a model on the CPU may stay in its mapped file.
    files = "memfd:weighthost|safetensors" if torch.cuda.device_count() else "memfd:weighthost"
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if re.search(files, line)
    ]
    spans = [[int(each, 16) for each in line.split()[0].split("-")] for line in lines]
    for tensor in tensors:
        start, size = tensor.data_ptr(), tensor.nbytes
        if not any(low <= start < high for low, high in spans):
            own += size
        elif os.path.exists("/proc/self/pagemap"):
            with open("/proc/self/pagemap", "rb") as pagemap:
                pages = range(start, start + size, 4096)
                own += min(size, 4096 * sum(bool(_is_own_page(pagemap, at)) for at in pages))
    return own / sum(tensor.nbytes for tensor in tensors)


def forked(code):
    """The value of the code's last expression, in a child that need not import anything again."""
    if torch.cuda.is_initialized():  # A library has started CUDA, which no fork survives.
        command = [sys.executable, "-c", f"import programs; print(repr(programs.forked({code!r})))"]
        done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return ast.literal_eval(done.stdout.splitlines()[-1])
    tree = ast.parse(code)
    last = ast.Expression(tree.body.pop().value)
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            exec(compile(tree, "<program>", "exec"), names := {"programs": sys.modules[__name__]})
            reply = True, eval(compile(last, "<program>", "eval"), names)
        except BaseException:
            reply = False, traceback.format_exc()
        with open(theirs, "w") as pipe:
            pipe.write(repr(reply))
        os._exit(0)
    os.close(theirs)
    with open(ours) as pipe:
        text = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    succeeded, value = ast.literal_eval(text) if text else (False, f"it died with status {status}")
    assert succeeded, value
    return value
