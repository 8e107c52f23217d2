"""Constants that need care: written, folded, opaque, on the CPU, or views of one storage."""

import pytest
import torch

import stock
import weighthost
import zoo
from kinds import Kind
from processes import WorkerError
from weighthost._weights import writes

WRITTEN = {"total", "step", "cache", "window", "bins", "sums", "product"}


def check_written_buffers(daemon, host, name, kind):
    expected = stock.expected(host(name, kind), name, kind.device)
    (part,) = daemon.client.show(name).unshared
    assert set(part.tensors) == WRITTEN
    with daemon.attach(name) as first, daemon.attach(name) as second:
        assert stock.answers(first, name, kind.device) == expected
        assert first.state_dict()["cache"].any() and not second.state_dict()["cache"].any()
        assert stock.answers(second, name, kind.device) == expected
    with daemon.attach(name) as later:
        assert stock.answers(later, name, kind.device) == expected


def test_written_buffers_are_private_and_the_others_shared(daemon, host, kind):
    check_written_buffers(daemon, host, "stateful", kind)


def test_written_buffers_among_tuned_kernels(daemon, host, gpu_kind):
    check_written_buffers(daemon, host, "tuned", gpu_kind)


@pytest.mark.slow
def test_a_custom_operator_s_schema_decides_what_is_private(daemon, host, new_worker, kind):
    expected = stock.expected(host("custom", kind), "custom", kind.device)
    with daemon.attach("custom") as first, daemon.attach("custom") as second:
        assert stock.answers(first, "custom", kind.device) == expected
        assert stock.answers(second, "custom", kind.device) == expected
        views = first.state_dict()
        assert {name for name in views if writes.is_written(views[name].untyped_storage())} == {
            "seen"
        }
    with pytest.raises(WorkerError, match="zoo::project, which is not registered"):
        new_worker(imports=())("weighthost.attach('custom')")


def test_only_folded_constants_are_private(daemon, host, kind):
    host("folded", kind)
    (part,) = daemon.client.show("folded").unshared
    assert "folding" in part.reason and part.bytes >= 32 * 64 * 4
    assert all(name.startswith("_FOLDED_CONST") for name in part.tensors)


@pytest.mark.slow
def test_weights_inside_control_flow_are_shared(daemon, host, kind):
    host("branching", kind)
    private = {name for part in daemon.client.show("branching").unshared for name in part.tensors}
    assert private <= {"returned"}
    (x,), _ = zoo.inputs("branching", kind.device)
    with daemon.attach("branching") as first, daemon.attach("branching") as second:
        original = second(x)[1].clone()
        first(x)[1].zero_()
        assert torch.equal(second(x)[1], original)


@pytest.mark.slow
def test_an_opaque_layout_is_private_and_said_to_be(daemon, package):
    loaded = daemon.ctl("load", package("frozen", "cpu")).stdout
    shown = daemon.client.show("frozen")
    assert shown.private_bytes == shown.bytes > 40_000
    assert shown.runners[0].route == "private"
    for text in (loaded, daemon.ctl("show", "frozen").stdout):
        assert "not shared" in text and "KiB per client" in text and "_mkldnn" in text
    with daemon.attach("frozen") as model, daemon.attach("frozen"):
        shown = daemon.client.show("frozen")
        assert (len(shown.clients), shown.saved_bytes) == (2, 0)
        with pytest.raises(weighthost.IncompatibleError, match="not shared"):
            model.state_dict()


def test_cpu_constants_of_a_cuda_package(daemon, host, gpu_kind):
    expected = stock.expected(host("mixed", gpu_kind), "mixed", "cuda")
    assert daemon.client.show("mixed").unshared == ()
    with daemon.attach("mixed") as model:
        assert stock.answers(model, "mixed", "cuda") == expected
        assert not model.state_dict()["host"].is_cuda


def test_views_of_one_storage_are_held_once(daemon, host, kind):
    host("signature", kind)
    with daemon.attach("signature") as model:
        views = model.state_dict()
        assert views["k"].data_ptr() - views["q"].data_ptr() == 33 * 33 * 4


@pytest.mark.slow
def test_tied_weights_are_held_once(daemon, host):
    host("llama", Kind("memfd"))
    parameters = sum(each.nbytes for each in zoo.build("llama", "cpu").parameters())
    assert parameters <= daemon.client.show("llama").bytes < parameters + 4096
