"""The benchmark and its report run, and notice wrong results. Nothing here asserts a time."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from releases import Code, skip_unless_releases_start

ROOT = Path(__file__).parents[2]


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def measure(results, *options):
    quick = "--quick", "--device=cpu", "--commit=1234abc", f"--results={results}"
    command = [sys.executable, "-m", "benchmarks", *quick, *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_sections_are_measured_merged_and_drawn(package, module, tmp_path):
    results = tmp_path / "cpu.json"
    done = measure(results, "--only=memory,switch", f"--reference={package('reference', 'cpu')}")
    assert done.returncode == 0, done.stderr

    # A section that fails is recorded, and the next one runs.
    (broken := tmp_path / "broken.pt2").write_text("not a package")
    done = measure(results, "--only=attach,restart", f"--reference={broken}")
    assert done.returncode == 1
    sections = json.loads(results.read_text())["sections"]
    assert "Traceback" in sections["attach"]["failures"]["the section"]
    for name in ("memory", "switch", "restart"):
        assert sections[name]["figures"] and not sections[name]["failures"], done.stderr

    page = module("report").page(tmp_path)
    assert "| `memory` | `1234abc`, CPU |" in page
    assert "| `load` | Not yet |" in page
    assert "| torch's IPC, eager |" in page
    assert "- float16, room for one: a later switch, over a plain copy: **" in page
    assert "Failed: the section" in page
    assert str(tmp_path) not in page


@pytest.mark.slow
def test_a_service_sleeps_on_this_code_and_on_the_release(tmp_path):
    skip_unless_releases_start()
    results = tmp_path / "cpu.json"
    done = measure(results, "--only=sleep", f"--release={Code('8d3d832').root}")
    assert done.returncode == 0, done.stderr
    rows = {each["row"] for each in json.loads(results.read_text())["sections"]["sleep"]["figures"]}
    assert rows == {"weighthost", "The release", "Stock", "Behind the gate"}


def test_the_docs_show_the_stored_results(module):
    report, stored = module("report"), module("results").DIRECTORY
    assert report.PAGE.read_text() == report.page(stored), "run `python -m benchmarks.report`"
    assert report.README.read_text() == report.readme(stored), "run `python -m benchmarks.report`"


def test_a_failed_rival_is_not_taken_for_a_slow_one(module):
    load, record = module("sections.load"), module("results").Record("1234abc", {})
    for row, rate in (("weighthost", 30), ("fastsafetensors", 20)):
        record.add(row, load.RATE, "B/s", [rate])

    def ratios():
        return {each.label: each.value for each in load.compare(record)}

    assert ratios()["Rate, over the fastest rival's"] == 1.5
    with record.attempt("InstantTensor"):
        raise ImportError
    assert "Rate, over the fastest rival's" not in ratios()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_wrong_bit_in_the_weights_is_noticed(module, tmp_path, device, dtype):
    contents = module("weights").Weights.of(1 << 20, dtype)
    path = contents.write(tmp_path / "a.safetensors", device).path
    contents.check(safetensors.torch.load_file(path, device), device)

    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    with pytest.raises(AssertionError, match="wrong bits in lm_head"):
        contents.check(safetensors.torch.load(bytes(data)), "cpu")


def test_the_weights_have_the_spread_of_exponents_that_the_page_states(module):
    """Narrower exponents would pack better than a trained model's, and flatter every switch."""
    matrices = [t for t in module("weights").Weights(512, 1).tensors("cpu").values() if t.ndim > 1]
    exponents = [(each.view(torch.int16).flatten() >> 7) & 0xFF for each in matrices]
    counts = sum(each.bincount(minlength=256).sort(descending=True).values for each in exponents)
    covered = counts.cumsum(0) / counts.sum()
    assert covered[6] == pytest.approx(0.969, abs=0.002)
    assert covered[14] == pytest.approx(0.9997, abs=0.0002)
