"""Reading and summing rows by an index with repeats, with the same result on every run.

Threads that add floats into one row with atomic instructions do so in any order, so the rounding
varies. torch does that in `index_add_` on CUDA, and in `index_put_` on the CPU. Each of the two
keeps a fixed order on the other device, so these functions choose by the device.
"""

from torch import Tensor


def select_rows(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`. Its backward is `index_put_`, and that of `index_select` is `index_add_`."""
    return values[index] if values.is_cuda else values.index_select(0, index)


def sum_rows(values: Tensor, index: Tensor, count: int) -> Tensor:
    """`count` rows, of which row i is the sum of the rows of `values` whose index is i."""
    sums = values.new_zeros(count, *values.shape[1:])
    if values.is_cuda:
        return sums.index_put_((index,), values, accumulate=True)
    return sums.index_add_(0, index, values)
