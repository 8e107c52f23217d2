"""C++ extensions that call the deprecated `Tensor::type()` answer as on stock."""

import subprocess
import sysconfig

import pytest
import torch
from torch.utils import cpp_extension

pytestmark = pytest.mark.slow

SOURCE = """
#include <ATen/ATen.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

at::Tensor scaled(const at::Tensor& x, const at::Tensor& weight) {
  TORCH_CHECK(weight.type().is_cuda() == x.is_cuda());
  return at::zeros(x.sizes(), x.options()).add_(x * weight).mul_(2);
}
at::Tensor row(std::vector<at::Tensor> weights) {
  TORCH_CHECK(weights[0].type().scalarType() == at::kFloat);
  return weights[0][0];
}
void bump(at::Tensor weight) { row({weight}).add_(1); }

TORCH_LIBRARY(dated_ops, m) { m.def("scaled", scaled); }
PYBIND11_MODULE(dated, m) { m.def("scaled", scaled).def("row", row).def("bump", bump); }
"""

PROGRAM = """
from dated import bump, row, scaled
x, found = torch.ones(4, 4, device=device), []
for function in (scaled, torch.ops.dated_ops.scaled):
    function(x, layers[0].weight).sum().backward()
    with torch.inference_mode():
        found.append(function(x, layers[0].weight))
with torch.no_grad():
    bump(layers[1].weight), row([layers[2].weight]).zero_()
found += [layers[0].weight.grad, *layers.parameters()]
[each.tolist() for each in found]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    (folder / "dated.cpp").write_text(SOURCE)
    includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-w", "dated.cpp", "-o", "dated.so"]
    command += [f"-I{each}" for each in includes] + [f"-L{torch.__path__[0]}/lib"]
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-ltorch_python"], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("first", ["import dated", ""])
def test_its_functions_and_operators_read_and_write_shared_weights(
    new_worker, folder, device, first
):
    start = f"""
import guarded, torch
sys.path.append({str(folder)!r})
{first}
torch.manual_seed(0)
device = {device!r}
layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4, False, device) for _ in range(3)))
"""
    share = "guarded.turn_on() if device == 'cpu' else None; weighthost.share(layers)"
    worker = new_worker()
    assert worker(f"{start}{share}{PROGRAM}") == new_worker()(start + PROGRAM)
    written = "weighthost._weights.writes.is_written(each.untyped_storage())"
    assert worker(f"[{written} for each in layers.parameters()]") == [False, True, True]
