"""llama.cpp's server, a real one that knows nothing of torch, on a tiny random model."""

import contextlib

import numpy as np

import sleepers
import unix_http
from processes import eventually

WIDTH, TOKENS = 128, 512

# Where the server has no code for this GPU, the driver compiles its kernels at the first start.
START_SECONDS = 400


def write_model(path):
    import gguf

    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{n:02X}>" if n < 256 else f"t{n}" for n in range(TOKENS)])
    rows = dict.fromkeys(["token_embd", "output"], TOKENS)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        rows[f"blk.0.{name}"] = WIDTH
    for name, count in rows.items():
        writer.add_tensor(f"{name}.weight", rng.standard_normal((count, WIDTH), np.float32) / 8)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def running(model, *under_run):
    """As `sleepers.running`. An answer is eight greedy tokens."""
    address = str(model.with_suffix(".sock"))
    options = "--n-gpu-layers", "99", "--flash-attn", "off", "--threads", "1", "--parallel", "1"

    def request(path, body=None):
        return unix_http.request(address, path, body, START_SECONDS)[1]

    def is_ready():
        assert server.poll() is None, "the server has ended"
        with contextlib.suppress(OSError):
            return request("/health").get("status") == "ok"

    def ask(n):
        body = {"prompt": [300, 301 + n], "n_predict": 8, "temperature": 0, "ignore_eos": True}
        answer = request("/completion", body | {"cache_prompt": False, "return_tokens": True})
        return answer["tokens"]

    model.with_suffix(".sock").unlink(missing_ok=True)
    command = ["llama-server", "--model", model, "--host", address, *options]
    with sleepers.running(command, *under_run) as server:
        eventually(is_ready, seconds=START_SECONDS)
        server.ask = ask
        yield server
