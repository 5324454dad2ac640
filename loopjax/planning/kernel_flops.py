"""The FLOPs of one instruction of a compiled program."""

import math
import re

from loopjax.model.jaxpr_flops import CUDNN_MATMULS, within_window
from loopjax.parallel.hlo import Instruction, arrays_of, numbers

_SCORES = re.compile(r'"intermediate_tensor_shape":.*?"dimensions": ?\[(.*?)\]')
_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=\{|ensions": ?\[)([^\]}]*)')


def is_matmul(each: Instruction) -> bool:
    return each.operation == "dot" or 'custom_call_target="__cublas' in each.rest


def is_cudnn_attention(each: Instruction) -> bool:
    return 'custom_call_target="__cudnn$fmha' in each.rest


def flops_of(each: Instruction) -> float:
    """Of a matmul, a convolution or cuDNN's attention. NaN if it is not printed as is known."""
    if each.operation == "convolution" or 'custom_call_target="__cudnn$conv' in each.rest:
        return _convolution_flops(each)
    is_attention = is_cudnn_attention(each)
    if not (is_attention or is_matmul(each)):
        return 0
    if not (found := (_SCORES if is_attention else _CONTRACTED).search(each.rest)):
        return math.nan
    first = _shape(each.operand_types[0])
    if is_attention:
        way = "bwd" if re.search(r"fmha\w*Backward", each.rest) else "fwd"
        matmuls = CUDNN_MATMULS[f"dot_product_attention_{way}"]
        half: float = matmuls * math.prod(numbers(found[1])) * first[-1]
        if window := re.search(r'"sliding_window_length": ?"?([1-9]\d*)', each.rest):
            half *= within_window(int(window[1]), numbers(found[1])[-1])
        # With no mask, no type of mask is printed.
        return half if re.search(r'"mask_type": ?"\w*CAUSAL', each.rest) else 2 * half
    terms = math.prod(first[axis] for axis in numbers(found[1]))
    return 2 * math.prod(_shape(each.result)) * terms


def _convolution_flops(each: Instruction) -> float:
    """A TPU's matmuls are convolutions too, whose batch axes are dilated or padded windows."""
    if not (labels := re.search(r"dim_labels=(\w+)_(\w+)->", each.rest)):
        return math.nan
    image, kernel, output = map(_shape, (*each.operand_types[:2], each.result))
    # cuDNN's gradients are labelled as the convolution that they are the gradients of.
    if "convBackwardInput" in each.rest:
        image, output = output, image
    elif "convBackwardFilter" in each.rest:
        kernel, output = output, kernel
    image_sizes = dict(zip(labels[1], image, strict=True))
    kernel_sizes = dict(zip(labels[2], kernel, strict=True))
    dilated = re.search(r"lhs_dilate=([\dx]+)", each.rest)
    dilations = numbers(dilated[1]) if dilated else [1] * (len(kernel) - 2)
    taps = (
        min(kernel_sizes[str(axis)] / dilation, image_sizes[str(axis)])
        for axis, dilation in enumerate(dilations)
    )
    return 2 * math.prod(output) * kernel_sizes["i"] * math.prod(taps)


def _shape(kind: str) -> tuple[int, ...]:
    return arrays_of(kind)[0][1]
