"""Runs `linear` on one kernel of one device, and knows what that kernel must refuse."""

import dataclasses

import pytest
import torch

import fourge
from bounds import Expected, error_before_rounding, limits
from samples import dirty_memory


def describe(value):
    if isinstance(value, fourge.QTensor):
        return f"{value.format}/{value.block}{list(value.shape)}"
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)} strides {value.stride()}"
    return str(value)


@dataclasses.dataclass(frozen=True)
class Kernel:
    device: str
    config: str | None  # None is the automatic choice

    def __str__(self):
        return f"{self.device}-{self.config or 'auto'}"

    def with_splits(self, *splits):
        """This kernel, and where it can split K over thread blocks, also with these splits forced."""
        splittable = (self.config or "").startswith("wgmma")
        return [self, *(Kernel(self.device, f"{self.config}:{split}") for split in splits if splittable)]

    def refuses(self, x, w, precision):
        if not (self.config or "").startswith(("few", "wgmma")) or 0 in (*x.shape[:-1], *w.shape[:-1]):
            return False
        k = w.shape[-1]
        unaligned = w.codes.data_ptr() % 16 != 0 or w.scales.data_ptr() % 16 != 0
        fp32 = isinstance(x, torch.Tensor) and x.dtype == torch.float32
        too_precise = fp32 and precision == "w4a16" and self.config.startswith("wgmma")
        return k == 0 or k % 32 != 0 or unaligned or too_precise

    def label(self, x, w, bias=None, **options):
        arguments = {"x": x, "w": w, "bias": bias, **options}
        return f"{self} " + ", ".join(f"{name}={describe(value)}" for name, value in arguments.items())

    def linear(self, x, w, bias=None, *, precision="w4a16", **options):
        """The result. Where this kernel must refuse the call, checks that it does and returns None."""
        try:
            if not self.refuses(x, w, precision):
                # Reused memory could hold the right result of the call before.
                with dirty_memory():
                    return fourge.linear(x, w, bias, precision=precision, config=self.config, **options)
            with pytest.raises(ValueError, match=r"^linear: "):
                fourge.linear(x, w, bias, precision=precision, config=self.config, **options)
            return None
        except (Exception, pytest.fail.Exception) as error:
            label = self.label(x, w, bias, precision=precision, **options)
            raise AssertionError(f"{label}: {error}") from error

    def check(self, x, w, bias=None, *, expected=None, out_dtype=torch.float32, note="", **options):
        """Holds the result to the bounds of its precision."""
        result = self.linear(x, w, bias, out_dtype=out_dtype, **options)
        if result is not None:
            label = self.label(x, w, bias, out_dtype=out_dtype, **options)
            (expected or Expected(x, w, bias, **options)).check(result, f"{label} {note}")

    def check_values(self, x, w, values, bias=None, *, precision, **options):
        """Holds every single output to the bound for one token; `values` broadcasts."""
        result = self.linear(x, w, bias, precision=precision, **options)
        if result is None:
            return
        values = torch.as_tensor(values, dtype=torch.float64, device=self.device).expand(result.shape)
        wrong = error_before_rounding(result, values) > limits(x, precision)[1] * values.abs()
        assert not wrong.any(), (
            f"{self.label(x, w, bias, precision=precision, **options)}: {int(wrong.sum())} wrong outputs; "
            f"at {wrong.nonzero()[:6].tolist()} they are {result[wrong][:6].tolist()}, "
            f"not {values[wrong][:6].tolist()}"
        )
