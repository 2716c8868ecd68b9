"""Compares what we read from a file with what another package does."""

import pytest
import torch
from safetensors.torch import load_file

from fourge.checkpoints import open_checkpoint

BF16_ROUNDING = 2**-7  # of a scale, and then of the product


def assert_same_bytes(ours, theirs):
    assert torch.equal(ours.view(torch.uint8).flatten(), theirs.contiguous().view(torch.uint8).flatten())


def assert_values(q, theirs, rtol=1e-6):
    torch.testing.assert_close(q.dequantize(), theirs.float(), rtol=rtol, atol=0)


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_compressors_agree(folder, count):
    """The compressed-tensors package and we read the same from a folder."""
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationConfig

    raw, checkpoint = stored_tensors(folder), open_checkpoint(folder)
    assert (checkpoint.dialect, checkpoint.suspects) == ("compressed-tensors", [])
    groups = QuantizationConfig.model_validate(checkpoint.config["quantization_config"]).config_groups
    by_target = {target: scheme for scheme in groups.values() for target in scheme.targets}
    quantized = [entry for entry in checkpoint.entries.values() if entry.format]
    assert len(quantized) == count
    for entry in quantized:
        q, module = entry.read().value, entry.name.removesuffix(".weight")
        scheme = by_target.get(module) or by_target["Linear"]
        parts = {key[len(module) + 1 :]: tensor for key, tensor in raw.items() if key.startswith(entry.name)}
        assert_same_bytes(q.codes, parts.get("weight_packed", parts.get("weight")))
        if q.block:
            assert_same_bytes(q.linear_scales(), parts["weight_scale"])
        compressor = compressors.BaseCompressor.get_value_from_registry(scheme.format)
        assert_values(q, compressor.decompress(parts, scheme)["weight"], BF16_ROUNDING)
