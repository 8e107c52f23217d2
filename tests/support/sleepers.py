"""Programs that know nothing of weighthost, and answer a number for each line that they read."""

import contextlib
import os
import select
import subprocess
import sys

_LOOP = """
import sys
for line in sys.stdin:
    print(answer(int(line)), flush=True)
"""

_TORCH = """
import sys, torch
torch.manual_seed(0), torch.set_grad_enabled(False)
net = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 8))
net = net.eval().cuda()
ballast = torch.ones(int(sys.argv[1]), dtype=torch.uint8, device="cuda")
given = lambda n: torch.full((4, 1024), float(n), device="cuda") * ballast[-1]
answer = lambda n: net(given(n)).sum().item()
"""

# By name: the module that it needs, and what defines `answer`.
PYTHON = {
    "eager": ("torch", _TORCH),
    "compiled": ("triton", f"{_TORCH}net = torch.compile(net)"),
    "graph": (
        "torch",
        f"""{_TORCH}
x, graph = given(0), torch.cuda.CUDAGraph()
answer(0)
with torch.cuda.graph(graph):
    y = net(x)
answer = lambda n: (graph.replay(), x.fill_(n), graph.replay(), y.sum().item())[-1]
""",
    ),
    "streams": (
        "torch",
        f"""{_TORCH}
def answer(n, plain=answer):
    with torch.cuda.stream(torch.cuda.Stream()):  # This call holds the GIL.
        return plain(n) + net[0].weight[0, 0].item()
""",
    ),
    "threads": (
        "torch",
        f"""{_TORCH}
from concurrent.futures import ThreadPoolExecutor
def answer(n, plain=answer):
    with ThreadPoolExecutor(3) as pool:
        pool.submit(torch.cuda.mem_get_info).result()
        return sum(pool.map(plain, (n, n + 1, n + 2)))
""",
    ),
    "cupy": (
        "cupy",
        """
import cupy, sys
table, ballast = cupy.arange(4096), cupy.ones(int(sys.argv[1]), cupy.uint8)
answer = lambda n: (table * n + ballast[-1]).sum().item()
""",
    ),
    "jax": (
        "jax",
        """
import jax.numpy as jnp
table = jnp.eye(64) + 1
assert table.device.platform == "gpu"
answer = lambda n: float((table @ table * n).sum())
""",
    ),
}

_NATIVE = r"""
#include <cstdio>
#include <cstdlib>
__global__ void multiply(long *factor, long *result, long n) { *result = *factor * n; }
int main(int, char **arguments) {
    long n = 7, *cells, count = atol(arguments[1]) / 8 + 2;
    if (cudaMalloc(&cells, count * 8)) return 1;
    if (getenv("MANAGED")) { void *managed; cudaMallocManaged(&managed, 8); }
    cudaMemcpy(cells + count - 1, &n, 8, cudaMemcpyHostToDevice);
    while (scanf("%ld", &n) == 1) {
        multiply<<<1, 1>>>(cells + count - 1, cells, n);
        if (cudaGetLastError() || cudaMemcpy(&n, cells, 8, cudaMemcpyDeviceToHost)) return 1;
        printf("%ld\n", n), fflush(stdout);
    }
    return 0;
}
"""


def command(name, folder, ballast=1):
    """`ballast` is how many further bytes of the GPU the program takes."""
    if name != "native":
        return [sys.executable, "-c", PYTHON[name][1] + _LOOP, str(ballast)]
    if not (program := folder / "native").exists():
        (source := folder / "native.cu").write_text(_NATIVE)
        subprocess.run(["nvcc", "-arch=native", "-o", program, source], check=True)
    return [program, str(ballast)]


@contextlib.contextmanager
def running(command, socket=None, seconds=None, **variables):
    """With `seconds`, under `weightctl run --sleep-after`. Gives a process that has `ask(n)`."""
    if seconds:
        run = "run", f"--socket={socket}", f"--sleep-after={seconds}", "--"
        command = [sys.executable, "-m", "weighthost._cli", *run, *command]
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process:

        def ask(n):
            print(n, file=process.stdin, flush=True)
            assert select.select([process.stdout], [], [], 120)[0], "the program hangs"
            return float(process.stdout.readline())

        process.ask = ask
        try:
            yield process
        finally:
            process.kill()
