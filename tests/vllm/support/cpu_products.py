"""FP8 and experts in plain torch, under the classes that vLLM chooses for them.

For linear layers those are the classes that it chooses on an H100, CUTLASS's and DeepGEMM's, since
they keep state of their own. Only their last call, the product, is replaced.
"""

import sys

import torch


def _scaled(values, scales):
    """`scales` has one value for the tensor, for each row, or for each block."""
    scales = torch.atleast_2d(scales)
    for axis in (-2, -1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values.float() * scales


def _cutlass(output, left, right, left_scales, right_scales, bias):
    assert bias is None
    output.copy_(_scaled(left, left_scales) @ _scaled(right, right_scales))


def _deep_gemm(left, right, output, **_):
    output.copy_(_scaled(*left) @ _scaled(*right).T)


def _packed(weight):
    """Packing twice, or not at all, gives other tokens."""
    return weight.view(torch.uint8).flip(-2).view(weight.dtype)


def _mix(output, inputs, up, down, shares, chosen):
    total = torch.zeros(output.shape)
    for expert in range(len(up)):
        gate, value = (inputs.float() @ up[expert].float().T).chunk(2, -1)
        share = (shares * (chosen == expert)).sum(-1, keepdim=True)
        total += share * (torch.nn.functional.silu(gate) * value) @ down[expert].float().T
    output.copy_(total)


def _experts(output, inputs, up, down, _, __, shares, chosen, *___):
    _mix(output, inputs, _packed(up), _packed(down), shares, chosen)


def _fp8_experts(output, inputs, up, down, shares, chosen, _, up_scales, down_scales, *__):
    up, down = _scaled(_packed(up), up_scales), _scaled(_packed(down), down_scales)
    _mix(output, inputs, up, down, shares, chosen)


def register():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.platforms import PlatformEnum

    def choose(library, choices):
        kernel = next(
            each for each in choices[PlatformEnum.CUDA] if each.__name__.startswith(library)
        )
        kernel.is_supported = kernel.can_implement = classmethod(lambda *_: (True, None))
        choices[PlatformEnum.CPU] = [kernel]
        return sys.modules[kernel.__module__]

    choose("Cutlass", linear._POSSIBLE_FP8_KERNELS)
    torch.ops._C.cutlass_scaled_mm = _cutlass
    choose("DeepGemm", linear._POSSIBLE_FP8_BLOCK_KERNELS).fp8_gemm_nt = _deep_gemm

    cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
    torch.ops._C.prepack_moe_weight = lambda weight, packed, _: packed.copy_(_packed(weight))
    torch.ops._C.convert_weight_packed = _packed
    torch.ops._C.cpu_fused_moe = _experts
    torch.ops._C.fused_experts_cpu = _fp8_experts
