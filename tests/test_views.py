"""Which tensors the operators read in place, and that those they must copy still work."""

import dataclasses

import torch
from torch.utils import _pytree as pytree

import fourge
import samples
from samples import gaussian, weights


def at_odd_address(tensor):
    """As a memory-mapped safetensors file with a header of odd length gives it."""
    memory = bytearray(tensor.nbytes + 1)
    moved = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)
    assert moved.data_ptr() % 2 == 1
    return moved


def test_tensors_that_are_not_aligned_to_their_elements():
    def operations(x, w, vector, scale):
        q = fourge.quantize(w, global_scale=scale)
        adopted = fourge.QTensor.from_parts(q.codes, q.linear_scales(), scale)
        rounded = fourge.quantize(x, "w4a8")
        return [
            q,
            adopted.dequantize(),
            fourge.linear(x, w, vector, residual=x, residual_gate=vector, smooth=vector),
            fourge.linear(x, adopted, precision="w4a4", input_scale=scale, out_format="fp8", out_scale=scale),
            fourge.linear(dataclasses.replace(rounded, codes=at_odd_address(rounded.codes)), q),
            fourge.gated_linear(x, w, vector),
            fourge.layer_norm(x, vector, vector, scale=x, shift_table=vector, residual=x),
        ]

    inputs = gaussian("cpu", 2, 5, 64), gaussian("cpu", 64, 64, dtype=torch.float32), gaussian("cpu", 64)
    inputs = *inputs, torch.tensor(0.01)
    found, expected = operations(*map(at_odd_address, inputs)), operations(*inputs)
    torch.testing.assert_close(pytree.tree_leaves(found), pytree.tree_leaves(expected), rtol=0, atol=0)
    x = inputs[0]
    assert torch.equal(fourge.rms_norm(x, out=at_odd_address(x)), fourge.rms_norm(x))


def test_broadcasting_copies_nothing():
    x, w = gaussian("cpu", 3, 23, 64), weights("cpu", 64, 64)
    terms = samples.broadcasts("cpu", 3, 23, 64)

    def copies(terms):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for term in terms:
                fourge.layer_norm(x, scale=term, shift=term)
                fourge.linear(x, w, residual=x, residual_gate=term)
        return sum(event.name == "aten::copy_" for event in profile.events())

    odd = at_odd_address(terms["per sample"])
    assert copies(terms.values()) == 0
    assert copies([odd]) == 3
