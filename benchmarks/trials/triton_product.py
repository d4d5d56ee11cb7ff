"""An elementwise product in Triton, which only a CUDA build of torch brings along."""

import triton
import triton.language as tl

BLOCK = 256


@triton.jit
def _product(left, right, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    values = tl.load(left + places, mask=inside) * tl.load(right + places, mask=inside)
    tl.store(out + places, values, mask=inside)


def multiply(left, right, out):
    _product[(triton.cdiv(out.numel(), BLOCK),)](left, right, out, out.numel(), BLOCK=BLOCK)
