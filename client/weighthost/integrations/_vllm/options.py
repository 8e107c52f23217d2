"""What `--model-loader-extra-config` may say, and what an engine may not be combined with."""

from __future__ import annotations

import dataclasses
from typing import Any

from weighthost._protocol.names import check_name
from weighthost._rpc.contact import Contact
from weighthost.errors import UsageError

_OURS = ("follow", "build", "socket", "timeout")
# vLLM's default loader takes these, and gets them.
_OF_VLLM = ("enable_multithread_load", "enable_weights_track", "num_threads")


@dataclasses.dataclass(frozen=True)
class Options(Contact):
    follow: str | None = None
    build: str | None = None
    timeout: float | None = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.timeout is None:
            raise UsageError("timeout must be a number of seconds")
        for name in (self.follow, self.build):
            if name is not None:
                check_name(name)
        if self.follow and self.build:
            raise UsageError("follow and build both name the weights; leave one of them out")

    @classmethod
    def of(cls, load_config: Any) -> Options:
        given = load_config.model_loader_extra_config
        if unknown := [key for key in given if key not in (*_OURS, *_OF_VLLM)]:
            raise UsageError(
                f"--model-loader-extra-config has {unknown[0]!r}, which --load-format weighthost "
                f"does not know; it takes {', '.join((*_OURS, *_OF_VLLM))}"
            )
        return cls(**{key: value for key, value in given.items() if key in _OURS})


def stock_load_config(load_config: Any) -> Any:
    given = load_config.model_loader_extra_config
    extra = {key: value for key, value in given.items() if key in _OF_VLLM}
    return dataclasses.replace(load_config, load_format="auto", model_loader_extra_config=extra)


def check_engine(config: Any, options: Options, hosts: int) -> None:
    parallel, offload = config.parallel_config, config.offload_config
    if parallel.enable_eplb or parallel.enable_elastic_ep:
        raise UsageError(
            "--enable-eplb and --enable-elastic-ep rewrite the experts, and shared weights are "
            "read-only; leave them out, or use another --load-format"
        )
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise UsageError(
            "--cpu-offload-gb and --offload-group-size move weights off the GPU, where they are "
            "shared; leave them out, or use another --load-format"
        )
    if options.follow and (
        hosts > 1
        or (parallel.data_parallel_size > 1 and config.model_config.is_moe)
        or parallel.distributed_executor_backend == "external_launcher"
    ):
        raise UsageError(
            f"this engine cannot follow {options.follow}, since its ranks could not update all at "
            "once: they must be on one host, and have one scheduler (no data-parallel experts, and "
            "no external launcher); leave out follow, and restart the engine to change its weights"
        )
    if options.follow and (config.ec_transfer_config or _cannot_reset(config.kv_transfer_config)):
        raise UsageError(
            f"this engine cannot follow {options.follow}, since its connector would keep a cache "
            "of the old weights' results; leave out follow, or take a KV connector with reset_cache"
        )


def _cannot_reset(transfer: Any) -> bool:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    if transfer is None or transfer.kv_connector is None:
        return False
    inner = (type(transfer)(**each) for each in transfer.get_from_extra_config("connectors", ()))
    reset = KVConnectorFactory.get_connector_class(transfer).reset_cache
    return reset is KVConnectorBase_V1.reset_cache or any(map(_cannot_reset, inner))
