"""Sleeping services

Five HTTP services each attach a different large model, and capture a CUDA graph that
reads every weight. The budget holds two of the models. The services sleep when the daemon asks,
and get requests in random order. Each answer is checked. A wait is the HTTP client's.

Then all of them sleep, and one gets requests: with its model still on the device, and with its
model parked. The driver's restore is the whole wake in the first kind of request, where nothing
runs beside it. The bus's time is that of a copy of as many bytes from pinned memory. A sleeping
service's memory is what the device gets back when the sleeping services exit, per service.

The alternatives are a new process that loads the file with the fastest rival, and a process that
moves its own weights with `.to("cpu")` and back.
"""

import contextlib
import http.client
import http.server
import importlib
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from unittest import mock

import torch

import weighthost
from benchmarks import checkpoints, devices, meters, rivals, workers
from benchmarks.checkpoints import Checkpoint, File
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.run import Run
from benchmarks.workers import Group, Worker
from weighthost._gate import environment
from weighthost._sleep import process

PACKAGES = ()

AWAKE, RESIDENT = "A request to a service that is awake", "A sleeping service, model on the device"
PARKED, IN_TURN = "A sleeping service, model parked", "A sleeping service, another must sleep first"
FALLING, RESTORE, BUS = "Falling asleep", "The driver's restore", "The bus's copy"
ANEW, MOVED = "Starting the service anew", 'Back from `.to("cpu")`'
SLEEPER, AFTER_MOVE = "A sleeping service", 'A process after `.to("cpu")`'
WAIT, MEMORY = "Wait", "Memory left on the GPU"

_SERVICES = 5

# 30 GiB for models of 14 GB.
_BUDGET_IN_MODELS = 30 * 2**30 / 14e9

_FASTEST = "fastsafetensors", {"bbuf_size_kb": 64 * 1024}


def measure(run: Run, record: Record) -> None:
    if run.device != "cuda":
        return
    record.notes["Each model"] = str(Checkpoint.of(run.sizes.large))
    with record.attempt("the services"):
        _services(run, record)
    with record.attempt("the alternatives"):
        _alternatives(run, record)


def _services(run: Run, record: Record) -> None:
    device, first = run.device, Checkpoint.of(run.sizes.large)
    models = {f"m{seed}": first.reseeded(seed) for seed in range(_SERVICES)}
    daemon = Daemon(device, "--budget", str(int(_BUDGET_IN_MODELS * first.size)), warm=True)
    with (daemon.directory / "weighthost.toml").open("a") as file:
        print(f"budget.parked = {(_SERVICES + 1) * first.size}", file=file)
    with contextlib.ExitStack() as owned:
        owned.enter_context(daemon)
        with mock.patch.dict(os.environ, environment.variables()):
            group = owned.enter_context(Group(_SERVICES, fresh=True))
        services, ports, sums = dict(zip(models, group, strict=True)), {}, {}
        with run.worker() as worker:
            workers.each(group, devices.start, device)
            for name, contents in models.items():
                sums[name] = worker.call(_make, daemon.socket, name, contents, device)
                ports[name] = services[name].call(_serve, daemon.socket, name)

        def asleep(name: str) -> bool:
            return all(client.asleep for client in daemon.client.show(name).clients)

        def ask(name: str, x: int = 1) -> float:
            began = time.monotonic()
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ports[name])) as to:
                to.request("GET", f"/{x}")
                answer = int(to.getresponse().read())
            if answer != sums[name] ^ x:
                raise AssertionError(f"{name} gave a wrong answer")
            return time.monotonic() - began

        # First every model gets its host copy. In the timed requests, parking then copies nothing.
        for name in models:
            ask(name)
        rng = random.Random(0)
        for x in range(4 * run.sizes.repeats + 1):
            name = rng.choice(list(models))
            time.sleep(run.sizes.window_seconds)
            row = IN_TURN if asleep(name) else AWAKE
            record.add(row, WAIT, "s", [ask(name, x)])
        record.notes["Requests in random order"] = f"{x + 1}, all answered rightly"

        workers.each(group, _sleep)
        for row in (RESIDENT, PARKED):
            for _ in range(run.sizes.repeats):
                if row == PARKED:
                    daemon.client.park(name)
                record.add(row, WAIT, "s", [ask(name)])
                falling, woke = services[name].call(_sleep)
                record.add(FALLING, WAIT, "s", [falling])
                record.add(RESTORE, WAIT, "s", [woke] if row == RESIDENT else [])
        if notes := {c.sleep_note for each in daemon.client.list() for c in each.clients} - {None}:
            raise AssertionError(f"a service does not sleep whole: {notes}")

        meters.settle(device)
        before = meters.gpu_bytes()
        group.resize(0)
        meters.settle(device)
        record.add(SLEEPER, MEMORY, "B", [max(0, before - meters.gpu_bytes()) / _SERVICES])


def _alternatives(run: Run, record: Record) -> None:
    device, file = run.device, run.large
    name, settings = _FASTEST
    rival, settings = run.fastest or (next(r for r in rivals.RIVALS if r.module == name), settings)
    record.notes["The new process's loader"] = rival.name
    began = time.monotonic()
    with Worker(fresh=True) as worker:
        answered, answer = worker.call(_start_anew, rival, settings, file, device)
    record.add(ANEW, WAIT, "s", [answered - began])
    meters.settle(device)
    before = meters.device_bytes(device, ())
    with run.worker() as worker:
        rates = worker.call(devices.copy_rates, device, file.contents.size, run.sizes.repeats)
        record.add(BUS, WAIT, "s", [file.contents.size / rate for rate in rates])
        if device == "cuda":
            worker.call(checkpoints.hold, file.contents, device)
            if worker.call(_move, "cuda")[1] != answer:
                raise AssertionError(f"{rival.name} gave a wrong answer")
            worker.call(_move, "cpu")
            record.add(AFTER_MOVE, MEMORY, "B", [meters.gpu_bytes() - before])
            seconds, moved = worker.call(_move, "cuda")
            if moved != answer:
                raise AssertionError("the moved weights gave a wrong answer")
            record.add(MOVED, WAIT, "s", [seconds])


def _total(tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.view(torch.int64).sum() for each in tensors.values()]).sum()


def _program(tensors: Mapping[str, torch.Tensor], device: str) -> Callable[[int], int]:
    given = torch.zeros((), dtype=torch.int64, device=device)
    _total(tensors) ^ given
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        answer = _total(tensors) ^ given

    def replay(x: int) -> int:
        given.fill_(x)
        graph.replay()
        return int(answer)

    return replay


def _make(socket: str, name: str, contents: Checkpoint, device: str) -> int:
    """The model's sum, from tensors of this process's own."""
    tensors = contents.tensors(device)
    weighthost.publish(name, tensors, socket=socket)
    return int(_total(tensors))


def _serve(socket: str, name: str) -> int:
    weighthost.sleep_when_idle(math.inf)
    model = weighthost.attach(name, socket=socket, timeout=workers.STEP_SECONDS)
    with model.hold():
        program = _program(model.state_dict(), model.device.type)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            with model.hold():
                answer = program(int(self.path[1:]))
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b"%d" % answer)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def _sleep() -> tuple[float, float]:
    """How long falling asleep takes, and how long the last wake took."""
    began = time.monotonic()
    weighthost.sleep()
    return time.monotonic() - began, process.wake_seconds


def _start_anew(
    rival: rivals.Rival, settings: rivals.Settings, file: File, device: str
) -> tuple[float, int]:
    library = importlib.import_module(rival.module)
    _, tensors = rival.load(library, file, "cuda:0" if device == "cuda" else device, settings)
    answer = _program(tensors, device)(0)
    return time.monotonic(), answer


def _move(device: str) -> tuple[float, int | None]:
    """Seconds until the weights are on `device` and, on a GPU, have given an answer."""
    began, tensors = time.monotonic(), workers.held["tensors"]
    for name in tensors:
        tensors[name] = tensors[name].to(device)
    answer = int(_total(tensors)) if device == "cuda" else None
    seconds = time.monotonic() - began
    torch.cuda.empty_cache()
    return seconds, answer


def compare(record: Record) -> Iterator[Comparison]:
    if record.rows(MEMORY):
        yield Comparison(f"{SLEEPER} takes", record.median(SLEEPER, MEMORY), "B", at_most=16 << 20)
    longer = record.most((RESTORE, BUS), WAIT)
    label = f"{PARKED}: wait, over the longer of the restore and the copy"
    yield Comparison(label, record.median(PARKED, WAIT) / longer, at_most=1.3)
    yield Comparison(f"{IN_TURN}: wait", record.median(IN_TURN, WAIT), "s")
    yield Comparison(f"{ANEW}, over waking", record.ratio(ANEW, PARKED, WAIT), at_least=10)
