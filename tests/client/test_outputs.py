"""The main job: separately started clients give the stock loader's outputs, bit for bit."""

import pytest

import stock
from kinds import Kind
from processes import together


def check_four_clients(daemon, host, new_worker, name, kind):
    path = host(name, kind)
    workers = [new_worker() for _ in range(4)]
    together(workers, f"import stock; model = weighthost.attach({name!r})")
    answers = together(workers, f"stock.answers(model, {name!r}, {kind.device!r})")

    expected = stock.expected(path, name, kind.device)
    assert len(set(expected)) == len(expected)
    assert answers == [expected] * 4
    shown = daemon.client.show(name)
    assert (shown.handles, shown.unshared, len(shown.clients)) == (kind.name, (), 4)
    assert shown.saved_bytes == 3 * shown.bytes


@pytest.mark.parametrize("name", ["resnet", pytest.param("llama", marks=pytest.mark.slow)])
def test_four_clients(daemon, host, new_worker, name, kind):
    check_four_clients(daemon, host, new_worker, name, kind)


@pytest.mark.slow
@pytest.mark.downloads
def test_four_clients_of_a_pretrained_model_on_the_cpu(daemon, host, new_worker):
    check_four_clients(daemon, host, new_worker, "minilm", Kind("memfd"))


@pytest.mark.parametrize(
    "name",
    [
        "appended",
        "signature",
        "folded",
        pytest.param("frozen", marks=pytest.mark.slow),
        pytest.param("branching", marks=pytest.mark.slow),
    ],
)
def test_flavours(daemon, host, name, kind):
    path = host(name, kind)
    with daemon.attach(name) as model:
        assert stock.answers(model, name, kind.device) == stock.expected(path, name, kind.device)


def test_models_of_one_shape_each_run_their_own_code(daemon, host, kind):
    expected = {
        name: stock.expected(host(name, kind), name, kind.device) for name in ("relu", "tanh")
    }
    assert expected["relu"] != expected["tanh"]
    for name in ["relu", "tanh"] * 3:
        with daemon.attach(name) as model:
            assert stock.answers(model, name, kind.device) == expected[name]


def test_one_model_attached_twice(daemon, host, kind):
    expected = stock.expected(host("relu", kind), "relu", kind.device)
    with daemon.attach("relu") as second:
        with daemon.attach("relu") as first:
            assert stock.answers(first, "relu", kind.device) == expected
        assert stock.answers(second, "relu", kind.device) == expected
