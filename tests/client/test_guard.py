"""Any write through torch gives the writer its own copy, and nothing else changes.

On the CPU these tests run twice: as it is, and with the GPU's guard over read-only pages.
"""

import contextlib
import copy
import gc
import subprocess
import sys
import traceback

import pytest
import torch
from torch import nn

import guarded
import weighthost
import write_cases
from processes import eventually
from weighthost._eager import figures, slots
from weighthost._weights import guard, writes
from write_cases import Net

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def small_heap():
    """`share` searches the heap for aliases, and earlier tests have filled it."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def large_buffers(monkeypatch):
    """The tiny buffers here are shared, as large ones are."""
    monkeypatch.setattr(slots, "MOST_SMALL_BUFFER_BYTES", 0)


@pytest.fixture(params=["as it is", "guarded"])
def anywhere(request, device, large_buffers):
    if request.param == "guarded" and device != "cpu":
        pytest.skip("a GPU is always guarded")
    way = guarded.turn_on() if request.param == "guarded" else contextlib.nullcontext()
    with way, torch.no_grad():
        yield device


@pytest.fixture
def guarded_device(device, large_buffers):
    with guarded.turn_on() if device == "cpu" else contextlib.nullcontext(), torch.no_grad():
        yield device


def tensors_of(net):
    return {**net.state_dict(), "decoder": net.decoder, "row": net.row}


def written(module):
    return [
        n for n, each in module.state_dict().items() if writes.is_written(each.untyped_storage())
    ]


def outcome(case, net, earlier):
    result = case(net)
    if isinstance(result, list) and isinstance(result[0], str):
        result = list("".join(result).encode())
    return [result, tensors_of(net), earlier]


def compare(cases, daemon, device, *, copies):
    """Run every case, and fail with all that differ from stock, or in whether they make a copy."""
    reader, failures = weighthost.share(Net(device), socket=daemon.socket), []
    for name, case in cases.items():
        try:
            stock = Net(device)
            expected, net = outcome(case, stock, stock.state_dict()), Net(device)
            earlier = net.state_dict()
            weighthost.share(net, socket=daemon.socket)
            assert all(writes.loan_of(each.untyped_storage()) for each in earlier.values())
            torch.testing.assert_close(outcome(case, net, earlier), expected, rtol=0, atol=0)
            assert bool(written(net)) == copies
        except Exception:
            failures.append(f"{name}: {traceback.format_exc(-2)}")
    assert not failures, "\n".join(failures)
    torch.testing.assert_close(tensors_of(reader), tensors_of(Net(device)), rtol=0, atol=0)


def test_writes_end_as_on_stock(daemon, anywhere):
    compare(write_cases.WRITES, daemon, anywhere, copies=True)


def test_reads_end_as_on_stock_and_copy_nothing(daemon, guarded_device):
    compare(write_cases.READS, daemon, guarded_device, copies=False)


def test_an_operator_is_guarded_that_comes_after_a_warm_parent_s_kernels(new_worker, device):
    """The program looks it up before anything is shared, so no later look-up registers it."""
    assert new_worker()(f"""
        import torch, weighthost, guarded
        from weighthost._weights import guard
        guarded.turn_on()
        guard.register_kernels()

        @torch.library.custom_op("weighthost_test::early", mutates_args=["tensor"])
        def fill(tensor: torch.Tensor) -> None:
            torch.from_dlpack(tensor.detach()).fill_(2)

        weighthost.publish("ones", {{"x": torch.ones(4096, device={device!r})}})
        first, second = (weighthost.attach("ones").state_dict()["x"] for _ in range(2))
        fill(first)
        first.mean().item(), second.mean().item()
    """) == (2, 1)


def elementwise_operators():
    """Each one that needs only tensors and numbers, with the kinds of those arguments."""
    for schema in torch._C._jit_get_all_schemas():
        kinds = [str(each.type) for each in schema.arguments if not each.has_default_value()]
        name = guard._name_of(schema)
        if name.startswith("aten::") and "Tensor" in kinds and {*kinds} <= {"Tensor", "number"}:
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            operator = getattr(packet, schema.overload_name or "default")
            is_elementwise = torch.Tag.pointwise in operator.tags or kinds[0] == "number"
            if is_elementwise and not schema.is_mutable and torch._C._dispatch_has_kernel(name):
                yield operator, kinds


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_operators_take_numbers_beside_guarded_tensors(device, dtype):
    """torch makes tensors of numbers, some of them on the GPU, and a kernel in Python sees that."""
    plain, keyed = (torch.arange(1, 5, device=device).to(dtype) for _ in range(2))
    guard.add_keys(keyed)
    compared, failures = 0, []
    for operator, kinds in elementwise_operators():
        # A GPU compiles many of the others as they are called, which takes minutes in all.
        if device != "cpu" and ("number" not in kinds or "polynomial" in str(operator)):
            continue
        results = []
        for tensor in (plain, keyed):
            try:
                results.append(repr(operator(*(tensor if k == "Tensor" else 2 for k in kinds))))
                compared += 1
            except (RuntimeError, TypeError) as error:
                results.append(type(error))
        failures += [(operator, *results)] if results[0] != results[1] else []
    assert not failures and compared > 50


@pytest.mark.parametrize("modes", [(False, True), (True, False)])
def test_a_guarded_tensor_is_an_inference_tensor_only_if_it_was_one(device, modes):
    guard._seed.cache_clear()
    for mode in modes:
        with torch.inference_mode(mode):
            tensor = torch.ones(4, device=device)
        guard.add_keys(tensor)
        assert tensor.is_inference() == mode and tensor.tolist() == [1] * 4


@pytest.mark.slow
def test_compiled_writes_end_as_on_stock(daemon, guarded_device):
    compare(write_cases.COMPILED, daemon, guarded_device, copies=True)


@pytest.mark.parametrize("way", ["share", "bind"])
def test_a_raw_pointer_may_write_a_small_buffer(daemon, device, way):
    def made(value):
        module = nn.Linear(4, 4, device=device)
        module.register_buffer("count", torch.full((4,), value, device=device))
        module.register_buffer("packed", torch.ones(1 << 19, device=device))
        return module

    def check(value):
        torch.from_dlpack(module.count).add_(1)
        assert module.count.tolist() == [value + 1] * 4
        assert writes.loan_of(packed := module.packed.untyped_storage())
        assert not writes.is_written(packed)

    def reasons():
        clients = [client for each in daemon.client.list() for client in each.clients]
        return {part.tensors: part.reason for client in clients for part in client.unshared}

    with guarded.turn_on() if device == "cpu" else contextlib.nullcontext():
        if way == "share":
            module = weighthost.share(made(1.0), socket=daemon.socket)
        else:
            weighthost.publish("net", made(1.0), socket=daemon.socket)
            module = (model := daemon.attach("net")).bind(made(0.0))
        check(1.0)
        assert eventually(reasons) == {("count",): figures.SMALL_BUFFERS}
        if way == "bind":
            for rebuilds, value in enumerate((5.0, 7.0)):
                state = made(value).state_dict()
                state["weight"] = state["weight"].t() if rebuilds else state["weight"]
                weighthost.publish("net", state, socket=daemon.socket)
                assert model.refresh() and model.rebuilds == rebuilds
                check(value)


def entries_into_python(call):
    """How many of the guard's kernels a call runs."""
    before = guard.kernel_calls()
    call()
    return guard.kernel_calls() - before


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_call_stays_in_c_and_its_result_is_plain(daemon, guarded_device, mode):
    net = weighthost.share(Net(guarded_device), socket=daemon.socket)
    call = torch.compile(net, fullgraph=True) if mode == "compiled" else net
    assert torch._C._dispatch_keys(call(net.x)) == torch._C._dispatch_keys(net.x)
    assert entries_into_python(lambda: call(net.x)) == 0 and written(net) == []
    assert entries_into_python(lambda: net.row.add_(1)) == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(call(net.x), net.forward(net.x))


def shadowed(layer):
    vars(layer)["weight"] = layer.weight.detach() * 2
    return layer


@pytest.mark.parametrize("alter", [lambda layer: layer, shadowed, nn.Module.train])
@torch.no_grad()
def test_the_layers_that_run_without_the_keys_answer_as_on_stock(daemon, guarded_device, alter):
    layers = nn.Sequential(
        nn.Linear(4, 4),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4, eps=0.1, momentum=None),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.Conv2d(4, 4, 1, bias=False),
    )
    for tensor in (*layers.parameters(), layers[2].running_mean, layers[2].running_var):
        tensor.uniform_(0.5, 1)
    x = torch.randn(2, 4, 4, 4, device=guarded_device).transpose(2, 3)
    stock = copy.deepcopy(layers.to(guarded_device).eval())
    weighthost.share(layers, socket=daemon.socket)(x)
    for ours, theirs in zip(layers, stock, strict=True):
        torch.testing.assert_close(alter(ours)(input=x), alter(theirs).forward(x))
    torch.testing.assert_close(layers.state_dict(), stock.state_dict())


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_an_embedding_leaves_the_guard_unless_it_writes(daemon, guarded_device, max_norm):
    stock = nn.Embedding(64, 64, max_norm=max_norm, device=guarded_device).eval()
    layers = [weighthost.share(copy.deepcopy(stock), socket=daemon.socket) for _ in range(2)]
    words = torch.arange(4, device=guarded_device)
    for layer in layers:  # The first call that reaches the guard changes how the class is called.
        assert torch.equal(layer(words), copy.deepcopy(stock)(words))
        assert written(layer) == (["weight"] if max_norm else [])
    assert max_norm or entries_into_python(lambda: layers[0](words)) == 0


def test_an_encoder_keeps_its_fused_path(daemon, guarded_device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(guarded_device)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), Net(guarded_device).x
    expected = encoder(x)
    weighthost.share(encoder, socket=daemon.socket)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.equal(encoder(x), expected)
    assert "aten::_transformer_encoder_layer_fwd" in {each.name for each in profile.events()}
    assert written(encoder) == []


def frozen(net):
    return torch.jit.freeze(torch.jit.script(net.linear))


@pytest.mark.parametrize(
    ("escape", "reason"),
    [
        (lambda net: net.linear.weight.detach().numpy(), "numpy"),
        (lambda net: torch.from_dlpack(net.linear.weight.detach()), "DLPack"),
        (lambda net: torch.utils.dlpack.to_dlpack(net.linear.weight), "DLPack"),
        (frozen, "compiled code"),
        (lambda net: net.linear.weight.share_memory_(), "other processes"),
        (lambda net: net.linear.weight.set_(torch.from_numpy(net.x.numpy()).view(8, 16)), "array"),
    ],
)
def test_a_storage_whose_address_has_escaped_stays_private(daemon, escape, reason):
    net = Net("cpu")
    with torch.no_grad():
        kept = escape(net)
    address = net.linear.weight.data_ptr()
    with pytest.warns(UserWarning, match=f"linear.weight.* private: .*{reason}"):
        weighthost.share(net, socket=daemon.socket)
    assert net.linear.weight.data_ptr() == address and kept is not None
    assert writes.loan_of(net.conv.weight.untyped_storage())


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@torch.no_grad()
def test_a_graph_sees_a_later_write_and_may_write_itself(daemon, cuda):
    stock, net, reader = Net("cuda"), Net("cuda"), Net("cuda")
    weighthost.share([net, reader], socket=daemon.socket)
    graph, result = captured(lambda: net(net.x))
    for each in (stock, net):
        each.row.add_(1)
    graph.replay()
    torch.testing.assert_close(result, stock(stock.x))

    writer = torch.cuda.CUDAGraph()
    with torch.cuda.graph(writer):
        reader.row.add_(1)
    for count in range(3):
        torch.testing.assert_close(reader.row, Net("cuda").row + count)
        writer.replay()


@torch.no_grad()
def test_what_a_graph_was_captured_on_stays_private(daemon, cuda):
    net = Net("cuda")
    graph, result = captured(lambda: net(net.x))
    with pytest.warns(UserWarning, match="CUDA graph"):
        weighthost.share(net, socket=daemon.socket)
    graph.replay()
    torch.testing.assert_close(result, net(net.x))

    # No graph can read a model that was made after the captures.
    later = weighthost.share(nn.Linear(1024, 1024, bias=False).cuda(), socket=daemon.socket)
    assert writes.loan_of(later.weight.untyped_storage())
    later.weight.zero_()
    graph.replay()
    torch.testing.assert_close(result, net(net.x))


@pytest.mark.slow
def test_graphs_of_compiled_code_see_writes_and_updates(daemon, new_worker, cuda):
    """In a worker, since the compiler keeps its graphs."""
    worker = new_worker()
    worker("""
        import torch, write_cases
        torch.set_grad_enabled(False)
        stock = write_cases.Net("cuda")
        weighthost.publish("net", stock.state_dict())
        net = (model := weighthost.attach("net")).bind(write_cases.Net("cuda"))
        compiled = torch.compile(net, mode="reduce-overhead")

        def check():
            for _ in range(4):
                with model.hold():
                    torch.testing.assert_close(compiled(net.x), stock(net.x), rtol=1e-2, atol=1e-2)

        check()
    """)
    worker("stock.row.add_(1); weighthost.publish('net', stock.state_dict()); None")
    assert worker("model.refresh(), check(), model.rebuilds") == (True, None, 0)
    worker("stock.row.add_(1); net.row.add_(1); check()")
    assert worker("float(weighthost.attach('net').state_dict()['linear.weight'][3, 0])") < 1.5


def test_a_further_process_gives_its_own_copy_back_to_the_gpu(daemon, new_worker, cuda):
    worker = new_worker()
    worker("""
        import torch

        def share():
            torch.manual_seed(0)
            return weighthost.share(torch.nn.Linear(4096, 4096, bias=False, device="cuda"))
    """)
    assert worker("first, further = share(), share(); torch.cuda.memory_reserved()") < 32 << 20


def test_a_recurrent_layer_stays_shared_under_cudnn(daemon, cuda, recwarn):
    layer, x = nn.LSTM(16, 16, 2).cuda(), torch.randn(3, 2, 16, device="cuda")
    expected = layer(x)[0].detach()
    weighthost.share(layer, socket=daemon.socket).flatten_parameters()
    assert torch.equal(layer(x)[0], expected) and not recwarn
    assert all(writes.loan_of(each.untyped_storage()) for each in layer.parameters())


def test_a_freed_tensor_no_longer_counts_as_shared(daemon):
    net = weighthost.share(nn.Linear(64, 64), socket=daemon.socket)
    net.weight = nn.Parameter(torch.ones(1, 64))
    eventually(lambda: [each.shared_bytes for each in daemon.client.list()[0].clients] == [256])


@pytest.mark.slow
@pytest.mark.parametrize("where", ["fail()", "threading.Thread(target=fail).start()"])
def test_an_uncaught_fault_names_the_cure(where):
    code = f"""
import threading, torch
from weighthost._weights import guard
guard.prepare()
def fail():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")
{where}
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "private=[PATTERN]" in done.stderr


@torch.no_grad()
def test_on_ipc_handles_a_write_under_a_graph_is_refused(new_daemon, cuda, checkpoint):
    daemon = new_daemon().start()
    path = checkpoint("net", {"w": torch.ones(4)})
    daemon.client.load(path, device="cuda:0", handles="ipc")
    weight = daemon.attach("net").state_dict()["w"]
    graph, _ = captured(weight.sum)
    with pytest.raises(weighthost.UsageError, match="ipc handles"):
        weight.zero_()
    del graph
    assert not weight.zero_().any() and daemon.attach("net").state_dict()["w"].all()


def test_a_shared_module_moves_to_another_gpu(daemon, cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    net = weighthost.share(Net("cuda:0"), socket=daemon.socket).to("cuda:1")
    torch.testing.assert_close(net.state_dict(), Net("cuda:1").state_dict())
