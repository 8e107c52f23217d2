"""What the loader relies on in vLLM and in torch. These start no engine."""

import dataclasses
import importlib
import importlib.util
import json
import types

import pytest
import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.v1.worker.gpu_worker import Worker

from weighthost.errors import IncompatibleError, SourceError
from weighthost.integrations._vllm import builds, worker
from weighthost.integrations._vllm.filling import Watched
from weighthost.integrations._vllm.sources import Checkpoint


def test_the_key_has_all_that_vllms_own_key_has():
    homes = "vllm.preload", "vllm.model_executor.model_loader.weight_cache"
    home = next(filter(importlib.util.find_spec, homes))
    theirs = importlib.import_module(f"{home}.protocol").WeightCacheKey
    ours = {name for names in builds.SETTINGS.values() for name in names}
    ours |= {f"engram_{name}" for name in builds.SETTINGS["engram_config"]}
    under_other_names = {
        *("checkpoint", "revision", "vllm_version", "is_draft", "model_arch"),
        *("quant_config_hash", "rope_parameters_hash", "kv_cache_dtype", "mm_disabled_modalities"),
        *("tp_size", "tp_rank", "pp_size", "pp_rank", "dp_size", "dp_rank"),
    }
    assert {each.name for each in dataclasses.fields(theirs)} - under_other_names <= ours


def test_each_method_of_a_worker_that_touches_weights_is_accounted_for():
    harmless = {
        *("compute_weight_checksums", "shutdown_weight_transfer_engine"),
        *("supports_draft_weight_updates", "has_incomplete_weight_update"),
    }
    public = {name for name in dir(Worker) if "weight" in name and not name.startswith("_")}
    assert public - harmless == {"reload_weights", *worker.WRITERS}


def test_processing_never_writes_a_shared_tensor():
    weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3), requires_grad=False)
    address = weight.data_ptr()
    with Watched({"weight": weight}) as watched:
        assert weight.data.t().copy_(weight.t() + 0).data_ptr() == address
        assert weight.copy_(weight + 0) is weight
        with pytest.raises(IncompatibleError, match="changes weight in each engine"):
            weight[0].mul_(2)
        with pytest.raises(IncompatibleError):
            torch.add(weight, 1, out=weight)
    assert weight.equal(torch.arange(6.0).view(2, 3))
    assert watched.derived_from() == set()


def test_processing_notes_what_private_values_come_from():
    tensors = {name: torch.ones(4) for name in ("viewed", "kept", "copied", "read", "dropped")}
    with Watched(tensors | {"scale": (scale := torch.ones(1))}) as watched:
        alive = [tensors["viewed"].view(2, 2), torch.empty_like(tensors["viewed"])]
        alive += [(tensors["kept"] * scale).t(), torch.empty(4).copy_(tensors["copied"])]
        tensors["read"].sum().item()
        tensors["dropped"].double()
    assert watched.derived_from() == {"kept", "scale", "copied", "read"}


def test_a_hub_models_commit_stands_for_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model, cached = types.SimpleNamespace(model="org/name", revision=None), []
    with pytest.raises(SourceError, match="neither a folder nor"):
        Checkpoint.of(model)
    (refs := tmp_path / "models--org--name" / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        (snapshot := refs.parent / "snapshots" / commit).mkdir(parents=True)
        (snapshot / "config.json").write_text("{}")
        (refs / "main").write_text(commit)
        cached.append(Checkpoint.of(model))
    assert cached[0].content() != cached[1].content()
    model.revision = "a" * 40
    assert Checkpoint.of(model) == cached[0]


def test_the_key_is_of_all_the_files_that_vllm_reads(tmp_path):
    index = {"weight_map": {"w": "shards/a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    files = [tmp_path / "shards/a.safetensors", tmp_path / "audio/b.pt"]
    for file in files:
        file.parent.mkdir()
        file.write_text("old")
    config = types.SimpleNamespace(model=str(tmp_path), revision=None)
    further = DefaultModelLoader.Source(str(tmp_path), None, subfolder="audio")
    model = types.SimpleNamespace(secondary_weights=[further])
    keys = {Checkpoint.of(config, model).content()}
    for file in files:
        file.write_text("new")
        keys.add(Checkpoint.of(config, model).content())
    assert len(keys) == 3
