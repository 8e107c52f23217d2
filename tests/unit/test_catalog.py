"""The daemon's core, through random orders of all that can happen, against a simple model."""

import asyncio
import dataclasses
import itertools
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from weighthost import ClientInfo, ModelInUseError, ModelNotFoundError, NameConflictError
from weighthost._protocol.manifest import HASH_ENTRY, Part
from weighthost._protocol.messages import Load, Origin
from weighthost._protocol.shards import WHOLE, Shard
from weighthost.errors import WeightHostError
from weighthostd.config.parse import Flags, read_settings
from weighthostd.core import eviction
from weighthostd.core.gathering import Gathering
from weighthostd.core.history import Version
from weighthostd.core.jobs import LoadResult
from weighthostd.core.replicas import (
    PUBLISHED_IDENTITY_BYTES,
    Lease,
    ReloadSpec,
    Replica,
    Residency,
    Source,
    State,
)
from weighthostd.lifecycle.recovery import Recovery
from weighthostd.state.daemon_state import DaemonState, stored_name
from weighthostd.state.sources import identify

NAMES, DEVICES = st.sampled_from("ab"), st.sampled_from(["cuda:0", "cuda:1"])
# For each rank, the devices of its pieces.
LAYOUTS = st.lists(st.lists(DEVICES, min_size=1, max_size=2), min_size=2, max_size=3)
WHICH = st.integers(0, 99)
SAMPLES = [bytes([number]) * 8 for number in (1, 2, 3)]


class Store:
    """What systemd would hold."""

    def __init__(self):
        self.held, self.stored = {}, []

    def store(self, name, fd):
        assert name not in self.held
        self.held[name] = os.dup(fd)

    def remove(self, name):
        os.close(self.held.pop(name))


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory, self.store = Path(tempfile.mkdtemp()) / "s.state", Store()
        self.directory.mkdir()
        # Unhurried writes are timers on a loop. This one never runs, as if the daemon died first.
        asyncio._set_running_loop(loop := asyncio.new_event_loop())
        self.loop = loop
        self.state = DaemonState(self.directory, self.store, read_settings(Flags()))
        self.file, self.ids = os.open(os.devnull, os.O_RDONLY), itertools.count()
        self.leases = []
        # What a new client should get, by name; and what each name and number has stood for.
        self.current, self.meanings = {}, {}
        # By name: the staged versions with their devices, and the number of the current one.
        self.staged, self.number = {"a": {}, "b": {}}, {}
        # The shards that each name and number was published with.
        self.shards = {}

    @property
    def catalog(self):
        return self.state.catalog

    def fill(self, user, device, reused):
        """A part of its own and, if there is one to reuse, another model's."""
        hashes = b"".join(HASH_ENTRY.pack(SAMPLES[at % 3], 0) for at in (reused, reused // 3))
        parts = [Part(next(self.ids).to_bytes(16), "vmm", 1, hashes)]
        lenders = [c for c in self.catalog if c.tier == device and c.residency == Residency.DEVICE]
        parts += [lenders[reused % len(lenders)].loaded.parts[0]] if lenders else []
        self.state.take(user, parts, device, [self.file] * len(parts))
        sizes = dict.fromkeys(["bytes", "shared_bytes", "device_bytes", "tensors", "segments"], 1)
        return LoadResult(
            device=device,
            gpu_uuid=device,
            handles="vmm",
            manifest=b"",
            parts=(*parts,),
            used=(),
            **sizes,
        )

    @rule(
        name=NAMES,
        file=st.sampled_from([b"x", b"y", b"z"]),
        device=DEVICES,
        explicit=st.booleans(),
        reused=WHICH,
    )
    def load(self, name, file, device, explicit, reused):
        request = Load(name, Origin("f"), "explicit" if explicit else "default", devices=(device,))
        source = Source(file, "f")
        theirs, devices = self.current.get(name, (file, set()))
        if theirs != file and not explicit:
            with pytest.raises(NameConflictError):
                self.catalog.devices_to_fill(request, source)
            return
        devices = devices if theirs == file else set()
        assert bool(self.catalog.serving(request, source, bool)) == ((device, WHOLE) in devices)
        if (device, WHOLE) not in devices:
            assert self.catalog.devices_to_fill(request, source) == (device,)
            results = [self.fill(self, device, reused)]
            self.number[name] = self.add(name, source, results, ReloadSpec(request, ()))
        self.current[name] = file, devices | {(device, WHOLE)}

    def add(self, name, source, results, reload=None, state=State.CURRENT):
        is_new = not self.catalog.made_of(name, source, stage=state == State.STAGED)
        version = self.catalog.version_for(name, source, stage=state == State.STAGED)
        assert not is_new or all(version > old for its, old in self.meanings if its == name)
        replicas = [
            Replica(os.urandom(16), name, version, source, each, reload) for each in results
        ]
        self.shards[name, version] = sorted({each.shard for each in results}, key=lambda s: s.order)
        for replica in replicas:
            replica.state = state
        self.catalog.add(replicas, Version(source=source.identity.hex()))
        self.state.pool.release(self)
        assert self.meanings.setdefault((name, version), source.identity) == source.identity
        return version

    @rule(name=NAMES, devices=st.sets(DEVICES, min_size=1), reused=WHICH, stage=st.booleans())
    def publish(self, name, devices, reused, stage):
        self.commit(name, [self.fill(self, each, reused) for each in sorted(devices)], stage)

    @rule(name=NAMES, layout=LAYOUTS, reused=WHICH, stage=st.booleans(), data=st.data())
    def publish_shards(self, name, layout, reused, stage, data):
        """The ranks arrive in any order, and one may die before the last has."""
        gathering, order = Gathering(name, len(layout)), range(len(layout))
        dies_at = data.draw(st.none() | st.sampled_from(order))
        for at, rank in enumerate(data.draw(st.permutations(order))):
            assert rank in gathering.missing
            for each in (results := self.fill_rank(layout, rank, reused)):
                gathering.join(rank, each.shard)
            if at == dies_at:
                gathering.leave(rank)
                with pytest.raises(WeightHostError, match=f"rank {rank} failed"):
                    gathering.arrive(results, {})
                return self.state.pool.release(self)
            gathering.arrive(results, {})
        assert not gathering.missing and len(gathering.results) == sum(map(len, layout))
        self.commit(name, gathering.results, stage)

    @initialize(layout=LAYOUTS, rank=st.integers(0, 2), in_use=st.booleans())
    def begin_with_shards(self, layout, rank, in_use):
        """Chance alone seldom has a set in use when it is replaced or evicted."""
        self.commit(
            "a", [r for at in range(len(layout)) for r in self.fill_rank(layout, at, 0)], False
        )
        if in_use:
            self.attach("a", rank)

    def fill_rank(self, layout, rank, reused):
        shards = (
            Shard(rank, len(layout), at, len(layout[rank])) for at in range(len(layout[rank]))
        )
        return [
            dataclasses.replace(self.fill(self, device, reused), shard=shard)
            for device, shard in zip(layout[rank], shards, strict=True)
        ]

    def commit(self, name, results, stage):
        devices = {(each.device, each.shard) for each in results}
        source = Source(next(self.ids).to_bytes(4), "published by a trainer")
        state = State.STAGED if stage else State.CURRENT
        version = self.add(name, source, results, state=state)
        if stage:
            self.staged[name][version] = devices
        else:
            self.current[name], self.number[name] = (source.identity, devices), version

    @rule(name=NAMES, which=st.none() | WHICH)
    def promote(self, name, which):
        if not (staged := sorted(self.staged[name])):
            with pytest.raises(ModelNotFoundError):
                self.catalog.staged(name, which)
            return
        version = staged[-1 if which is None else which % len(staged)]
        if which is None and self.number.get(name, 0) > version and name in self.current:
            which = 0  # Whether an older version may go unnamed is tested with the daemon.
        replicas = self.catalog.staged(name, None if which is None else version)
        for replica in replicas:
            self.unpark(replica)
        self.catalog.promote(replicas)
        self.current[name] = self.meanings[name, version], self.staged[name].pop(version)
        self.number[name] = version

    def unpark(self, replica):
        for each in replica.shards:
            self.unpark_one(each)

    def unpark_one(self, replica):
        if replica.residency == Residency.DROPPED:
            replica.loaded = self.fill(replica, replica.loaded.device, 0)
        for entry in self.state.pool.of(replica):
            if entry.parked:
                self.state.move(entry, os.dup(self.file))
        replica.move_to(Residency.DEVICE)
        self.catalog.changed(replica.name)

    @rule(name=NAMES, rank=st.integers(0, 2))
    def attach(self, name, rank):
        for replica in self.catalog.of(name, State.CURRENT, State.STAGED):
            if replica.shard.rank != rank % replica.shard.world_size:
                continue
            place = name, replica.version, replica.loaded.gpu_uuid
            assert self.catalog.find(*place, replica.shard) is replica
            if not replica.shard.is_whole:
                with pytest.raises(ModelNotFoundError):
                    self.catalog.find(*place)
            self.unpark(replica)
            self.catalog.attach(lease := Lease(replica, ClientInfo(0, 1, "worker"), print, None))
            self.leases.append((replica, lease))

    @precondition(lambda self: self.leases)
    @rule(which=WHICH)
    def release(self, which):
        self.catalog.release(self.leases.pop(which % len(self.leases))[1])

    @rule(device=DEVICES, drop=st.booleans())
    def evict(self, device, drop):
        for segments in eviction.candidates(self.catalog, self.state.pool, device)[:1]:
            users = eviction.users_of(segments)
            drop = drop and all(replica.reload for replica in users)
            for entry in () if drop else segments:
                self.state.move(entry, os.dup(self.file))
            for replica in users:
                replica.move_to(Residency.DROPPED if drop else Residency.HOST)
                self.catalog.changed(replica.name)
            for replica in users:  # A set leaves nothing of its own on this device.
                for each in replica.shards:
                    own = (e for e in self.state.pool.of(each) if e.users <= {*replica.shards})
                    is_alone = all(e.users <= {*replica.shards} for e in segments)
                    assert not (is_alone and any(entry.tier == device for entry in own))

    @rule(name=NAMES)
    def roll_back(self, name):
        try:
            replicas = self.catalog.previous(name)
        except ModelNotFoundError:
            return
        with self.state.in_use(*replicas):
            for replica in replicas:
                self.unpark(replica)
            self.catalog.roll_back(replicas)
        file = self.meanings[name, replicas[0].version]
        self.number[name] = replicas[0].version
        self.current[name] = file, {(each.loaded.device, each.shard) for each in replicas}

    @rule(name=NAMES, force=st.booleans())
    def unload(self, name, force):
        in_use = any(
            replica.name == name and replica.state != "unloaded" for replica, _ in self.leases
        )
        if not (name in self.current or self.staged[name]):
            assert not self.catalog.listed(name)
        elif in_use and not force:
            with pytest.raises(ModelInUseError):
                self.catalog.unload(self.catalog.listed(name), name, force=force)
        else:
            self.catalog.unload(self.catalog.listed(name), name, force=force)
            self.current.pop(name, None)
            self.staged[name].clear()

    @rule()
    def restart(self):
        locks = [os.dup(self.state.locks.for_client(replica)[0]) for replica, _ in self.leases]
        self.die()
        self.store.stored = [(name, os.dup(each)) for name, each in self.store.held.items()]
        self.state = DaemonState(self.directory, self.store, read_settings(Flags()))
        (recovery := Recovery(self.state, None)).restore()
        by_id = {replica.id: replica for replica in self.catalog}
        self.leases = [(by_id[replica.id], lease) for replica, lease in self.leases]
        for (replica, lease), mark in zip(self.leases, locks, strict=True):
            lease.replica = replica
            self.catalog.attach(lease)
            os.close(mark)
        recovery.look(self.catalog)

    def in_use(self):
        """The replicas that have a lease, and the other shards of their versions."""
        leased = {replica for replica, _ in self.leases}
        sets = {(each.name, each.version) for each in leased if not each.shard.is_whole}
        return leased | {each for each in self.catalog if (each.name, each.version) in sets}

    def die(self):
        entry = {each for replica in self.catalog for each in self.state.pool.of(replica)}
        for fd in [each.fd for each in entry]:
            os.close(fd)
        for _, fd in self.state.locks._own.values():
            os.close(fd)

    @invariant()
    def new_clients_get_the_last_load(self):
        for name in "ab":
            file, devices = self.current.get(name, (None, set()))
            ready = [
                (r.source.identity, r.loaded.device, r.shard) for r in self.catalog.ready(name)
            ]
            assert Counter(ready) == Counter((file, *device) for device in devices)

    @invariant()
    def a_version_has_all_its_shards_in_one_state(self):
        for replica in self.catalog:
            assert [each.shard for each in replica.shards] == self.shards[
                replica.name, replica.version
            ]
            assert all(
                each in self.catalog and each.state == replica.state for each in replica.shards
            )

    @invariant()
    def the_current_and_the_staged_versions_have_their_numbers(self):
        for name in "ab":
            assert all(each.version == self.number[name] for each in self.catalog.ready(name))
            staged = {
                (r.version, (r.loaded.device, r.shard)) for r in self.catalog.of(name, State.STAGED)
            }
            assert staged == {(n, d) for n, devices in self.staged[name].items() for d in devices}

    @invariant()
    def the_history_has_every_version(self):
        told = {
            (name, v.number): v.source
            for name in "ab"
            for v in self.catalog.history.get(name, {}).values()
        }
        assert told == {key: file.hex() for key, file in self.meanings.items()}

    @invariant()
    def what_a_client_has_is_on_its_device(self):
        for replica in self.in_use():
            assert replica in self.catalog and replica.residency == Residency.DEVICE
            assert not any(self.state.pool[id].parked for id in replica.part_ids)

    @invariant()
    def exactly_what_is_needed_is_held_and_stored(self):
        needed = self.in_use()
        needed |= {r for r in self.catalog if r.state in (State.CURRENT, State.STAGED)}
        assert {replica for replica in self.catalog if replica.state != State.RETIRED} == needed
        ids = {
            id
            for replica in needed
            if replica.residency != Residency.DROPPED
            for id in replica.part_ids
        }
        pool = self.state.pool
        assert self.store.held.keys() == {stored_name(id, parked=pool[id].parked) for id in ids}
        assert pool.usage.total() == len(ids)

    @invariant()
    def a_sample_finds_the_held_segments_that_have_it(self):
        pool = self.state.pool
        entry = {each for replica in self.catalog for each in pool.of(replica)}
        for prefix_hash in SAMPLES:
            assert set(pool.with_any([prefix_hash])) == {
                h for h in entry if prefix_hash in h.part.samples
            }

    def teardown(self):
        self.die()
        for fd in (self.file, *self.store.held.values()):
            os.close(fd)
        shutil.rmtree(self.directory.parent)
        asyncio._set_running_loop(None)
        self.loop.close()


TestLife = Life.TestCase
TestLife.settings = settings(max_examples=60)


@pytest.mark.parametrize("client", [ClientInfo(7, 1, "x (uid 0)"), ClientInfo(7, None, "")])
def test_only_the_kernel_names_a_publisher(client):
    published = Source(os.urandom(PUBLISHED_IDENTITY_BYTES), f"published by {client}")
    assert published.publisher_uid == 7
    with open(__file__) as file:
        loaded = identify(Load("a", Origin(published.path)), [file.fileno()])
    assert loaded.path == published.path and loaded.publisher_uid is None
