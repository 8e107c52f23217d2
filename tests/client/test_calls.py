"""A call takes and returns what the stock loader's does."""

import copy
import fcntl
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stock
import weighthost
import zoo
from processes import eventually
from weighthost._runner.program import Signature, _turn


def test_nested_arguments_keywords_and_dynamic_shapes(daemon, host, kind):
    theirs = stock.load(host("signature", kind))
    with daemon.attach("signature") as ours:
        for batch in (2, 4, 37):
            (pair,), keywords = zoo.inputs("signature", kind.device, batch=batch)
            expected = stock.digest(theirs(pair, **keywords))
            assert stock.digest(ours(pair, **keywords)) == expected
            assert stock.digest(ours(pair, **dict(reversed(keywords.items())))) == expected
            assert stock.digest(ours(dict(reversed(pair.items())), **keywords)) == expected
            as_tuple = {"left": pair["left"], "right": tuple(pair["right"])}
            assert stock.digest(ours(as_tuple, **keywords)) == expected


def test_wrong_arguments_are_errors(daemon, host, kind):
    host("signature", kind)
    (pair,), keywords = zoo.inputs("signature", kind.device)
    with daemon.attach("signature") as model:
        with pytest.raises(ValueError, match=r"exported with the keywords \['scale', 'shift'\]"):
            model(pair, scale=keywords["scale"])
        with pytest.raises(RuntimeError):
            model(**keywords)
        assert model(pair, **keywords)["wide"].shape == (4, 33)


@pytest.mark.parametrize("runners", [1, 3])
def test_threads(daemon, host, kind, runners):
    theirs = stock.load(host("relu", kind))
    inputs = [zoo.inputs("relu", kind.device, seed)[0][0] for seed in range(200)]
    with daemon.attach("relu", num_runners=runners) as ours, ThreadPoolExecutor(6) as pool:
        assert stock.digest(list(pool.map(ours, inputs))) == stock.digest([*map(theirs, inputs)])


def test_attaching_from_several_threads(daemon, host, kind):
    theirs = {name: stock.load(host(name, kind)) for name in ("relu", "tanh")}
    (x,), _ = zoo.inputs("relu", kind.device)

    def attach_and_run(name):
        with daemon.attach(name) as model:
            return stock.digest(model(x))

    names = ["relu", "tanh"] * 8
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(attach_and_run, names)] == [stock.digest(theirs[n](x)) for n in names]


def test_a_call_runs_on_the_current_stream(daemon, host, gpu_kind):
    theirs = stock.load(host("relu", gpu_kind))
    (x,), _ = zoo.inputs("relu", "cuda")
    expected, late = theirs(x), torch.zeros_like(x)
    with daemon.attach("relu") as ours, torch.cuda.stream(torch.cuda.Stream()):
        ours(x)
        torch.cuda.synchronize()
        # On any other stream, the model would read `late` long before it is filled.
        torch.cuda._sleep(500_000_000)
        late.copy_(x)
        assert torch.equal(ours(late), expected)


def test_cuda_graphs(daemon, host, gpu_kind):
    theirs = stock.load(host("relu", gpu_kind))
    first, second = (zoo.inputs("relu", "cuda", seed)[0][0] for seed in (0, 1))
    other = daemon.attach("relu")
    with daemon.attach("relu", run_single_threaded=True) as ours:
        ours(first)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = ours(first)
            other.close()  # Its release has to wait for the end of the capture.
        first.copy_(second)
        graph.replay()
        assert torch.equal(output, theirs(second))
    # The graph keeps what it reads, until a call into the library finds that it has gone.
    assert len(daemon.pids("relu")) == 1
    first.zero_()
    graph.replay()
    assert torch.equal(output, theirs(first))
    del graph
    eventually(lambda: ours.close() or daemon.pids("relu") == [])


def test_inference_mode(daemon, host, kind):
    expected = stock.expected(host("stateful", kind), "stateful", kind.device)
    with torch.inference_mode():
        model = daemon.attach("stateful")
        assert stock.answers(model, "stateful", kind.device) == expected
    model.close()
    assert daemon.pids("stateful") == []


def test_a_model_describes_itself_and_is_not_pickled(daemon, host, kind):
    host("relu", kind)
    with daemon.attach("relu") as model:
        assert (model.name, model.version, model.device.type) == ("relu", 1, kind.device)
        assert copy.deepcopy(model) is model
        with pytest.raises(weighthost.UsageError, match="attach"):
            pickle.dumps(model)
    with pytest.raises(weighthost.UsageError, match="relu is closed"):
        model()


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"num_runners": 0}, weighthost.UsageError, "num_runners"),
        ({"num_runners": 2, "run_single_threaded": True}, weighthost.UsageError, "num_runners=1"),
        ({"timeout": -1}, weighthost.UsageError, "timeout"),
        ({"model_name": "decode"}, weighthost.ModelNotFoundError, r"\['model'\]"),
    ],
)
def test_wrong_options(daemon, package, options, error, phrase):
    daemon.client.load(package("relu", "cpu"))
    with pytest.raises(error, match=phrase):
        daemon.attach("relu", **options)
    assert daemon.pids("relu") == []


def test_an_unknown_class_in_a_call_is_named():
    pytree = torch.utils._pytree
    spec = pytree.treespec_dumps(pytree.tree_structure(((), {})))
    with pytest.raises(weighthost.IncompatibleError, match=r"shop\.Scores.*import the module"):
        Signature([spec, spec.replace("builtins.tuple", "shop.Scores")])


def test_a_process_that_keeps_its_turn_does_not_hold_up_the_others(tmp_path):
    (library := tmp_path / "runner.so").touch()
    files = types.SimpleNamespace(library=library)
    with _turn(files), library.open() as other:
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with _turn(files, 0.05):
            pass
