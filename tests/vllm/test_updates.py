"""New versions, sleep, and vLLM's own ways of writing weights."""

import shutil
from importlib.metadata import version

import pytest
from engines import llama

import weighthost
from processes import WorkerError, eventually

FOLLOW = {"follow": "policy"}


def behind(daemon):
    rows = (each for each in daemon.client.list() if each.name == "policy")
    return " ".join(client.behind or "" for each in rows for client in each.clients)


def test_an_engine_follows_a_name(daemon, new_engine, llamas, stock):
    engine, other = new_engine(llamas(1), FOLLOW), new_engine(llamas(1), FOLLOW)
    assert engine.ready().ask() == other.ready().ask() == stock(llamas(1))
    assert engine("inside.cached_tokens(llm)") > 0

    weighthost.publish("policy", llama(2), socket=daemon.socket)
    assert engine("inside.cached_tokens(llm)") == 0
    assert engine.ask() == other.ask() == stock(llamas(2)) != stock(llamas(1))
    assert other.log.count("policy@1 is shared from") == 1
    other.close()

    assert daemon.client.load(llamas(1), "policy").notes == ()
    daemon.client.load(llamas(3), "policy", stage=True)
    assert engine.ask() == stock(llamas(1))
    daemon.client.promote("policy")
    assert engine.ask() == stock(llamas(3))
    daemon.client.rollback("policy")
    assert engine.ask() == stock(llamas(1))

    # The version and its build are all that is left, here and in the daemon.
    size = (llamas(1) / "model.safetensors").stat().st_size
    eventually(lambda: daemon.client.status().resident_bytes < 2.1 * size)
    assert 0.99 * size < engine.probe("mapped")[0] < 1.05 * size

    daemon.kill()
    assert engine.ask() == stock(llamas(1))
    daemon.start().client.wait("policy")
    daemon.client.load(llamas(2), "policy")
    eventually(lambda: engine.ask() == stock(llamas(2)))

    # An engine that starts again serves the name's version, not its MODEL.
    loads = engine.log.count("Loading weights took")
    assert engine.begin(llamas(1), FOLLOW).ready().ask() == stock(llamas(2))
    assert engine.log.count("Loading weights took") == loads


def test_a_version_that_does_not_fit_changes_nothing(daemon, new_engine, llamas, stock):
    daemon.client.load(llamas(1), "policy")
    engine = new_engine(llamas(1), FOLLOW).ready()
    tensors = llama(2).state_dict()
    key, norm = "model.layers.1.self_attn.k_proj.weight", "model.norm.weight"
    for weights, reason in [
        ({k: v for k, v in tensors.items() if k != key}, "layers.1.self_attn.qkv_proj"),
        ({k: v for k, v in tensors.items() if k != norm}, norm),
        (tensors | {"lm_head.weight": tensors["lm_head.weight"] * float("nan")}, "NaN"),
        (tensors | {"value_head.weight": tensors[norm]}, "value_head"),
        (llama(2, rms_norm_eps=0.1), "rms_norm_eps"),
    ]:
        weighthost.publish("policy", weights, socket=daemon.socket)
        assert engine.ask() == stock(llamas(1))
        assert reason in eventually(lambda: behind(daemon).strip())
        assert reason in engine.log
    assert engine("inside.cached_tokens(llm)") > 0
    weighthost.publish("policy", llama(2), socket=daemon.socket)
    assert engine.ask() == stock(llamas(2))


def test_sleep_gives_the_weights_back(daemon, new_engine, llamas, stock):
    engine = new_engine(llamas(1), FOLLOW).ready()
    for level in (1, 2):
        assert engine.probe("mapped") != [0]
        engine(f"llm.sleep({level})")
        assert engine.probe("mapped") == [0]
        assert [client.asleep for each in daemon.client.list() for client in each.clients] == [True]
        engine("llm.wake_up(['weights']), llm.collective_rpc('reload_weights')")
        engine("llm.wake_up()")
        assert engine.ask() == stock(llamas(1))

    # A sleeper holds no memory, so the daemon's death takes the build with it.
    engine("llm.sleep()")
    daemon.kill().start()
    engine("llm.wake_up()")
    assert engine.ask() == stock(llamas(1))

    for seed in (2, 3):
        engine("llm.sleep()")
        assert all(client.asleep for each in daemon.client.list() for client in each.clients)
        weighthost.publish("policy", llama(seed), socket=daemon.socket)
        engine("llm.wake_up()")
        assert engine.ask() == stock(llamas(seed))


def test_a_sleeper_never_wakes_on_other_files(daemon, new_engine, llamas, stock, tmp_path):
    folder = shutil.copytree(llamas(1), tmp_path / "model")
    engine = new_engine(llamas(1)).ready().begin(folder).ready()
    shutil.copy(llamas(2) / "model.safetensors", folder)
    engine("llm.sleep(), llm.wake_up()")
    assert engine.ask() == stock(llamas(1))
    engine("llm.sleep()")
    daemon.kill().start()
    with pytest.raises(WorkerError, match="has changed since the engine began"):
        engine("llm.wake_up()")
    assert engine("llm.llm_engine.is_sleeping()")


def test_a_reload_moves_one_engine_to_the_checkpoint(new_engine, llamas, stock, tmp_path):
    folder = shutil.copytree(llamas(1), tmp_path / "model")
    engine, other = new_engine(folder).ready(), new_engine(folder).ready()

    def reloaded(**arguments):
        engine(
            f"llm.collective_rpc('reload_weights', kwargs={arguments}), llm.reset_prefix_cache()"
        )
        return engine.ask()

    assert reloaded(weights_path=str(llamas(2))) == stock(llamas(2))
    assert other.ask() == other.begin(folder).ready().ask() == stock(llamas(1))
    assert reloaded(weights_path=str(folder)) == stock(llamas(1))
    shutil.copy(llamas(2) / "model.safetensors", folder)
    assert reloaded() == stock(llamas(2))
    assert other.ask() == stock(llamas(1))


@pytest.mark.skipif(version("vllm").startswith("0.32."), reason="its update_config fails anyway")
def test_a_reload_takes_the_model_from_update_config(new_engine, llamas, stock):
    engine = new_engine(llamas(1)).ready()
    changes = {"model_config": {"model": str(llamas(2))}}
    engine(f"llm.collective_rpc('update_config', args=({changes},))")
    engine("llm.collective_rpc('reload_weights')")
    assert engine.ask() == stock(llamas(2))


def test_vllms_own_writes_are_refused(new_engine, llamas, stock, tmp_path):
    folder = shutil.copytree(llamas(1), tmp_path / "model")
    engine = new_engine(folder, FOLLOW).ready()
    shutil.copy(llamas(2) / "model.safetensors", folder)
    for write in [
        "llm.collective_rpc('reload_weights')",
        f"llm.collective_rpc('reload_weights', kwargs={{'weights_path': {str(llamas(2))!r}}})",
        "llm.collective_rpc('reload_weights', args=([], None, False))",
        "llm.collective_rpc('reset_weights')",
        "llm.collective_rpc('probe_load_weights')",
        "llm.apply_model(lambda model: model.load_weights([]))",
        "llm.init_weight_transfer_engine({'init_info': {}})",
        "llm.start_weight_update()",
        "llm.update_weights({'update_info': {}})",
        "llm.finish_weight_update()",
    ]:
        with pytest.raises(WorkerError, match=r"shared and read-only.*weightctl load"):
            engine(write)
    assert engine.ask() == stock(llamas(1))
