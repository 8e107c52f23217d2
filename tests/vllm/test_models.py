"""Other architectures and quantised checkpoints end as vLLM's own loader leaves them."""

import pytest
import torch
import transformers
from checkpoints import KINDS, make

from processes import WorkerError

FOLLOW = {"follow": "policy"}

SMALL = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2}
ATTENTION = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 256}
EXPERTS = ATTENTION | {"moe_intermediate_size": 64, "num_experts_per_tok": 2}

CONFIGS = {
    "tied": transformers.Qwen2Config(**ATTENTION, tie_word_embeddings=True),
    "experts": transformers.Qwen3MoeConfig(**EXPERTS, num_experts=4),
    # It keeps views of its parameters in buffers.
    "state space": transformers.Mamba2Config(**SMALL, num_heads=4, head_dim=64, n_groups=1),
    # It derives further weights, and writes them over themselves.
    "latent attention": transformers.DeepseekV2Config(
        **EXPERTS, n_routed_experts=4, first_k_dense_replace=2, q_lora_rank=None
    ),
}


def test_each_architecture_has_stock_vllms_tensors(daemon, new_engine, llamas, tmp_path, subtests):
    engine = new_engine(llamas(1), load_format="auto").ready()
    for name, config in CONFIGS.items():
        with subtests.test(name):
            folders, states = [tmp_path / f"{name} {seed}" for seed in (1, 2)], []
            for seed, folder in enumerate(folders):
                torch.manual_seed(seed)
                transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
                states += engine.begin(folder, load_format="auto").ready().probe("state")
            assert states[0] != states[1]
            assert engine.begin(folders[0], {"follow": name}).ready().probe("state")[0] == states[0]
            (memory,) = engine.probe("memory")
            assert memory["shared"] > 0.95 * (folders[0] / "model.safetensors").stat().st_size

            daemon.client.load(folders[1], name)
            engine("llm.llm_engine.step()")
            assert "does not update" not in engine.log
            assert engine.probe("state")[0] == states[1]


@pytest.mark.parametrize("kind", [each for each in KINDS if each != "plain"])
def test_two_engines_have_stock_vllms_tokens(daemon, new_engine, stock, tmp_path, kind):
    first, second = (make(tmp_path / str(seed), seed, **KINDS[kind]) for seed in (1, 2))
    size = (first / "model.safetensors").stat().st_size
    old, new = (stock(each, dtype="bfloat16") for each in (first, second))
    assert old != new
    one = new_engine(first, FOLLOW, dtype="bfloat16").ready()
    (first / "model.safetensors").unlink()
    two = new_engine(first, FOLLOW, dtype="bfloat16", max_num_batched_tokens=1024).ready()
    assert one.ask() == two.ask() == old
    daemon.client.load(second, "policy")
    assert one.ask() == two.ask() == new
    assert "Loading weights took" not in two.log
    (memory,) = two.probe("memory")
    assert memory["shared"] > 0.99 * size


def test_an_adapter_stays_on_through_an_update(daemon, new_engine, stock_engine, tmp_path):
    first, second = (make(tmp_path / str(seed), seed) for seed in (1, 2))
    options = {"dtype": "bfloat16", "enable_lora": True, "max_lora_rank": 8}

    def answers(engine):
        return engine.ask(), engine.ask(first / "adapter")

    old, new = (
        answers(stock_engine.begin(each, load_format="auto", **options).ready())
        for each in (first, second)
    )
    assert len({str(each) for each in (*old, *new)}) == 4
    one, two = (new_engine(first, FOLLOW, **options).ready() for _ in range(2))
    assert answers(one) == answers(two) == old
    daemon.client.load(second, "policy")
    assert answers(one) == answers(two) == new
    assert "Loading weights took" not in two.log
    (memory,) = two.probe("memory")
    assert memory["shared"] > 0.99 * (first / "model.safetensors").stat().st_size


def test_another_quantisation_is_refused_before_any_loading(daemon, new_engine, tmp_path):
    method = {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]}
    folder = make(tmp_path, 1, quantization_config=method | {"activation_scale_ub": 1200.0})
    engine = new_engine(folder, dtype="bfloat16", allow_deprecated_quantization=True)
    with pytest.raises(WorkerError, match=r"does not let FBGEMM.*use another --load-format"):
        engine.ready()
    assert "Loading weights took" not in engine.log
    assert daemon.client.list() == []
