"""An argument of a wrong type is a UsageError, for every parameter of the public interface."""

import inspect
import math

import numpy as np
import pytest
import torch
import transformers

import weighthost


def test_every_parameter_refuses_a_wrong_type(new_daemon, checkpoint, monkeypatch):
    daemon = new_daemon("--device", "cpu").start()
    monkeypatch.setenv("WEIGHTHOST_SOCKET", daemon.socket)
    module = torch.nn.Linear(2, 2)
    daemon.client.load(path := checkpoint("net", module.state_dict()))
    right = {
        "name": "net",
        "callback": print,
        "seconds": math.inf,
        "path": path,
        "source": path,
        "cls": transformers.AutoModel,
        "model": module,
        "module": module,
        "module_or_state_dict": module,
    }
    public = [getattr(weighthost, name) for name in weighthost.__all__]
    functions = [weighthost.Client, *filter(inspect.isfunction, public)]
    for owner in (daemon.client, model := daemon.attach("net")):
        methods = inspect.getmembers(owner, inspect.ismethod)
        functions += [method for name, method in methods if not name.startswith("_")]

    tried = set()
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
        needed = {each.name: right[each.name] for each in named if each.default is each.empty}
        for parameter in named:
            for wrong in (object(), [object()], b"net"):
                with pytest.raises(weighthost.UsageError):
                    function(**needed | {parameter.name: wrong})
            tried.add(parameter.name)
    assert tried >= {*right, "timeout", "private", "shared", "progress", "force", "socket"}
    assert daemon.states() == {f"net@{model.version}": "ready"}


def test_the_error_names_the_argument_and_what_it_takes():
    with pytest.raises(weighthost.UsageError, match="timeout must be a number of seconds, not str"):
        weighthost.attach("net", timeout="5")
    with pytest.raises(weighthost.UsageError, match="name must be a string, not Linear"):
        weighthost.publish(torch.nn.Linear(2, 2), "net")
    with pytest.raises(weighthost.UsageError, match=r"pass math\.inf"):
        weighthost.Client().wait(timeout=None)


def test_what_stands_in_for_the_usual_types(daemon, checkpoint):
    daemon.client.load(checkpoint("net", {"w": torch.ones(3)}), device="cpu")
    daemon.client.wait("net", timeout=math.inf)
    options = {"timeout": np.float32(30), "num_runners": np.int64(1), "private": iter(["w"])}
    with daemon.attach("net", **options) as model:
        daemon.client.load(checkpoint("longer", {"w": torch.ones(4)}), "net")
        assert model.refresh()
        assert model.state_dict()["w"].add_(1).tolist() == [2] * 4
