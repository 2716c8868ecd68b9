"""Seeded random shapes, strides, formats and options."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import fourge
import samples
from linear_kernels import Kernel
from samples import DTYPES, FORMATS, PRECISIONS, gaussian, heavy_tailed, quantized
from test_qtensor import assert_holds
from test_quantize import check_bytes

formats = st.sampled_from(list(FORMATS))
dtypes = st.sampled_from(DTYPES)


def draw_matrix(data, device, rows, columns):
    x = gaussian(device, rows, columns, dtype=data.draw(dtypes), seed=data.draw(st.integers(0, 99)))
    layouts = {"dense": x, **samples.strided_copies(x)}
    return layouts[data.draw(st.sampled_from(list(layouts)))]


def draw_columns(data, format):
    return FORMATS[format][1] * data.draw(st.integers(1, 40))


@given(data=st.data(), format=formats, precision=st.sampled_from(PRECISIONS), out_dtype=dtypes)
def test_linear(device, data, format, precision, out_dtype):
    m = data.draw(st.integers(1, 140))
    # The bound of w4a8 is statistical, so it needs a sample of 64 outputs.
    n = data.draw(st.integers(-(-64 // m) if precision == "w4a8" else 1, 280))
    k = draw_columns(data, format)
    x = draw_matrix(data, device, m, k)
    w = quantized(heavy_tailed(device, n, k), format, per_row=data.draw(st.booleans()))
    bias = gaussian(device, n, dtype=data.draw(dtypes)) if data.draw(st.booleans()) else None
    alpha = data.draw(st.sampled_from([1.0, -0.3, 17.0]))
    kernel = Kernel(device, data.draw(st.sampled_from([None, *fourge.linear_configs(device)])))
    kernel = data.draw(st.sampled_from(kernel.with_splits(1, 2, 5)))
    kernel.check(x, w, bias, precision=precision, alpha=alpha, out_dtype=out_dtype)


@given(data=st.data(), format=formats, rows=st.integers(1, 260), per_row=st.booleans())
def test_quantize(device, data, format, rows, per_row):
    x = draw_matrix(data, device, rows, draw_columns(data, format))
    scale = data.draw(st.none() | st.floats(2.0**-20, 2.0**20, width=32))
    check_bytes(x, format, scale, per_row=per_row)


@given(data=st.data(), format=formats, rows=st.integers(1, 260), per_row=st.booleans())
def test_cutting_and_joining_rows_changes_nothing(device, data, format, rows, per_row):
    q = quantized(heavy_tailed(device, rows, draw_columns(data, format)), format, per_row=per_row)
    cut = data.draw(st.integers(0, rows))
    joined = fourge.cat([q.narrow(0, 0, cut), q.narrow(0, cut, rows - cut)])
    assert_holds(joined, q.dequantize())
    assert torch.equal(joined.codes, q.codes)
