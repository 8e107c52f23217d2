"""A lock under real signals, whose handler raises as Ctrl-C's does."""

import subprocess
import sys

COUNT_LEAKS = """
import signal
from weighthost._common.locks import reentrant_lock

def use(lock):
    while True:
        with lock, lock:
            pass

signal.signal(signal.SIGALRM, signal.default_int_handler)
leaks = 0
for _ in range(2000):
    lock = reentrant_lock()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0001)
        use(lock)
    except KeyboardInterrupt:
        leaks += lock._is_owned()
print(leaks)
"""


def test_an_interrupt_leaves_no_lock_held():
    assert subprocess.check_output([sys.executable, "-c", COUNT_LEAKS], timeout=120) == b"0\n"
