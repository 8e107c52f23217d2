"""vLLM on a GPU of 80 GB that nothing else uses, with torch.compile and CUDA graphs."""

import json
import re

import pytest
import torch
from checkpoints import KINDS, make
from servers import FOLLOW, HOSTED, need_vllm_for_a_gpu

pytestmark = pytest.mark.alone

TOKENS = 32
GIB = 1 << 30
# Inductor chooses among kernels by their times, so two engines can differ in their last bits, and
# with random weights in their tokens. Dynamo undoes TORCHINDUCTOR_DETERMINISTIC.
UNTUNED = {"deterministic": True, "triton.autotune_pointwise": False, "combo_kernels": False}
FIXED = (
    f"--compilation-config={json.dumps({'inductor_compile_config': UNTUNED})}",
    # Engines that start together would disturb each other's memory profiling.
    f"--kv-cache-memory-bytes={GIB}",
    "--gpu-memory-utilization=0.1",
)


@pytest.fixture(autouse=True)
def only_with_vllm_for_a_gpu(cuda):
    need_vllm_for_a_gpu()


@pytest.fixture(autouse=True)
def adapters_add_in_one_order(monkeypatch, tmp_path):
    """By default, an adapter's kernel adds up its parts in the order in which they finish."""
    kernel = {"block_m": 32, "block_n": 16, "block_k": 256, "split_k": 1}
    kernel |= {"num_warps": 4, "num_ctas": 1, "num_stages": 2}
    by_slices = {slices: {1: {1: {1: kernel}}} for slices in (1, 2, 3)}
    gpu = re.sub("[ -]", "_", torch.cuda.get_device_name())
    (tmp_path / f"{gpu}_SHRINK.json").write_text(json.dumps({1: by_slices}))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))


def two_checkpoints(tmp_path, kind):
    return [make(tmp_path / str(seed), seed, "small", **KINDS[kind]) for seed in (1, 2)]


def check_through_updates(daemon, new_server, folders, flags, answer):
    """Two engines answer as stock vLLM does. Returns stock's answers for the first folder."""
    stock = [new_server("cuda", each, *FIXED, *flags) for each in folders]
    engines = [new_server("cuda", folders[0], *FIXED, *FOLLOW, *flags) for _ in range(2)]
    old, new = (answer(each.ready()) for each in stock)
    assert old != new
    assert [answer(each.ready()) for each in engines] == [old, old]
    assert sum(each.log.count("Loading weights took") for each in engines) == 1

    daemon.client.load(folders[1], "policy", device="cpu")
    assert [answer(each) for each in engines] == [new, new]
    daemon.client.load(folders[0], "policy", device="cuda:0")
    assert [answer(each) for each in engines] == [old, old]
    daemon.client.rollback("policy")
    assert [answer(each) for each in engines] == [new, new]
    daemon.kill()
    assert [answer(each) for each in engines] == [new, new]
    daemon.start()
    return old


@pytest.mark.parametrize("kind", KINDS)
def test_two_engines_have_stock_vllms_tokens(daemon, new_server, tmp_path, kind):
    folders = two_checkpoints(tmp_path, kind)
    check_through_updates(daemon, new_server, folders, (), lambda server: server.ask(TOKENS))


def test_an_adapter_stays_on_through_updates(daemon, new_server, tmp_path):
    def answer(server):
        return server.ask(TOKENS), server.ask(TOKENS, model="tuned")

    folders = two_checkpoints(tmp_path, "plain")
    flags = "--enable-lora", "--lora-modules", f"tuned={folders[0]}/adapter"
    plain, tuned = check_through_updates(daemon, new_server, folders, flags, answer)
    assert plain != tuned


def test_a_sleeper_wakes_on_the_current_version(daemon, new_server, tmp_path):
    folders = two_checkpoints(tmp_path, "plain")
    stock = [new_server("cuda", each, *FIXED) for each in folders]
    engine = new_server("cuda", folders[0], *FIXED, *FOLLOW, "--enable-sleep-mode")
    old, new = (each.ready().ask(TOKENS) for each in stock)
    assert engine.ready().ask(TOKENS) == old != new
    for level in (1, 2):
        engine.call(f"/sleep?level={level}", {})
        assert [each.state for each in daemon.client.list()] == ["parked"]
        engine.call("/wake_up", {})
        assert engine.ask(TOKENS) == old
    engine.call("/sleep?level=2", {})
    daemon.client.load(folders[1], "policy", device="cpu")
    engine.call("/wake_up", {})
    assert engine.ask(TOKENS) == new


def test_a_second_engine_has_no_copy_and_stock_vllms_cache(new_server, tmp_path):
    """The example in the docs. Each engine starts alone, and sizes its own KV cache."""
    folder = make(tmp_path, 1, "8b")
    size = (folder / "model.safetensors").stat().st_size

    def start(*flags):
        free, _ = torch.cuda.mem_get_info()
        # Compiling takes memory that an engine with a warm cache does not need.
        server = new_server("cuda", folder, "--gpu-memory-utilization=0.5", "-O0", *flags).ready()
        cache = float(re.search(r"Available KV cache memory: (\S+) GiB", server.log)[1])
        return server, cache, free - torch.cuda.mem_get_info()[0]

    stock, stock_cache, stock_bytes = start()
    expected = stock.ask(TOKENS)
    stock.close()
    first, first_cache, _ = start(*HOSTED)
    second, second_cache, second_bytes = start(*HOSTED)
    assert first.ask(TOKENS) == second.ask(TOKENS) == expected
    assert [first_cache, second_cache] == pytest.approx([stock_cache] * 2, abs=0.5)
    assert second_bytes == pytest.approx(stock_bytes - size, abs=GIB)
