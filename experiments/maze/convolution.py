"""A 3 x 3 convolution whose gradient stays fast inside a scan on a CPU.

There XLA has a quick kernel for one layout only, so both gradients are written in that layout.
"""

import jax
from flax import nnx
from jaxtyping import Array, Float

Image = Float[Array, "batch rows columns channels"]
Kernel = Float[Array, "rows columns inputs outputs"]


def slide(x: Image, kernel: Kernel) -> Image:
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (1, 1),
        [(1, 1)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision="highest",  # Accelerators round float32 products unless told not to.
    )


def _gradients(inputs: tuple[Image, Kernel], cotangent: Image) -> tuple[Image, Kernel]:
    x, kernel = inputs
    of_kernel = slide(x.transpose(3, 1, 2, 0), cotangent.transpose(1, 2, 0, 3))
    return slide(cotangent, kernel[::-1, ::-1].swapaxes(2, 3)), of_kernel.transpose(1, 2, 0, 3)


convolve = jax.custom_vjp(slide)
convolve.defvjp(lambda x, kernel: (slide(x, kernel), (x, kernel)), _gradients)


class Conv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        # Small first weights: nothing normalises the state between iterations.
        init = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        self.kernel = nnx.Param(init(rngs.params(), (3, 3, inputs, outputs)))

    def __call__(self, x: Image) -> Image:
        return convolve(x, self.kernel[...])
