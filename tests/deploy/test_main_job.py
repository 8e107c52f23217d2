"""The README's job, with the real command and with Pythons that share no parent."""

import pytest

from processes import together, weightctl

WORKERS = 8


@pytest.mark.slow
def test_eight_independent_workers_run_on_one_copy(daemon, new_worker, package, device):
    path = package("resnet", device)
    assert "resnet@1 is ready" in weightctl("load", path, "--socket", daemon.socket).stdout
    workers = [new_worker(imports=()) for _ in range(WORKERS)]
    together(workers, "import stock; model = weighthost.attach('resnet')")

    answers = together(workers, f"stock.answers(model, 'resnet', {device!r})")
    # In a new Python too: what cuDNN chooses depends on what a process has done before.
    ask_stock = f"import stock; stock.expected({str(path)!r}, 'resnet', {device!r})"
    assert answers == [new_worker(imports=())(ask_stock)] * WORKERS
    shown = daemon.client.show("resnet")
    assert (len(shown.clients), shown.private_bytes) == (WORKERS, 0)
    assert daemon.client.status().resident_bytes < 1.2 * shown.bytes
    if device == "cuda":
        assert max(together(workers, "stock.torch.cuda.max_memory_allocated()")) < shown.bytes
