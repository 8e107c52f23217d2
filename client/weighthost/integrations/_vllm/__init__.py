"""`vllm serve MODEL --load-format weighthost`.

vLLM turns a checkpoint into tensors of its own: fused, split among the ranks, and packed for its
kernels. One engine does that, and hosts the result as a build. Every engine then runs on the build.

| Runs in | Module | Its job |
|---|---|---|
| each worker | `loader` | vLLM's way in |
| | `worker` | Hold the rank's shard, swap it, sleep, and refuse writes |
| | `builds` | Find the build for a source and a layout, or have one engine make it |
| | `converting`, `filling` | Make a shard from a checkpoint; put a hosted shard into a model |
| | `twin`, `differences` | Find what loading has made, wherever a model keeps it |
| | `sources` | Tell one checkpoint, or version, from another |
| the engine's core | `engine` | Connect the core to its workers' shards |
| | `following` | Update between steps |
"""

LOAD_FORMAT = "weighthost"


def register() -> None:
    """The entry point, which vLLM calls in each of its processes, whatever the load format."""
    import vllm
    from vllm.model_executor.model_loader import register_model_loader

    from weighthost._common.patches import adapt
    from weighthost.integrations._vllm import engine, loader

    register_model_loader(LOAD_FORMAT)(loader.Loader)
    if not engine.VLLM.is_too_old(vllm.__version__):
        adapt(engine.ADAPTER)
