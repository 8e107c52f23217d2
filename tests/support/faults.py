"""The fault test: `python tests/support/faults.py cpu|cuda ROUNDS [SEED]`.

Each round does one harm at a random moment. It kills or stops the daemon, a client or a subprocess
of either, kills a rank while it publishes, interrupts a client, or leaves a process almost no file
descriptors. Meanwhile two operators load, publish, stage, promote, park and roll back, and clients
check every answer. Two clients keep falling asleep. Half the restarts have a descriptor store, and
half do not. Run as root, one client has only the right to attach, so that what it hands back has to
be checked. Every follower must keep reaching the newest version.

A round may also stop the daemon in order, or replace a worker of an unedited server under
`weightctl run --follow`. Their model, in followed.py, is published or rolled back in each round,
and checked after it.

On a machine with many cores, several seeds share the rounds. Each has its own daemon and processes.
"""

import collections
import contextlib
import functools
import itertools
import math
import multiprocessing
import multiprocessing.forkserver
import os
import random
import signal
import sys
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import click
import psutil
import safetensors.torch
import torch

import followed
import packages
import ranks
import stock
import weighthost
from processes import Daemon, eventually, short_of_descriptors
from weighthost._weights import awake
from weighthost.demo import memory
from weighthostd.lifecycle.recovery import GRACE_SECONDS

ELEMENTS = 1 << 20
TUNES = 4
SURVIVOR = 1
CLIENTS = 5
NOBODY = 65534
# A player's place: the operators are at 0 and after the clients.
OPERATORS = (0, 1 + CLIENTS)
UNTRUSTED = 3
SLEEPS_ITSELF, SLEEPS_WHEN_IDLE = SLEEPERS = 4, 5
HARMS = ["daemon", "loader", "loader", "client", "interrupt", "stop", "descriptors", "rank"]
HARMS += ["restart", "worker"]
# After so many rounds, the operators pause until every follower is on a new version.
CHECKED_EVERY = 25
# A seed spends most of a round waiting. More than four would queue for a GPU's driver.
JOBS = min(4, math.ceil(len(os.sched_getaffinity(0)) / 4))


class Interrupt(BaseException):
    """As KeyboardInterrupt is, at any point of the library's code."""


class Interrupts:
    """SIGUSR1 starts a burst of them, which arrive only while a model is being used."""

    def __init__(self, rng):
        self.armed, self.left, self.rng = False, 0, rng
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "left", 20))
        signal.signal(signal.SIGALRM, self.fire)

    def fire(self, _, frame):
        if self.armed:
            self.armed = False
            raise Interrupt

    def during(self, action):
        while self.left:
            self.left -= 1
            with contextlib.suppress(Interrupt):
                self.armed = True
                signal.setitimer(signal.ITIMER_REAL, self.rng.uniform(1e-5, 3e-3))
                action()
                self.armed = False
            time.sleep(0.02)
        return action()


def weights(mark, device="cpu"):
    """Every version has `base`, so they share it where they can."""
    base = torch.arange(2 * ELEMENTS, dtype=torch.float32, device=device)
    own = torch.full((ELEMENTS,), float(mark), device=device)
    return {"base": base, "up": own, "down": -own[:4096]}


def mark_of(model):
    with model.hold():
        views = model.state_dict()
        expected = weights(mark := int(views["up"][0]), model.device)
        assert all(torch.equal(views[key], expected[key]) for key in expected)
        return model.version, mark


def attach(name, socket, **options):
    """An attach may fail while its loader is killed, or its model is lost. A call may not."""
    while True:
        with contextlib.suppress(weighthost.WeightHostError):
            return weighthost.attach(name, socket=socket, timeout=1, **options)


def client(socket, device, expected, say, rng):
    relu, net, seen = attach("relu", socket), attach("net", socket, follow=True), None
    mark_of(net), stock.answers(relu, "relu", device)  # Whatever that imports is not interrupted.
    interrupts = Interrupts(rng)
    while True:
        assert interrupts.during(lambda: stock.answers(relu, "relu", device)) == expected
        if seen != (seen := interrupts.during(lambda: mark_of(net))):
            say("saw", *seen)
        if say.place == UNTRUSTED and os.geteuid() == 0:
            # Only now, since that user may not be able to read this Python's modules.
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        if say.place != SURVIVOR and rng.random() < 0.1:
            number = rng.randrange(TUNES)
            try:
                tune = weighthost.attach(f"tune-{number}", socket=socket)
            except weighthost.WeightHostError:
                continue
            assert mark_of(tune)[1] == number
            tune.close()
        time.sleep(0.05)


def sleeper(socket, device, expected, say, rng):
    """Sleeping and waking need the daemon, so they may fail. A later try must succeed."""
    relu, net, seen = attach("relu", socket), attach("net", socket, follow=True), None
    mark_of(net), stock.answers(relu, "relu", device)
    interrupts = Interrupts(rng)
    if say.place == SLEEPS_WHEN_IDLE:
        weighthost.sleep_when_idle(0)
    while True:
        with contextlib.suppress(weighthost.WeightHostError):
            if seen != (seen := interrupts.during(lambda: mark_of(net))):
                say("saw", *seen)
            assert interrupts.during(lambda: stock.answers(relu, "relu", device)) == expected
            if say.place == SLEEPS_ITSELF:
                weighthost.sleep()
        time.sleep(rng.uniform(0, 0.6))
        if awake.wake is not None:
            say("slept", say.place)


def operator(socket, device, directory, say, rng):
    daemon = weighthost.Client(socket)
    while True:
        number, mark = rng.randrange(TUNES), rng.randrange(1 << 20)
        try:
            verbs = ["publish", "stage", "version", "tune", "tune", "park", "back", "unload"]
            match verb := rng.choice(verbs):
                case "publish" | "stage":
                    made = weighthost.publish(
                        "net", weights(mark, device), stage=verb == "stage", socket=socket
                    )
                    say("saw", made.version, mark)
                case "back" if staged := [m for m in daemon.list() if m.state == "staged"]:
                    for each in staged[1:]:
                        daemon.unload(f"net@{each.version}")
                    daemon.promote("net")
                case "version":
                    say("saw", daemon.load(directory / f"tune-{number}", "net").version, number)
                case "tune":
                    daemon.load(directory / f"tune-{number}")
                case "park":
                    daemon.park(f"tune-{number}")
                case "back":
                    daemon.rollback("net")
                case "unload":
                    daemon.unload(f"tune-{number}", force=True)
        except weighthost.WeightHostError:
            time.sleep(0.1)


def rank(socket, device, argument, say, rng):
    """Publishes without a pause, until the victim dies. The other rank then looks what is left."""
    own, victim, first, both_ready = argument
    published = None
    ranks.shard(0, own, device)  # Starts CUDA.
    both_ready.wait(60)
    with contextlib.suppress(weighthost.WeightHostError):
        for mark in itertools.count(first):
            options = {"metadata": {"mark": mark}, "timeout": 3}
            ranks.publish("split", mark, own, device, socket=socket, **options)
            published = mark
            if own == victim and mark == first:
                # SIGALRM kills it before the daemon has its next shard, or soon after.
                delay = rng.choice([1e-6, rng.uniform(1e-6, 0.01)])
                ranks.before_handing_over(
                    functools.partial(signal.setitimer, signal.ITIMER_REAL, delay)
                )
    if own != victim and published is not None:
        listed = [each for each in weighthost.Client(socket).list() if each.name == "split"]
        assert [each.rank for each in listed] == [0, 1], listed
        for each in listed:
            with attach("split", socket, rank=each.rank) as model:
                assert ranks.mark_of(model, each.rank) == published
        say("survived")


class Journal:
    """Lines that every process appends to one file."""

    def __init__(self, path, place=None):
        self.path, self.place, self.fd = path, place, None
        self._lines, self._offset = [], 0

    def __call__(self, *facts):
        # Kept open, since the process may later have no file descriptor to spare.
        self.fd = self.fd or os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(self.fd, f"{(os.getpid(), *facts)!r}\n".encode())

    def read(self):
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            new = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, new))
        self._lines += map(eval, new)
        return self._lines


def play(role, socket, device, argument, say, seed):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", weighthost.UpdateWarning)
    warnings.filterwarnings("ignore", "this process stays awake|cannot sleep")
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    say("began")
    try:
        role(socket, device, argument, say, random.Random(seed))
    except BaseException:
        say("failed", traceback.format_exc())


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def run(device, rounds, seed=0, jobs=1, seconds=math.inf):
    """Returns how often each harm was done. No round begins after `seconds`."""
    began, done = time.monotonic(), []
    nursery = multiprocessing.get_context("forkserver")
    nursery.set_forkserver_preload(["faults"])
    # Before Python 3.13, the server ignores `sys.path`, and each player would import torch anew.
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), os.path.dirname(__file__))))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()
    package = packages.compiled("relu", device)
    expected = stock.expected(package, "relu", device)
    torch.cuda.empty_cache()
    gpu_before = memory.gpu_bytes() if device == "cuda" else 0

    def goes_on():
        # A loader is not always there to be killed, so a short run may have to go on a little.
        wanted = rounds if {*done} == {*HARMS} else 5 * rounds
        return len(done) < wanted and time.monotonic() < began + seconds

    def note(harm):
        done.append(harm)
        print(f"round {len(done)} after {time.monotonic() - began:.0f} s: {harm}", flush=True)

    def run_or_end_all(seed):
        nonlocal seconds
        try:
            return run_seed(device, seed, package, expected, nursery, goes_on, note)
        finally:
            seconds = 0

    with ThreadPoolExecutor(jobs) as pool:
        try:
            counts = sum(pool.map(run_or_end_all, range(seed, seed + jobs)), collections.Counter())
        finally:
            seconds = 0
    if device == "cuda":
        torch.cuda.empty_cache()  # This process has published `policy` from there.
        eventually(lambda: memory.gpu_bytes() <= gpu_before + (2 << 20))
    return collections.Counter(done) + counts + collections.Counter(rounds=len(done))


def run_seed(device, seed, package, expected, nursery, goes_on, note):
    rng, rounds = random.Random(seed), 0
    with contextlib.ExitStack() as owned:
        daemon = Daemon("--budget", "64MiB", "--device", "cpu" if device == "cpu" else "auto")
        if os.geteuid() == 0:
            daemon.command += ["--attach-group", str(NOBODY)]
            daemon.directory.chmod(0o755)
        owned.enter_context(contextlib.closing(daemon)).supervised().start()
        idle, directory = daemon.descriptors(), daemon.directory
        for number in range(TUNES):
            safetensors.torch.save_file(weights(number), directory / f"tune-{number}")
        daemon.kill().configure(
            f'models.relu.source = "{package}"\nmodels.net.source = "tune-0"'
        ).start().client.wait(ready=True)
        journal = Journal(directory / "journal")
        journal("began")
        journal.path.chmod(0o666)
        players = {}

        def start(place):
            role, argument = (operator, directory) if place in OPERATORS else (client, expected)
            role, say = sleeper if place in SLEEPERS else role, Journal(journal.path, place)
            arguments = (role, daemon.socket, device, argument, say, rng.random())
            (process := nursery.Process(target=play, args=arguments)).start()
            return process

        def end(process):
            process.kill()
            process.join()

        def last_seen():
            lines = journal.read()
            assert [line for line in lines if line[1] == "failed"] == []
            return {line[0]: line[2:] for line in lines if line[1] == "saw"}

        owned.callback(lambda: [end(each) for each in players.values()])
        players |= {place: start(place) for place in range(1, 1 + CLIENTS)}
        policy = followed.Policy(daemon, device, rng)
        owned.callback(policy.close)
        eventually(lambda: len(last_seen()) == len(daemon.pids("net")) == CLIENTS, 120)
        updates = collections.Counter()
        survivor = psutil.Process(players[SURVIVOR].pid)
        survivor_before = survivor.num_fds()

        def all_followers_reach_a_new_version():
            for place in OPERATORS:
                if place in players:
                    end(players.pop(place))
            daemon.client.wait(ready=True)
            for each in daemon.client.list():  # They may fill the budget.
                if each.name == "net" and each.state == "staged":
                    daemon.client.unload(f"net@{each.version}", force=True)
            mark = rng.randrange(1 << 20)
            safetensors.torch.save_file(weights(mark), file := directory / f"final-{mark}")

            def load():
                # After a restart, published versions that await their sleepers may fill the budget
                # for a while: on the CPU, they cannot be parked.
                with contextlib.suppress(weighthost.OutOfMemoryError):
                    return daemon.client.load(file, "net").version
                time.sleep(0.5)

            final = eventually(load, 2 * GRACE_SECONDS)
            pids = sorted(player.pid for player in players.values())
            eventually(lambda: all(last_seen().get(pid) == (final, mark) for pid in pids), 120)
            eventually(lambda: daemon.pids("net") == daemon.pids("relu") == pids)
            policy.check(may_be_behind=False)

        def kill_a_rank():
            victim, first, pair = rng.randrange(2), rng.randrange(1 << 16), []
            both_ready = nursery.Barrier(2)
            with contextlib.ExitStack() as started:
                for own in (0, 1):
                    told = (own, victim, first, both_ready), Journal(journal.path), rng.random()
                    arguments = rank, daemon.socket, device, *told
                    pair.append(nursery.Process(target=play, args=arguments))
                    pair[-1].start()
                    started.callback(end, pair[-1])
                for process in pair:
                    process.join(120)
                    assert process.exitcode is not None, "a rank waits for one that has died"
            last_seen()
            survived = (pair[1 - victim].pid, "survived") in journal.read()
            if not (survived and pair[victim].exitcode == -signal.SIGALRM):
                raise IndexError  # The budget was full.

        def do(harm):
            seen = last_seen()
            ready = {at: psutil.Process(p.pid) for at, p in players.items() if p.pid in seen}
            clients = [process for at, process in ready.items() if at not in OPERATORS]
            own = psutil.Process(daemon.process.pid)
            if harm == "client":
                end(players[place := rng.choice(sorted(players.keys() - {SURVIVOR}))])
                players[place] = start(place)
            elif harm == "rank":
                kill_a_rank()
            elif harm == "worker":
                policy.end_worker()
                policy.add_worker()
            elif harm == "restart":
                assert daemon.stop() == 0
                if rng.random() < 0.7:
                    daemon.manager.empty()
                for _ in range(rng.choice([0, 1, followed.WORKERS])):  # These find no daemon.
                    policy.end_worker()
                    policy.add_worker()
                daemon.start()
            elif harm == "loader":
                # On a GPU, a sleeper has a helper process.
                helpers = [child for each in clients for child in each.children()]
                rng.choice([*daemon.all_children(), *helpers]).kill()
            elif harm == "interrupt":
                rng.choice(clients).send_signal(signal.SIGUSR1)
            elif harm == "stop":
                everyone = [own, *daemon.all_children(), *ready.values()]
                with stopped(rng.choice(everyone)):
                    time.sleep(rng.uniform(0, 1.5))
            elif harm == "descriptors":
                # Another user's limits are not this process's to change, without a capability.
                ours = [each for each in clients if each.uids().real == os.getuid()]
                if device == "cuda":
                    # A restore needs the limit that it began with. test_sleep.py lowers it before.
                    ours = [each for each in ours if each not in map(ready.get, SLEEPERS)]
                with short_of_descriptors(rng.choice([own, *ours]), rng.randrange(8)):
                    time.sleep(rng.uniform(0, 1))
            else:
                with policy.through_a_kill():
                    daemon.kill()
                    if rng.random() < 0.5:
                        daemon.manager.empty()
                    daemon.start()

        while goes_on():
            players |= {place: start(place) for place in OPERATORS if place not in players}
            updates[policy.change() or "refused"] += 1
            time.sleep(rng.uniform(0, 0.5))
            try:
                do(harm := rng.choice(HARMS))
            except (IndexError, psutil.NoSuchProcess):
                continue
            policy.check()
            note(harm)
            if (rounds := rounds + 1) % CHECKED_EVERY == 0:
                all_followers_reach_a_new_version()

        all_followers_reach_a_new_version()
        eventually(lambda: survivor.num_fds() <= survivor_before + 4)
        pairs = {tuple(facts[1:]) for _, *facts in journal.read() if facts[0] == "saw"}
        assert len(dict(pairs)) == len(pairs), "one version stood for two sets of weights"
        sleeps = [facts[1] for _, *facts in journal.read() if facts[0] == "slept"]
        assert {*sleeps} == {*SLEEPERS}

        policy.close()
        while players:
            end(players.popitem()[1])
        for name in {model.name for model in daemon.client.list()}:
            daemon.client.unload(name, force=True)
        eventually(lambda: not daemon.client.status().resident_bytes, 2 * GRACE_SECONDS)
        daemon.assert_holds_nothing()
        eventually(lambda: not list(directory.glob("*.state/saved/*")))
        eventually(lambda: daemon.descriptors() <= idle)
        return updates + policy.found + collections.Counter(versions=len(pairs), sleeps=len(sleeps))


@click.command(help=__doc__)
@click.argument("device", type=click.Choice(["cpu", "cuda"]))
@click.argument("rounds", type=int)
@click.argument("seed", default=0)
@click.option("--jobs", default=JOBS, show_default=True, help="How many seeds run side by side.")
@click.option("--seconds", default=math.inf, help="No round begins later.")
def main(**options):
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    print(dict(run(**options)))


if __name__ == "__main__":
    import faults

    faults.main()
