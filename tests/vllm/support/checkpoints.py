"""Checkpoints with random weights, laid out as published ones are. Each has a LoRA adapter."""

import json

import torch
from safetensors.torch import save_file

HEAD = 128

# Layers, hidden size, inner size and vocabulary.
SIZES = {
    "tiny": (2, 512, 512, 1024),
    "small": (3, 2048, 8192, 32000),
    "8b": (32, 4096, 14336, 128256),
}

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BY_BLOCK = FP8 | {"weight_block_size": [128, 128]}
ROUTERS = [f"model.layers.{index}.mlp.gate" for index in range(32)]
EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
}

KINDS = {
    "plain": {},
    "fp8 per tensor": {"quantization_config": FP8},
    "fp8 by block": {"quantization_config": BY_BLOCK},
    "experts": EXPERTS,
    "fp8 experts": EXPERTS | {"quantization_config": BY_BLOCK | {"ignored_layers": ROUTERS}},
}


def make(folder, seed, size="tiny", **changes):
    """A Llama in bfloat16, unless the `changes` to its configuration say otherwise."""
    layers, hidden, inner, vocabulary = SIZES[size]
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "head_dim": HEAD,
        "num_attention_heads": hidden // HEAD,
        "num_key_value_heads": hidden // HEAD // 4,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    } | changes
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator, device=device) * 1.4 / hidden**0.5

    tensors, adapter = {}, {}
    for name, shape in _shapes(config):
        values = random(*shape) + (1 if name.endswith("norm") else 0)
        made = {"weight": values.bfloat16()}
        if name.endswith("_proj") and "quantization_config" in config:
            made = _quantised(values, config["quantization_config"])
        tensors |= {f"{name}.{key}": each.cpu() for key, each in made.items()}
        if name.endswith(("q_proj", "v_proj")):
            for part, each in {"A": random(8, shape[1]), "B": random(shape[0], 8)}.items():
                adapter[f"base_model.model.{name}.lora_{part}.weight"] = each.bfloat16().cpu()
    torch.cuda.empty_cache()

    (folder / "adapter").mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    save_file(adapter, folder / "adapter/adapter_model.safetensors")
    lora = {"peft_type": "LORA", "r": 8, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(lora))
    return folder


def _shapes(config):
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    yield "model.embed_tokens", (vocabulary, hidden)
    yield "model.norm", (hidden,)
    yield "lm_head", (vocabulary, hidden)
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    for name, rows in {"q": hidden, "k": hidden // 4, "v": hidden // 4, "o": hidden}.items():
        layer[f"self_attn.{name}_proj"] = rows, hidden
    blocks, inner = ["mlp"], config["intermediate_size"]
    if "num_experts" in config:
        blocks = [f"mlp.experts.{each}" for each in range(config["num_experts"])]
        inner = config["moe_intermediate_size"]
        layer["mlp.gate"] = len(blocks), hidden
        layer["self_attn.q_norm"] = layer["self_attn.k_norm"] = (HEAD,)
    for block in blocks:
        layer[f"{block}.gate_proj"] = layer[f"{block}.up_proj"] = inner, hidden
        layer[f"{block}.down_proj"] = hidden, inner
    for index in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            yield f"model.layers.{index}.{name}", shape


def _quantised(values, method):
    if "weight_block_size" not in method:
        scale = values.abs().max() / 448
        return {"weight": (values / scale).to(torch.float8_e4m3fn), "weight_scale": scale}
    blocks = values.view(len(values) // 128, 128, -1, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    weight = (blocks / scale).view_as(values).to(torch.float8_e4m3fn)
    return {"weight": weight, "weight_scale_inv": scale[:, 0, :, 0].contiguous()}
