"""Which idle ZeroMQ socket a request may use again."""

import os
import socket
import time

from weighthost._transport.dealer import Dealer


def test_a_dealer_for_an_earlier_socket_file_is_not_used_again(tmp_path, monkeypatch):
    """One that never connected takes a message in silence, and the next file may get the inode."""
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("s")
    first = Dealer.borrow("s")
    first.give_back()
    assert Dealer.borrow("s") is first
    first.give_back()

    time.sleep(0.02)  # A file's times move in ticks.
    os.utime("s")  # All that tells a new file with the same inode from the old one.
    second = Dealer.borrow("s")
    second.close()
    assert second is not first
