"""The command that the docs give."""

from servers import FOLLOW


def test_a_server_is_updated_and_rolled_back(daemon, new_server, llamas, stock):
    def weightctl(*arguments):
        done = daemon.ctl(*arguments)
        assert done.returncode == 0, done.stderr

    weightctl("load", llamas(1), "--name", "policy")
    flags = "--dtype=float32", f"--kv-cache-memory-bytes={16 << 20}"
    server = new_server("cpu", llamas(1), *FOLLOW, *flags).ready()
    assert server.ask() == stock(llamas(1))

    # An idle server updates too, and counts as a follower.
    weightctl("load", llamas(2), "--name", "policy", "--stage")
    assert len(daemon.client.show("policy@1").clients) == 1
    weightctl("promote", "policy", "--wait")
    assert [each.follow for each in daemon.client.show("policy@2").clients] == [True]
    assert server.ask() == stock(llamas(2))

    weightctl("rollback", "policy")
    assert server.ask() == stock(llamas(1))
    daemon.kill()
    assert server.ask() == stock(llamas(1))
    daemon.start()
