"""A module's slots, and its binding to real memfds, with no daemon."""

import gc
import os
import resource
import weakref

import pytest
import torch
from torch import nn

import weighthost
from weighthost._common import linux
from weighthost._eager import figures
from weighthost._eager.bind import bind
from weighthost._eager.binding import Binding
from weighthost._eager.link import Offer
from weighthost._eager.slots import dense_slots, slots_of, weights_of
from weighthost._protocol.manifest import Manifest, Segment, Tensor
from weighthost._rpc.lease import Target
from weighthost._rpc.pieces import Piece
from weighthost._weights.views import Weights

PAGE = os.sysconf("SC_PAGE_SIZE")


class Lease:
    """Stands in for a lease on one segment, in which each tensor has a page."""

    def __init__(self, version, **tensors):
        self.model, self.pieces = Target("net", version, None), [Piece(None)]
        self.fds, self.parts = [linux.memfd_create("test")], (os.urandom(16),)
        self.usage, self.closed = None, False
        os.ftruncate(self.fds[0], PAGE * len(tensors))
        entries = []
        for at, (name, tensor) in enumerate(tensors.items()):
            os.pwrite(self.fds[0], bytes(tensor.untyped_storage()), at * PAGE)
            form = tuple(tensor.shape), tensor.stride()
            entries.append(Tensor(name, 0, at * PAGE, tensor.nbytes, "float32", *form))
        segment = Segment("memfd", PAGE * len(tensors), 0)
        self.manifest = Manifest(None, (segment,), tuple(entries))

    def notify(self, usage):
        self.usage = usage

    def inherit_notices(self, old):
        pass

    def sleep(self):
        pass

    def close(self):
        if not self.closed:
            self.closed = True
            os.close(self.fds[0])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = self.tied = nn.Parameter(torch.zeros(4))
        self.register_buffer("count", torch.zeros(4))
        self.register_buffer("table", torch.zeros(4), persistent=False)


def version(number, names=("weight", "count")):
    return Lease(number, **{name: torch.full((4,), float(number)) for name in names})


def mapped(lease):
    names = {tensor.name: at for at, tensor in enumerate(lease.manifest.tensors)}
    return Weights(lease, None, ()), names


def firsts(*tensors):
    return [float(tensor.detach()[0]) for tensor in tensors]


def test_slots_join_ties_and_find_the_scales_in_a_tensor_s_attributes():
    module = Net()
    module.register_buffer("packed", torch.zeros(2, 2, dtype=torch.uint8))
    module.packed.state = {"scales": [torch.ones(2)], "again": module.count}
    module.inner = nn.Embedding(2, 2, max_norm=1.0)
    assert list(slots_of(module, "part")[0].places) == ["part.weight", "part.tied"]
    assert {name: slot.is_state for name, slot in weights_of(module).items()} == {
        "weight": False,
        "count": True,
        "packed": True,
        "packed.state.0.0": False,
        "inner.weight": True,
    }
    assert dense_slots(module).keys() - weights_of(module).keys() == {"table"}
    assert "tied" in weights_of(module, without={"weight"})


def test_a_swap_reaches_shared_tensors_and_written_copies():
    weights, names = mapped(old := version(1))
    binding = bind(module := Net(), weights, names)
    other = bind(second := Net(), weights, names)
    module.count += 5
    assert firsts(module.count, second.count, weights.view(names["count"])) == [6, 1, 1]
    binding.check_can_update(new := version(2))
    weights.swap(new)
    assert firsts(module.weight, module.count, second.count) == [2, 2, 2]
    assert old.closed and other.weights.lease is new


def test_a_swap_undoes_an_unseen_write_to_a_segment_that_has_not_changed():
    weights, _ = mapped(old := version(1))
    weights.view(0).zero_()
    new = version(1)
    new.model, new.parts = Target("net", 2, None), old.parts
    weights.swap(new)
    assert firsts(weights.view(0)) == [1]


def test_a_swap_that_fails_on_another_rank_is_taken_back():
    def together(step):
        step()
        raise weighthost.OutOfMemoryError("another rank has failed")

    weights, _ = mapped(old := version(1))
    with pytest.raises(weighthost.OutOfMemoryError):
        weights.swap(new := version(2), together)
    assert firsts(weights.view(0)) == [1] and not (old.closed or new.closed)
    new.close()


def test_written_pages_outlast_a_sleep_but_not_a_new_version():
    weights, names = mapped(version(1))
    view, copy = weights.view(0), Binding(weights).private("count")
    view += 1
    copy += 2
    for number, expected in ((1, [2, 3, 1]), (2, [2, 2, 2])):
        weights.mapping.sleep()
        assert weights.mapping.asleep
        weights.mapping.wake(version(number))
        assert firsts(view, copy, weights.view(names["count"])) == expected


def test_tensors_keep_their_identity_at_new_addresses():
    binding = bind(module := Net(), *mapped(old := version(1)))
    weight, count, table = module.weight, module.count, module.table
    weights, names = mapped(version(2, ("table", "count", "tied")))
    move = binding.prepare(weights, names)
    assert firsts(weight, count, table) == [1, 1, 0]
    move()
    binding.catch_up()
    assert module.weight is module.tied is weight and module.count is count
    assert firsts(weight, count, table) == [2, 2, 2]
    assert old.closed


@pytest.mark.parametrize(
    ("names", "phrase"),
    [(("weight", "count", "more"), "further tensors more"), (("weight",), "count are missing")],
)
def test_a_version_that_does_not_fit_changes_nothing(names, phrase):
    binding = bind(module := Net(), *mapped(version(1)))
    weights, hosted = mapped(version(2, names))
    with pytest.raises(weighthost.MismatchError, match=phrase):
        binding.check_can_update(weights.lease)
        binding.prepare(weights, hosted)
    assert firsts(module.weight, module.count) == [1, 1]


def test_a_library_s_module_is_linked_by_its_views_and_updated_by_the_library():
    def convert(weights, hosted):
        return Offer({"weight": hosted["w"]}, {"count": weights.view(hosted["c"]) * 10}, [])

    weights, _ = mapped(version(1, ("w", "c")))
    module, views = Net(), {0: weights.view(0), 1: weights.view(1)}
    module.weight.data, module.count = views[0], views[1] * 10
    binding = Binding(weights, slots := slots_of(module), convert=convert)
    binding.link_loaded(slots, views, missing=())
    weights, names = mapped(version(2, ("c", "w")))
    assert binding.is_on_hosted and not binding.ties_hold(weights.manifest.tensors)
    binding.prepare(weights, names)()
    assert firsts(module.weight, module.count) == [2, 20]


def test_the_figures_count_each_tensor_once():
    binding, module = Binding(mapped(lease := version(1))[0]), Net()
    module.weight.data, module.count = binding.shared("weight"), binding.private("count")
    assert binding.shared("weight").untyped_storage() is module.weight.untyped_storage()
    binding.count_rest(dense_slots(module).values())
    binding.report()
    assert lease.usage.shared_bytes == 16
    assert {each.reason: each.tensors for each in lease.usage.unshared} == {
        figures.MAY_BE_WRITTEN: ("count",),
        figures.NOT_HOSTED: ("table",),
    }


def test_a_computed_buffer_may_be_sparse():
    module = Net()
    module.table = torch.eye(4).to_sparse()
    bind(module, *mapped(lease := version(1))).report()
    assert lease.usage.unshared[0].tensors == ("table",)


def test_a_computed_buffer_may_be_lazy():
    net = Net()
    net.register_buffer("table", nn.UninitializedBuffer(), persistent=False)
    bind(net, *mapped(version(1))).report()
    assert nn.parameter.is_lazy(net.table)


def test_a_library_s_modules_do_not_see_each_other_s_writes_to_an_integer_buffer():
    weights, _ = mapped(version(0))
    first, second = nn.Module(), nn.Module()
    for module in (first, second):
        view = weights.view(0)
        module.register_buffer("seen", view.view(torch.int32).view(2, 2))
        slots = slots_of(module)
        Binding(weights, slots).link_loaded(slots, {0: view}, ())
    first.seen.add_(1)
    assert (first.seen.sum(), second.seen.sum()) == (4, 0)


def test_a_limit_on_writable_memory_is_named():
    lease, size = version(1), 1 << 40
    lease.manifest = Manifest(None, (Segment("memfd", size, 0),), ())
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (size // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="ulimit -d"):
            mapped(lease)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def test_a_binding_does_not_keep_its_module():
    binding = bind(module := Net(), *mapped(version(1)))
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None
    binding.report()
