"""A short, seeded round of tests/support/faults.py."""

import os

import pytest

import faults


@pytest.mark.alone_on_a_gpu
@pytest.mark.slow
def test_random_faults(device):
    done = faults.run(device, int(os.environ.get("ROUNDS", 20)))
    print(dict(done))
    wanted = *faults.HARMS, "versions", "publishes", "rollbacks", "current"
    assert [each for each in wanted if not done[each]] == []
