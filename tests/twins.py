"""What a converted model is compared with: the same model with dequantized weights."""

import copy

import torch

import fourge


def relative_error(result, expected):
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def convert_with_twin(model, format="nvfp4", precision="w4a16", **options):
    """Converts `model`, and returns the report and an unconverted copy that holds the same values."""
    twin = copy.deepcopy(model)
    report = fourge.convert(model, format=format, precision=precision, **options)
    for name in report.converted:
        layer = twin.get_submodule(name)
        weight = layer.weight.data if isinstance(layer, torch.nn.Linear) else layer.weight.data.T
        scale = model.get_submodule(name).qweight.global_scale  # some layers share one
        weight.copy_(fourge.quantize(weight.contiguous(), format, scale).dequantize())
    for name in report.experts:
        experts = twin.get_submodule(name)
        for weight in (weight.data for weight in experts.parameters() if weight.dim() == 3):
            stack = weight.mT if getattr(experts, "is_transposed", True) else weight
            stack.copy_(fourge.quantize(stack.contiguous(), format, stacked=True).dequantize())
    return report, twin


def exact_bound(device):
    """Of one w4a16 product with fp32 inputs, which a GPU may multiply as TF32."""
    return 1e-4 if torch.device(device).type == "cpu" else 1e-3
