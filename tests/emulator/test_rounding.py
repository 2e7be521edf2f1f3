import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_precision_guard._emulator.rounding import ROUNDINGS, Rounding

pytestmark = pytest.mark.parametrize("rounding", ROUNDINGS)


def reference(value, rounding):
    if value == 0 or not math.isfinite(value):
        return value
    unit = 2.0 ** (max(math.frexp(value)[1], -125) - 11)
    size = math.floor(abs(value) / unit + (0.5 if rounding == "nearest" else 0)) * unit
    return math.copysign(size if size < 2.0**128 else math.inf, value)


any_bits = st.integers(0, 2**32 - 1)
near_ties = st.builds(lambda high, low: high << 13 | low, st.integers(0, 2**19 - 1), st.integers(0xFFF, 0x1001))


@given(patterns=st.lists(any_bits | near_ties, min_size=1, max_size=50))
@example(patterns=[0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0xFF800001, 0x7FC00000])  # NaNs
@example(patterns=[0x7F800000, 0xFF800000, 0x7F7FFFFF, 0xFF7FFFFF])  # infinities and the largest numbers
@example(patterns=[0, 0x80000000, 1, 0x1000, 0x007FFFFF])  # zeros and subnormals
def test_agrees_with_a_float64_reference(rounding, patterns):
    values = torch.from_numpy(np.array(patterns, dtype=np.uint32).view(np.float32))
    expected = [reference(value, rounding) for value in values.tolist()]
    assert list(map(repr, Rounding(rounding)(values).tolist())) == list(map(repr, expected))


def test_complex_numbers_are_rounded_part_by_part(rounding):
    tf32, values = Rounding(rounding), torch.randn(9, dtype=torch.complex64)
    expected = torch.complex(tf32(values.real), tf32(values.imag))
    assert torch.equal(tf32(values), expected)
    assert torch.equal(tf32(values.conj()), expected.conj())


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 1), (2, 1, 4, 5)])
def test_strides_are_kept(rounding, shape):
    values = torch.randn(shape).to(memory_format=torch.channels_last)
    assert Rounding(rounding)(values).stride() == values.stride()
