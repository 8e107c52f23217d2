"""Finding the build of a source, or having one engine make it.

A checkpoint's build has a name of its own. The builds that an engine moves on to are versions of
one name, so that each has the layout of the one before, and swaps in place. Engines with one layout
take turns, so that only one of them reads the source.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import vllm
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.logger import init_logger

from weighthost._common import render, torch_private
from weighthost._common.torch import torch
from weighthost._model.group import Group
from weighthost._protocol import messages
from weighthost._protocol.names import build_name, pack_metadata
from weighthost._protocol.reports import DaemonStatus
from weighthost._protocol.shards import Shard
from weighthost._publish.replica import Contents, publish_replica
from weighthost._rpc.contact import Contact
from weighthost._rpc.deadline import Deadline
from weighthost._rpc.lease import Lease, Target, default_label
from weighthost._rpc.pieces import Piece
from weighthost._segments.cuda import Gpu
from weighthost._share.builds import name_for, turn
from weighthost._weights.devices import gpu_named
from weighthost.errors import ModelNotFoundError, SourceError
from weighthost.integrations._vllm import filling, sources
from weighthost.integrations._vllm.converting import Conversion, VersionConversion
from weighthost.integrations._vllm.options import Options, check_engine
from weighthost.integrations._vllm.sources import Checkpoint, Source, Version

T = TypeVar("T")

# vLLM shows only the loggers under its own name.
log = init_logger("vllm.weighthost")

# What decides the processed tensors, by the part of vLLM's configuration. A release that lacks a
# setting has no such choice.
SETTINGS = {
    "model_config": (
        "dtype",
        "head_dtype",
        "quantization",
        "quantization_config",
        "model_impl",
        "runner_type",
        "convert_type",
        "code_revision",
        "use_mla",
    ),
    "model_config.multimodal_config": (
        "language_model_only",
        "mm_encoder_only",
        "mm_encoder_tp_mode",
        "limit_per_prompt",
    ),
    "parallel_config": (
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "prefill_context_parallel_size",
        "decode_context_parallel_size",
        "enable_expert_parallel",
        "expert_placement_strategy",
        "all2all_backend",
    ),
    "kernel_config": ("moe_backend", "linear_backend", "linear_backend_per_quant", "monokernel"),
    "attention_config": ("backend", "indexer_kv_dtype"),
    "cache_config": ("cache_dtype", "kv_cache_dtype_skip_layers", "sliding_window_cache_dtype"),
    "engram_config": ("cpu_offload", "dp_shared_memory", "embedding_across_dp"),
    "speculative_config": ("method",),
    "lora_config": ("fully_sharded_loras",),
}

# vLLM's environment variables that choose kernels, or split the model.
_VARIABLE = re.compile(
    r"VLLM_.*(AITER|AWQ|BATCH_INVARIANT|EXPERT|FP4|FP8|GEMM|HUMMING|INT4|KERNEL|LOCALITY|MARLIN"
    r"|MLA|MOE|PARTITION|QUANT|REPLICATE)"
)


class Ranks(Group):
    """The ranks that have one daemon are a host. Their shards make one version there."""

    def __init__(self, contact: Contact) -> None:
        # Not vLLM's world, which may hold other data-parallel engines.
        axes = get_tp_group(), get_pcp_group(), get_pp_group()
        super().__init__(Group.of(*(axis.cpu_group for axis in axes if axis.world_size > 1)).gather)
        self.rank = 0
        for axis in reversed(axes):
            self.rank = self.rank * axis.world_size + axis.rank_in_group

        def daemon() -> str:
            with contact.connect() as connection:
                return connection.request(messages.Status(), DaemonStatus).instance

        daemons = self.together(daemon)
        local = [rank for rank, each in enumerate(daemons) if each == daemons[self.rank]]
        # For each rank, the first rank of its host.
        self.hosts = [daemons.index(each) for each in daemons]
        self.shard = Shard(local.index(self.rank), len(local))

    def once(self, step: Callable[[], T]) -> T:
        """Run `step` on each host's first rank, and return the result of this rank's host."""
        results: list[Any] = self.together(lambda: step() if self.shard.rank == 0 else None)
        result: T = results[self.hosts[self.rank]]
        return result


@dataclass(frozen=True)
class _Build:
    """`version` is None if the build has yet to be made."""

    name: str
    version: int | None
    metadata: dict[str, Any]


class Builds:
    """One engine's builds. The constructor and each public method are collectives."""

    def __init__(self, config: Any) -> None:
        options = Options.of(config.load_config)
        self.ranks = ranks = Ranks(options)
        self.options = replace(options, label=f"{default_label()} rank {ranks.rank}")
        check_engine(config, options, len({*ranks.hosts}))
        self.gpu = gpu_named("the engine", torch.device(config.device_config.device).type)
        self._family = _family_of(config, options.follow, ranks, self.gpu)
        # A checkpoint's digest, once known. A sleeper wakes on that, whatever the files do.
        self._contents: dict[Checkpoint, str] = {}
        self._name: str | None = None
        # Building a model changes the configuration.
        self._config = copy.deepcopy(config)

    def checkpoint(self, path: str, revision: str | None) -> Checkpoint:
        config = filling.spare_config(self._config)
        config.model_config.model, config.model_config.revision = path, revision
        model = self.ranks.each(lambda: filling.empty_model(config))
        return self.ranks.once(lambda: Checkpoint.of(config.model_config, model))

    def first(self, checkpoint: Checkpoint) -> tuple[Source, Lease]:
        """The source that a starting engine serves, and a lease on this rank's shard of it."""
        with contextlib.ExitStack() as held:
            source = self.ranks.once(lambda: self._followed(held)) or checkpoint
            return source, self.lease(source)

    def _followed(self, held: contextlib.ExitStack) -> Version | None:
        """The followed name's current version, if it has one, which stays while it is `held`."""
        name = self.options.follow
        if name is None:
            return None
        connection = held.enter_context(self.options.connect())
        current = functools.partial(sources.current, connection, name, Deadline())
        lease = Lease.current(connection, current, self.options.label)
        return Version.of(held.enter_context(lease)) if lease else None

    def lease(self, source: Source) -> Lease:
        for _ in range(2):  # A build may go between being found and being leased.
            with contextlib.suppress(ModelNotFoundError):
                return self._lease(source)
        return self._lease(source)

    def _lease(self, source: Source) -> Lease:
        ranks = self.ranks
        with contextlib.ExitStack() as turns, contextlib.ExitStack() as undo:
            build = ranks.once(lambda: self._find(source))
            if not all(ranks.gather(build is not None)):
                # If each host took a turn of its own, two engines could block each other.
                ours = turn(self._family, self.options, again=True)
                ranks.each(lambda: turns.enter_context(ours) if ranks.rank == 0 else None)
                build = ranks.once(lambda: self._find(source) or self._find_by_content(source))
            assert build is not None
            if isinstance(source, Checkpoint):
                self._contents[source] = build.metadata["content"]
            version = self._make(build, source)
            target = Target(build.name, version, self.gpu.uuid if self.gpu else None)
            lease = ranks.each(lambda: self._hold(target, undo))
            undo.pop_all()
        self._name = build.name
        did = "loaded and hosted as" if build.version is None else "shared from"
        log.info("weighthost: %s is %s %s@%d", source, did, build.name, version)
        return lease

    def _hold(self, target: Target, undo: contextlib.ExitStack) -> Lease:
        pieces = [Piece(target.gpu_uuid, self.ranks.shard)]
        connection = undo.enter_context(self.options.connect())
        lease = Lease(connection, target, self.options.label, follow=False, pieces=pieces)
        return undo.enter_context(lease)

    def _hosted(self) -> list[_Build]:
        """The builds with this engine's layout, the newest first."""
        dated = {}
        with self.options.connect() as connection:
            held = {
                (each.name, each.version)
                for each in connection.request(messages.List(), messages.Models).models
                if each.name.startswith(self._family)
                and each.state not in ("lost", "failed")
                and each.publisher_uid == connection.hello.uid
            }
            for name in {name for name, _ in held}:
                history = connection.request(messages.History(name, wait=False), messages.Versions)
                for each in history.versions:
                    if (name, each.version) in held and "source" in each.metadata:
                        build = _Build(name, each.version, dict(each.metadata))
                        dated[each.time or "", each.version, name] = build
        return [dated[key] for key in sorted(dated, reverse=True)]

    def _find(self, source: Source) -> _Build | None:
        """Reads no weights."""
        hosted = self._hosted()
        if isinstance(source, Version):
            return _having(hosted, "content", source.key)
        content = self._contents.get(source)
        if content and (found := _having(hosted, "content", content)):
            return found
        if content and (self.options.build or not source.stamp):
            raise SourceError(f"the daemon has lost the weights of {source}; restart the engine")
        if name := self.options.build:
            # After a reload, a later version of the name has other weights.
            first = (each for each in hosted if each.metadata["content"][:16] in name)
            found = next((each for each in first if each.name == name), None)
            what = f"{name} is not hosted, or was made for other settings"
        elif source.stamp:
            return _having(hosted, "stamp", source.stamp)
        else:
            found = _having(hosted, "source", source.path)
            what = f"{source} has no weight files, and none are hosted from there for this engine"
        if found is None:
            others = [f"{each.name} (from {each.metadata['source']})" for each in hosted]
            choice = f', or choose with {{"build": NAME}} among {render.some(others, 4)}'
            raise SourceError(f"{what}; give vLLM a whole checkpoint{choice if others else ''}")
        return found

    def _find_by_content(self, source: Source) -> _Build:
        if isinstance(source, Version):
            metadata = {"content": source.key}
        else:
            source.check_unchanged()
            metadata = {"content": source.content(), "stamp": source.stamp or ""}
        with self.options.connect() as connection:
            name = build_name(self._family, connection.hello.uid)
        if not self.options.follow:
            name += f"-{metadata['content'][:16]}"
        new = _Build(self._name or name, None, metadata | {"source": str(source)})
        return _having(self._hosted(), "content", metadata["content"]) or new

    def _make(self, build: _Build, source: Source) -> int:
        """Other hosts may have to load, even if this one has the build."""
        kind = VersionConversion if isinstance(source, Version) else Conversion

        def convert() -> Contents | None:
            if build.version:
                return None
            conversion = kind(self._config, source, self.options)
            held.callback(conversion.close)
            return conversion.run()

        with contextlib.ExitStack() as held:
            contents = self.ranks.each(convert)
            return self.ranks.each(lambda: build.version or self._publish(build, contents))

    def _publish(self, build: _Build, contents: Contents | None) -> int:
        assert contents is not None
        request = messages.Publish(
            build.name,
            0,
            self.options.label or "",
            metadata=pack_metadata(build.metadata),
            transient=True,
            shard=self.ranks.shard,
        )
        with self.options.connect() as connection, torch_private.no_torch_function():
            return publish_replica(connection, request, self.gpu, contents)[0].version


def _having(builds: list[_Build], key: str, value: str) -> _Build | None:
    return next((each for each in builds if each.metadata.get(key) == value), None)


def _family_of(config: Any, follow: str | None, ranks: Ranks, gpu: Gpu | None) -> str:
    """What the names of this engine's builds begin with. Loading may change `config`."""
    model, parallel = config.model_config, config.parallel_config
    key = {
        "vllm": vllm.__version__,
        "model": _architecture(model),
        "settings": {part: _settings(config, part) for part in SETTINGS},
        "variables": {name: text for name, text in os.environ.items() if _VARIABLE.match(name)},
        "experts": model.is_moe and [parallel.data_parallel_size, parallel.data_parallel_rank],
        "follow": follow,
    }
    keys = ranks.gather([json.dumps(key, sort_keys=True, default=str), gpu and gpu.uuid])
    stem = (follow or model.architecture)[:100]
    return name_for(f"{stem}-vllm", None, keys, ranks.hosts)


def _settings(config: Any, part: str) -> list[object] | None:
    for name in part.split("."):
        config = getattr(config, name, None)
    return config and [getattr(config, name, None) for name in SETTINGS[part]]


def _architecture(model: Any) -> object:
    # vLLM unties the embeddings if the weight files have both, and an engine may have no files.
    untied = model.word_embeddings_untied_by_checkpoint
    text = model.hf_config.get_text_config().to_dict()

    def tidied(settings: dict[Any, Any]) -> dict[str, Any]:
        kept = {
            str(key): tidied(value) if isinstance(value, dict) else value
            for key, value in settings.items()
            if not str(key).startswith("_") and key != "transformers_version"
        }
        if settings is whole or settings == text:
            kept["tie_word_embeddings"] = bool(untied or settings.get("tie_word_embeddings"))
        return kept

    whole = model.hf_config.to_dict()
    return tidied(whole)
