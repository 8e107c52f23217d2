"""Sleeping services

Three HTTP services each attach a Llama of their own, and capture a CUDA graph that reads every
weight. The budget holds two of the models. The services sleep when the daemon asks, and get
requests in turn. A wait is the HTTP client's, and each answer is checked.

Then all of them sleep, and one gets requests: with its model still on the device, and with its
model parked. A sleeping service's memory is what the GPU gets back when the service exits.

The alternatives are a new process that loads the file with fastsafetensors, and a process that
moves its own weights with `.to("cpu")` and back. The CPU has only the first of those.
"""

import contextlib
import http.client
import http.server
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from unittest import mock

import torch

import weighthost
from benchmarks import devices, meters, weights, workers
from benchmarks.daemons import Daemon
from benchmarks.results import Comparison, Record
from benchmarks.rivals import FASTSAFETENSORS
from benchmarks.run import Run
from benchmarks.weights import File, Weights
from benchmarks.workers import Group, Worker
from weighthost._gate import environment

PACKAGES = ()

AWAKE, RESIDENT = "A request to a service that is awake", "A sleeping service, model on the device"
PARKED, IN_TURN = "A sleeping service, model parked", "A sleeping service, another must sleep first"
FALLING = "Falling asleep"
ANEW, MOVED = "Starting the service anew", 'Back from `.to("cpu")`'
SLEEPER, AFTER_MOVE = "A sleeping service", 'A process after `.to("cpu")`'
WAIT, MEMORY = "Wait", "Memory left on the GPU"

_SERVICES = 3
_CONTEXTS_BYTES = 4 << 30


def measure(run: Run, record: Record) -> None:
    record.notes["Each Llama"] = str(run.weights)
    if run.device == "cuda":
        with record.attempt("the services"):
            _services(run, record)
    with record.attempt("the alternatives"):
        _alternatives(run, record)


def _services(run: Run, record: Record) -> None:
    device, size = run.device, run.weights.size
    models = {f"m{seed}": run.weights.reseeded(seed) for seed in range(_SERVICES)}
    budget, parked = 2 * size + _CONTEXTS_BYTES, (_SERVICES + 1) * size
    daemon = Daemon(
        device, "--budget", str(budget), warm=True, settings=f"budget.parked = {parked}"
    )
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
        for x, name in enumerate(list(models) * max(1, run.sizes.repeats - 1)):
            time.sleep(run.sizes.window_seconds)
            row = IN_TURN if asleep(name) else AWAKE
            record.add(row, WAIT, "s", [ask(name, x)])
            record.add(AWAKE, WAIT, "s", [ask(name, x + 1)])

        workers.each(group, _sleep)
        for row in (RESIDENT, PARKED):
            for _ in range(run.sizes.repeats):
                if row == PARKED:
                    daemon.client.park(name)
                record.add(row, WAIT, "s", [ask(name)])
                record.add(FALLING, WAIT, "s", [services[name].call(_sleep)])
        if notes := {c.sleep_note for each in daemon.client.list() for c in each.clients} - {None}:
            raise AssertionError(f"a service does not sleep whole: {notes}")

        meters.settle(device)
        before = meters.gpu_bytes()
        group.resize(0)
        meters.settle(device)
        record.add(SLEEPER, MEMORY, "B", [max(0, before - meters.gpu_bytes()) / _SERVICES])


def _alternatives(run: Run, record: Record) -> None:
    device, file = run.device, run.llama
    began = time.monotonic()
    with Worker(fresh=True) as worker:
        answered, answer = worker.call(_start_anew, file, device)
    meters.settle(device)
    before = meters.device_bytes(device, ())
    with run.worker() as worker:
        worker.call(weights.hold, file.contents, device)
        if worker.call(_move, device)[1] != answer:
            raise AssertionError("the new process gave a wrong answer")
        record.add(ANEW, WAIT, "s", [answered - began])
        if device == "cuda":
            worker.call(_move, "cpu")
            record.add(AFTER_MOVE, MEMORY, "B", [meters.gpu_bytes() - before])
            seconds, moved = worker.call(_move, "cuda")
            if moved != answer:
                raise AssertionError("the moved weights gave a wrong answer")
            record.add(MOVED, WAIT, "s", [seconds])


def _total(tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.view(torch.int64).sum() for each in tensors.values()]).sum()


def _program(tensors: Mapping[str, torch.Tensor], device: str) -> Callable[[int], int]:
    if device == "cpu":
        return lambda x: int(_total(tensors)) ^ x
    given = torch.zeros((), dtype=torch.int64, device=device)
    _total(tensors) ^ given
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        answer = _total(tensors) ^ given

    def replay(x: int) -> int:
        given.fill_(x)
        graph.replay()
        return int(answer)

    return replay


def _make(socket: str, name: str, contents: Weights, device: str) -> int:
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


def _sleep() -> float:
    began = time.monotonic()
    weighthost.sleep()
    return time.monotonic() - began


def _start_anew(file: File, device: str) -> tuple[float, int]:
    _, tensors = FASTSAFETENSORS.open(file, device)
    answer = _program(tensors, device)(0)
    return time.monotonic(), answer


def _move(device: str) -> tuple[float, int]:
    """Seconds until the weights are on `device` and have given an answer, and that answer."""
    began, tensors = time.monotonic(), workers.held["tensors"]
    for name in tensors:
        tensors[name] = tensors[name].to(device)
    answer = int(_total(tensors))
    seconds = time.monotonic() - began
    torch.cuda.empty_cache()
    return seconds, answer


def compare(record: Record) -> Iterator[Comparison]:
    yield Comparison(
        "A new start, over a wake with the model parked", record.ratio(ANEW, PARKED, WAIT)
    )
