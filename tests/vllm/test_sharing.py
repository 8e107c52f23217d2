"""Engines find each other's weights, and only the right ones."""

import os
import shutil

import pytest
from engines import without_weights

from processes import WorkerError, eventually
from weighthost._protocol.names import builder_in


def test_one_copy_serves_every_engine_through_crashes(daemon, new_engine, llamas, stock, tmp_path):
    folder = shutil.copytree(llamas(1), tmp_path / "model")
    size = (folder / "model.safetensors").stat().st_size
    pair = [new_engine(folder, worker_cls="inside.BudgetingWorker") for _ in range(2)]
    private = new_engine(folder, load_format="auto")
    for engine in (*pair, private):
        assert engine.ready().ask() == stock(llamas(1))

    assert sum(engine.log.count("Loading weights took") for engine in pair) == 1
    (build,) = daemon.client.list()
    assert (build.version, len(build.clients), builder_in(build.name)) == (1, 2, os.getuid())
    assert 0.99 * size < daemon.client.status().resident_bytes < 1.05 * size
    (unshared,) = private.probe("memory")
    for engine in pair:
        # What the engine takes off its budget is the same, whichever of the two has loaded.
        assert 0.99 * size < engine.probe("budget")[0] < 1.05 * size
        assert engine.probe("memory")[0]["anonymous"] < unshared["anonymous"] - 0.8 * size
    private.close()

    (folder / "model.safetensors").unlink()
    for engine in pair:
        engine.close()
    again = new_engine(folder).ready()
    assert again.ask() == stock(llamas(1))
    (memory,) = again.probe("memory")
    assert memory["shared"] > 0.99 * size and memory["private"] < 0.05 * size
    (client,) = daemon.client.show(build.name).clients
    assert client.shared_bytes == memory["shared"]

    daemon.kill()
    assert again.ask() == stock(llamas(1))
    daemon.start().client.wait(build.name)
    assert again.ask() == stock(llamas(1))
    assert again.begin(folder).ready().ask() == stock(llamas(1))


def test_the_key_is_the_content_and_the_layout(daemon, new_engine, llamas, stock, tmp_path):
    folder = shutil.copytree(llamas(1), tmp_path / "model")
    engine = new_engine(folder).ready()
    (first,) = daemon.states()

    # Neither the path nor the engine's limits decide the tensors.
    engine.begin(llamas(1), max_model_len=256, max_num_seqs=2).ready()
    assert [*daemon.states()] == [first]

    # A fine-tune has the same path, size and header.
    shutil.copy(llamas(2) / "model.safetensors", folder)
    assert engine.begin(folder).ready().ask() == stock(llamas(2)) != stock(llamas(1))
    assert engine.begin(folder, dtype="bfloat16").ready().ask() == stock(folder, dtype="bfloat16")
    assert len(daemon.states()) == 3

    bare, name = without_weights(folder, tmp_path / "bare"), first.partition("@")[0]
    with pytest.raises(WorkerError, match=f"has no weight files.*{name}"):
        engine.begin(bare).ready()
    assert engine.begin(bare, {"build": name}).ready().ask() == stock(llamas(1))
    with pytest.raises(WorkerError, match="was made for other settings"):
        engine.begin(bare, {"build": name}, dtype="float16").ready()


def test_another_engine_loads_if_the_first_dies(daemon, new_engine, llamas, stock):
    stalled = new_engine(llamas(1), worker_cls="inside.StallingWorker")
    eventually(lambda: "stalled" in stalled.log, 600)
    waiting = new_engine(llamas(1))
    eventually(
        lambda: "Starting to load model" in waiting.log or "from scratch" in waiting.log, 600
    )
    assert daemon.client.list() == []
    stalled.close()
    assert waiting.ready().ask() == stock(llamas(1))


def test_what_cannot_work_is_refused_at_the_start(daemon, new_engine, llamas):
    engine = new_engine(llamas(1), {"folow": "policy"})
    with pytest.raises(WorkerError, match=r"has 'folow'.*it takes follow"):
        engine.ready()
    keeps = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    several = keeps | {"kv_connector": "MultiConnector"}
    several["kv_connector_extra_config"] = {"connectors": [keeps]}
    for extra, options, message in [
        ({"follow": "a"}, {"kv_transfer_config": keeps}, "its connector would keep"),
        ({"follow": "a"}, {"kv_transfer_config": several}, "its connector would keep"),
        ({"follow": "policy@2"}, {}, "takes a name without a version"),
        ({"follow": "a", "build": "b"}, {}, "leave one of them out"),
        ({"timeout": "soon"}, {}, "timeout"),
        ({"socket": str(daemon.directory / "none"), "timeout": 0}, {}, "start `weighthostd`"),
        ({}, {"cpu_offload_gb": 1}, "--cpu-offload-gb"),
    ]:
        with pytest.raises(WorkerError, match=f"weighthost.errors.*{message}"):
            engine.begin(llamas(1), extra, **options).ready()
    assert daemon.client.list() == []
