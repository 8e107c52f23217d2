"""Reading a wrapper's source for the constants that it writes. Doubt must mean private."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from weighthostd.loader.formats.pt2.writes import find_writes, shim_writes

KERNEL = """
static inline void call_kernel(const in_ptr0_type_& in_ptr0, const in_ptr1_type_& in_ptr1,
    const out_ptr0_type_& out_ptr0, int64_t xnumel, kernels_type_& kernels_) {
    /* inductor_meta={'mutated_arg_names': ['in_ptr1', 'out_ptr0']} */
}
"""


def is_private(body, before=KERNEL):
    source = f"{before} void AOTInductorModel::run_impl() {{ auto& w = constants_->at(0); {body} }}"
    return 0 in find_writes(source, None, 1).private


@pytest.mark.parametrize(
    "body",
    [
        "cpp_fused((const float*)(w.data_ptr()), (float*)(out.data_ptr()));",
        "aoti_torch_cuda_mm_out(out, x, wrap_with_raii_handle_if_needed(w));",
        "call_kernel(w, x, out, 4L, kernels);",
        "auto v = reinterpret_tensor_wrapper(w, 2, a, b, 0L); aoti_torch_cpu_mm_out(out, x, v);",
        '// mystery(w);\n log("mystery(w);");',
    ],
)
def test_reads(body):
    assert not is_private(body)


@pytest.mark.parametrize(
    "body",
    [
        "cpp_fused((const float*)(x.data_ptr()), (float*)(w.data_ptr()));",
        "aoti_torch_cuda_mm_out(w, x, y);",
        "aoti_torch_copy_(w, x, 0);",
        "call_kernel(x, w, out, 4L, kernels);",
        "call_kernel(x, y, w, 4L, kernels);",
        "auto v = reinterpret_tensor_wrapper(w, 2, a, b, 0L); aoti_torch_copy_(v, x, 0);",
        "aoti_torch_cpu_reshape(w, a, 1, &h); RAIIAtenTensorHandle v(h); call_kernel(x, y, v);",
        "while (more) { aoti_torch_copy_(v, x, 0); v = w; }",
        "output_handles[0] = w;",
        "mystery(w);",
        "w->scribble();",
        "scribble(constants_->at(0));",
        "aoti_torch_proxy_executor_call_function(proxy_executor, 0, 0, nullptr, 1, w);",
    ],
)
def test_writes_and_doubts(body):
    assert is_private(body)


def test_kernels_and_shims_that_a_person_wrote_may_write_anything():
    assert is_private("call_kernel(w, x, y);", KERNEL.replace("inductor_meta", "user_autotune"))
    assert is_private("aoti_torch_cpu_mine(x, w);", "AOTITorchError aoti_torch_cpu_mine(a, b);")


def test_the_rule_for_shims_covers_every_write_that_torch_s_schemas_declare():
    roots = cpp_extension.include_paths()
    folders = (Path(root, "torch/csrc/inductor/aoti_torch/generated") for root in roots)
    headers = next(filter(Path.exists, folders))
    text = "".join((headers / f"c_shim_{device}.h").read_text() for device in ("cpu", "cuda"))
    schemas = {
        f"{schema.name[6:]}_{schema.overload_name}"
        if schema.overload_name
        else schema.name[6:]: schema
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
    }
    checked = 0
    for shim, parameters in re.findall(r"aoti_torch_(?:cpu|cuda)_(\w+)\((.*?)\);", text):
        names = re.findall(r"(\w+)(?:,|$)", parameters)
        for argument in schemas[shim].arguments if shim in schemas else ():
            if argument.alias_info and argument.alias_info.is_write:
                assert shim_writes(shim, names.index(argument.name)), (shim, argument.name)
                checked += 1
    assert checked > 20
