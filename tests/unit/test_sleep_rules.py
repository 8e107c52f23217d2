"""When a process sleeps, and when its context must not."""

import pytest

from weighthost._gate import rules
from weighthost._gate.rules import Turn


def counter(*calls):
    return lambda start: sum(each.startswith(start) for each in calls)


def test_idleness_counts_from_the_last_use():
    turn = Turn(100)
    assert turn.note(101, "a", is_running=False) and not turn.is_idle(101, 0)
    assert not turn.note(102, "a", is_running=False)
    assert turn.is_idle(103, 2) and not turn.is_idle(102.9, 2)
    assert turn.note(103, "a", is_running=True) and not turn.is_idle(104, 2)
    turn.note_failure(110)
    assert not turn.is_idle(111, 2) and turn.is_idle(110 + rules.RETRY_SECONDS, 2)


def test_a_process_that_is_asked_sleeps_in_a_pause_that_is_worth_a_wake():
    turn = Turn(100, cost=0.4)
    turn.note(101, "a", is_running=False)
    assert not turn.is_idle(101.3, 60, asked_at=101) and turn.is_idle(101.5, 60, asked_at=101)
    assert not turn.is_idle(101.5, 60, asked_at=99), "that was before it last woke"
    assert not turn.is_idle(120, 60, asked_at=101), "the daemon no longer waits"


def test_a_busy_process_keeps_its_turn_and_no_more():
    turn, end = Turn(100), 100 + rules.TURN_SECONDS
    assert not turn.is_over(end - 0.1, asked_at=100.1) and turn.is_over(end, asked_at=100.1)
    assert not turn.is_over(1000, asked_at=100.1)
    assert rules.TURN_SECONDS < rules.ASKED_SECONDS


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("cuMemAllocManaged", "managed memory"),
        ("cuIpcOpenMemHandle_v2", "NCCL"),
        ("cuIpcGetMemHandle", "NCCL"),
        ("cuMemImportFromShareableHandle", "NCCL"),
        ("cuImportExternalMemory", "graphics"),
    ],
)
def test_what_the_driver_may_not_restore_keeps_a_context_awake(call, reason):
    ours, usual = {"cuMemImportFromShareableHandle": 1}, ["cuMemAlloc_v2", "cuMemCreate"]
    assert rules.obstacle(counter(*usual, *ours), ours) == ""
    assert reason in rules.obstacle(counter(*usual, *ours, call), ours)


def test_a_capture_is_not_interrupted():
    calls = ["cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuStreamBeginCaptureToGraph"]
    assert [rules.is_capturing(counter(*calls[:n])) for n in range(4)] == [False, True] * 2
