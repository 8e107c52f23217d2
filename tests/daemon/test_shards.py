"""Versions that are sets of shards: how they appear, and how they stay together."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ranks
import weighthost
from processes import eventually


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


@pytest.fixture
def publish(daemon, pool):
    """Both ranks publish, each on a thread."""

    def both(mark, device="cpu", name="net", **options):
        def one(rank):
            return ranks.publish(name, mark, rank, device, socket=daemon.socket, **options)

        return [*pool.map(one, (0, 1))]

    return both


def marks(daemon, name="net"):
    with daemon.attach(name, rank=0) as first, daemon.attach(name, rank=1) as second:
        return ranks.mark_of(first, 0), ranks.mark_of(second, 1)


def rows(daemon):
    return [(each.version, each.rank, each.state) for each in daemon.client.list()]


def resident(daemon):
    return daemon.client.status().resident_bytes


def test_a_version_appears_with_its_last_shard(device, daemon, pool, publish):
    assert [(each.version, each.rank) for each in publish(1, device)] == [(1, 0), (1, 1)]
    before = resident(daemon)
    early = pool.submit(ranks.publish, "net", 2, 1, device, socket=daemon.socket)
    eventually(lambda: resident(daemon) > before)
    assert marks(daemon) == (1, 1) and not early.done()
    assert rows(daemon) == [(1, 0, "ready"), (1, 1, "ready")]

    assert ranks.publish("net", 2, 0, device, socket=daemon.socket).version == 2
    assert early.result().version == 2
    assert marks(daemon) == (2, 2)
    eventually(lambda: resident(daemon) == before)


@pytest.mark.parametrize("moment", ["filling", pytest.param("waiting", marks=pytest.mark.slow)])
def test_a_rank_that_dies_leaves_nothing(moment, device, daemon, pool, publish, new_worker):
    publish(1, device)
    worker, options = new_worker(), {"world_size": 3, "socket": daemon.socket}
    worker("import ranks, time")
    before = resident(daemon)
    other = pool.submit(ranks.publish, "net", 2, 0, device, **options)
    with_one = eventually(lambda: (now := resident(daemon)) > before and now)
    if moment == "filling":
        worker("ranks.before_handing_over(lambda: os.kill(os.getpid(), 9))")
    worker.send(f"ranks.publish('net', 2, 1, {device!r}, world_size=3)")
    if moment == "waiting":
        eventually(lambda: resident(daemon) > with_one)
        worker.process.kill()

    with pytest.raises(weighthost.WeightHostError, match="publisher of rank 1 failed or ended"):
        other.result()
    eventually(lambda: resident(daemon) == before)
    assert marks(daemon) == (1, 1)
    assert publish(3, device)[0].version == 2 and marks(daemon) == (3, 3)
    daemon.client.unload("net")
    daemon.assert_holds_nothing()


def test_a_late_rank_is_named(daemon):
    with pytest.raises(weighthost.WaitTimeoutError, match="rank 0, 2 did not publish within"):
        ranks.publish("net", 1, 1, world_size=3, timeout=0.1, socket=daemon.socket)
    daemon.assert_holds_nothing()


def test_ranks_that_do_not_belong_together_all_fail(daemon, pool):
    for rank, options, phrase in [
        (1, {"metadata": {"step": 2}}, "differ in metadata"),
        (1, {"stage": True}, "differ in stage"),
        (1, {"world_size": 3}, "differ in world_size, 2 against 3"),
        (0, {}, "two processes publish rank 0"),
    ]:
        first = pool.submit(ranks.publish, "net", 1, 0, socket=daemon.socket)
        eventually(lambda: resident(daemon))
        with pytest.raises(weighthost.WeightHostError, match=phrase):
            ranks.publish("net", 1, rank, socket=daemon.socket, **options)
        with pytest.raises(weighthost.WeightHostError, match=phrase):
            first.result()
        daemon.assert_holds_nothing()


def test_shards_that_do_not_fit_the_budget_together_fail_at_once(new_daemon, pool):
    daemon = new_daemon("--budget", "6MiB").start()
    options = {"size": 1 << 20, "socket": daemon.socket}
    attempts = [pool.submit(ranks.publish, "net", 1, rank, **options) for rank in (0, 1)]
    # Well within the two minutes for which a request waits for a load's room.
    failures = [each.exception(60) for each in attempts]
    assert all(failures) and any(isinstance(e, weighthost.OutOfMemoryError) for e in failures)
    daemon.assert_holds_nothing()


def test_wrong_arguments(daemon, publish):
    weights = {"w": torch.ones(2)}
    for options, phrase in [
        ({"rank": 0}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank must be from 0 to 1"),
        ({"rank": 0, "world_size": 10**30}, "world_size must be from 1 to 256"),
        ({"rank": "0", "world_size": 2}, "rank must be an integer"),
        ({"rank": 0, "world_size": 2, "timeout": -1}, "0 seconds or more"),
    ]:
        with pytest.raises(weighthost.UsageError, match=phrase):
            weighthost.publish("net", weights, socket=daemon.socket, **options)
    publish(1)
    weighthost.publish("whole", weights, rank=0, world_size=1, socket=daemon.socket)
    assert daemon.attach("whole").version == daemon.attach("whole", rank=0).version == 1
    for name, options, phrase in [
        ("net", {}, "shards for 2 ranks; attach one of them with rank="),
        ("net", {"rank": 2}, "ranks 0 to 1, so there is no rank 2"),
        ("net", {"rank": 0, "follow": True}, "attach with group="),
        ("net", {"rank": 0, "group": 2}, "must be a process group"),
        ("whole", {"rank": 1}, "has no shards"),
    ]:
        with pytest.raises(weighthost.UsageError, match=phrase):
            daemon.attach(name, **options)


def test_staged_promoted_and_rolled_back_together(device, daemon, publish):
    publish(1, device)
    only_client = daemon.attach("net", rank=1)
    publish(2, device, stage=True, metadata={"step": 2})
    assert (marks(daemon), marks(daemon, "net@2")) == ((1, 1), (2, 2))
    daemon.client.promote("net")
    assert marks(daemon) == (2, 2)
    assert rows(daemon) == [
        (2, 0, "ready"),
        (2, 1, "ready"),
        (1, 0, "draining"),
        (1, 1, "draining"),
    ]
    with pytest.raises(weighthost.ModelInUseError):
        daemon.client.unload("net")

    assert only_client.refresh(2) and ranks.mark_of(only_client, 1) == 2
    eventually(lambda: rows(daemon) == [(2, 0, "ready"), (2, 1, "ready")])
    publish(3, device)
    daemon.client.rollback("net")
    assert marks(daemon) == (2, 2) and only_client.rebuilds == 0
    publish(4, device, stage=True)
    assert len(daemon.client.unload("net@4")) == 2


def test_the_digest_covers_every_shard(daemon, pool, publish):
    def digest(*marks):
        def one(rank):
            return ranks.publish("net", marks[rank], rank, socket=daemon.socket)

        [*pool.map(one, (0, 1))]
        return daemon.client.history("net")[-1].digest

    first, *others, again = digest(1, 1), digest(1, 2), digest(2, 1), digest(1, 1)
    assert first == again and len({first, *others, None}) == 4


def test_listings_and_metrics(daemon, publish):
    publish(1)
    listed = daemon.ctl("list").stdout
    assert "rank 0 of 2" in listed and "rank 1 of 2" in listed
    shown = json.loads(daemon.ctl("show", "net", "--json").stdout)
    assert [(m["rank"], m["world_size"]) for m in (shown, *shown["others"])] == [(0, 2), (1, 2)]
    lines = daemon.client.metrics().splitlines()
    (series,) = [line for line in lines if line.startswith("weighthost_model_bytes{")]
    assert float(series.split()[-1]) == 4 * (1024 + 1025)


def test_whole_versions_and_shards_replace_each_other(daemon, publish, checkpoint):
    weighthost.publish("net", ranks.shard(1, 0), socket=daemon.socket)
    follower = daemon.attach("net", follow=True)
    assert "split in another way" in publish(2)[0].notes[0]
    with pytest.warns(weighthost.UpdateWarning, match="split over ranks"):
        assert ranks.mark_of(follower, 0) == 1
    whole = checkpoint("w.safetensors", ranks.shard(3, 0))
    assert daemon.client.load(whole, "net", device="cpu").others == ()
    assert ranks.mark_of(follower, 0) == 3


@pytest.mark.parametrize("how", ["store", "clients"])
def test_recovered_together(how, device, daemon, publish):
    if how == "store":
        daemon.kill().supervised().start()
    publish(1, device)
    held = [daemon.attach("net", rank=rank) for rank in (0, 1) if how == "clients"]
    daemon.kill().start()
    assert marks(daemon) == (1, 1)
    assert all(ranks.mark_of(model, rank) == 1 for rank, model in enumerate(held))


def test_a_set_that_lacks_a_shard_is_lost_as_a_whole(daemon, publish):
    daemon.keep_nothing_on_disk()
    publish(1)
    survivor = daemon.attach("net", rank=0)
    daemon.kill().start()
    eventually(lambda: daemon.pids("net"))
    assert rows(daemon) == [(1, 0, "lost"), (1, 1, "lost")]
    with pytest.raises(weighthost.ModelNotFoundError, match=r"lost: rank 1 of 2.*publish it again"):
        daemon.attach("net", rank=0)
    assert ranks.mark_of(survivor, 0) == 1
    publish(2)
    assert survivor.refresh() and ranks.mark_of(survivor, 0) == 2
    eventually(lambda: rows(daemon) == [(2, 0, "ready"), (2, 1, "ready")])


def test_a_package_takes_no_shards(daemon, package):
    daemon.client.load(package("relu", "cpu"), "net")
    with pytest.raises(weighthost.IncompatibleError, match="takes whole weights"):
        ranks.publish("net", 1, 0, socket=daemon.socket)


def test_no_shard_is_parked_while_another_is_in_use(device, daemon, publish):
    publish(1, device)
    with daemon.attach("net", rank=1), pytest.raises(weighthost.ModelInUseError, match="pid"):
        daemon.client.park("net")
    assert rows(daemon) == [(1, 0, "ready"), (1, 1, "ready")]


def test_parked_and_unparked_together_on_cuda(cuda, daemon, publish):
    publish(1, "cuda")
    before = resident(daemon)
    daemon.client.park("net")
    assert rows(daemon) == [(1, 0, "parked"), (1, 1, "parked")] and resident(daemon) == 0
    with daemon.attach("net", rank=1):
        assert resident(daemon) == before
    assert marks(daemon) == (1, 1)
