"""A bound module that has moved is what binding it afresh would give."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weighthost


def layers(count):
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(count)))


def test_a_bound_module_refuses_what_a_fresh_bind_would(daemon):
    def bound(name, weights, module):
        weighthost.publish(name, weights, socket=daemon.socket)
        return (model := daemon.attach(name)), model.bind(module)

    def refuses(model, weights, phrase):
        weighthost.publish(model.name, weights, socket=daemon.socket)
        with pytest.raises(weighthost.MismatchError, match=phrase):
            model.refresh()
        assert model.version == 1

    model, _kept = bound("deeper", layers(1), layers(1))
    refuses(model, layers(2), r"further tensors 1\.weight")

    model, module = bound("converted", layers(1), layers(1))
    module.double()
    refuses(model, layers(1), r"as after \.to\(\)")

    tied, equal = layers(2), {f"{at}.weight": torch.ones(4, 4) for at in range(2)}
    tied[1].weight = tied[0].weight
    model, _kept = bound("tied", equal, tied)
    refuses(model, layers(2), "untied")
    weighthost.publish("tied", {key: 2 * each for key, each in equal.items()}, socket=daemon.socket)
    assert model.refresh() and tied[1].weight.sum() == 32


def scaled(value, device, length=4):
    module = layers(1)
    module.register_buffer("scale", torch.full((length,), value), persistent=False)
    return module.to(device)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_later_version_brings_a_buffer_that_the_first_lacked(daemon, device, in_place):
    first = scaled(1.0, device).state_dict()
    if not in_place:
        first["0.weight"] = first["0.weight"].t()
    weighthost.publish("net", first, socket=daemon.socket)
    module = (model := daemon.attach("net")).bind(scaled(1.0, device))
    address = module.scale.data_ptr()
    for value in (5.0, 7.0):
        weighthost.publish("net", scaled(value, device), socket=daemon.socket)
        assert model.refresh() and model.rebuilds == (not in_place)
        assert (module.scale.tolist(), module.scale.data_ptr()) == ([value] * 4, address)
    weighthost.publish("net", scaled(1.0, device, 5), socket=daemon.socket)
    with pytest.raises(weighthost.MismatchError, match="another shape or dtype for scale"):
        model.refresh()
    weighthost.publish("net", first, socket=daemon.socket)
    assert model.refresh() and module.scale.tolist() == [1] * 4


def test_a_buffer_is_the_module_s_own_in_a_version_that_lacks_it(daemon, device):
    weighthost.publish("net", scaled(1.0, device), socket=daemon.socket)
    module = (model := daemon.attach("net")).bind(scaled(0.0, device))
    for value, has_it in ((1.0, False), (3.0, True), (4.0, True), (4.0, False), (5.0, True)):
        new = scaled(value, device)
        weighthost.publish("net", new if has_it else new.state_dict(), socket=daemon.socket)
        assert model.refresh() and module.scale.tolist() == [value if has_it else 0] * 4


class Counting(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("count", torch.full((4,), start))

    def forward(self):
        self.count = self.count + 1
        return self.count


@pytest.mark.parametrize("in_place", [True, False])
def test_a_buffer_that_forward_replaces_gets_the_new_values(daemon, device, in_place):
    first = {"count": torch.zeros(4)} | ({} if in_place else {"spare": torch.ones(1)})
    weighthost.publish("net", first, device=device, socket=daemon.socket)
    module = (model := daemon.attach("net")).bind(Counting(9.0), strict=False)
    answers = [module()]
    for start in (10.0, 20.0):
        weighthost.publish("net", Counting(start), device=device, socket=daemon.socket)
        assert model.refresh() and model.rebuilds == (not in_place)
        answers += [module(), module()]
    assert [int(each[0]) for each in answers] == [1, 11, 12, 21, 22]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_call_holds_its_version_until_it_ends_however_it_does(daemon, error):
    weighthost.publish("net", layers(1), socket=daemon.socket)
    model = daemon.attach("net")
    module = model.bind(layers(1))

    def interrupt(*_):
        with pytest.raises(weighthost.UsageError, match="a call"):
            model.refresh()
        raise error

    module[0].register_forward_hook(interrupt)
    with pytest.raises(error):
        module(torch.ones(4))
    weighthost.publish("net", layers(1), socket=daemon.socket)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(model.refresh).result(60)


class Assorted(torch.nn.Module):
    """One tensor of each sort, all made from `value`."""

    def __init__(self, value):
        super().__init__()
        self.first, self.tied = layers(1), layers(1)
        self.tied[0].weight = self.first[0].weight
        self.first[0].weight.data = torch.arange(16.0).view(4, 4) + value
        self.own = torch.nn.Parameter(torch.full((4,), value + 0.1))
        self.register_buffer("written", torch.full((4,), value + 0.2))
        self.register_buffer("replaced", torch.full((4,), value + 0.3))
        self.register_buffer("table", torch.full((4,), value + 0.4), persistent=False)

    def forward(self):
        self.written += 1
        self.own.data += 1
        self.replaced = self.replaced + 1
        return torch.cat([*self.tied[0].weight, self.own, self.written, self.replaced, self.table])


def test_after_any_series_of_updates(daemon, checkpoint, device):
    """SERIES=200 makes it a long run."""
    for seed in range(int(os.environ.get("SERIES", 4))):
        rng, name, model, module = random.Random(seed), f"net{seed}", None, Assorted(0.0)
        for value in map(float, range(1, 9)):
            new, form = Assorted(value), rng.choice(["module", "module", "state", "file", "back"])
            if rng.random() < 0.3:  # Another layout.
                new.first[0].weight.data = new.first[0].weight.data.t().contiguous().t()
            if form == "back" and model:
                with contextlib.suppress(weighthost.ModelNotFoundError):
                    daemon.client.rollback(name)
            elif form == "file":
                tensors = {key: each.clone() for key, each in new.state_dict().items()}
                daemon.client.load(checkpoint(f"{name}-{value}", tensors), name, device=device)
            else:
                source = new if form == "module" else new.state_dict()
                weighthost.publish(name, source, device=device, socket=daemon.socket)
            if model is None:
                (model := daemon.attach(name, private=["own"])).bind(module)
            elif rng.random() < 0.2 or not model.refresh():
                continue
            with daemon.attach(name, private=["own"]) as other:
                fresh = other.bind(Assorted(0.0))
            assert torch.equal(module.table, fresh.table), (seed, value)
            for _ in range(rng.randrange(3)):
                assert torch.equal(module(), fresh()), (seed, value)
