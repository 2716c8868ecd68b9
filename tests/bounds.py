"""The error that each precision allows, in all, for each token and for each row of weights."""

import math

import torch

import reference
from samples import is_eight_bit, is_four_bit, is_plain

# Relative error says little over fewer outputs than this.
ENOUGH = 64


def exact_operands(x, w, precision, input_scale=None):
    if precision == "w4a4" and is_four_bit(w) and isinstance(x, torch.Tensor) and x.numel():
        return reference.w4a4_activations(x, w.format, w.block, input_scale), reference.values(w)
    return reference.values(x), reference.values(w)


def limits(x, w, precision):
    """For the whole product, and for one token or row."""
    if not is_four_bit(w):
        precision = "w4a16"
    if precision == "w4a8":
        return 0.04, 0.07
    if is_eight_bit(x) or is_eight_bit(w):
        return 0.005, 0.005
    fp32 = is_plain(x, torch.float32) or is_plain(w, torch.float32)
    return (1e-3, 1e-3) if fp32 and precision == "w4a16" and x.device.type == "cuda" else (1e-4, 1e-4)


def error_before_rounding(result, exact):
    """What remains of each output's error once rounding to its type is allowed for."""
    info = torch.finfo(result.dtype)
    result = result.double()
    rounding = result.abs().clamp(min=info.smallest_normal) * info.eps / 2
    return ((result - exact).abs() - rounding).clamp(min=0).nan_to_num(math.inf, math.inf)


def ratio(error, size):
    return torch.where(error == 0, 0, error / size)


def check_tokens(result, exact, limit, label):
    """Holds each token's relative error, before the result's rounding, to `limit`."""
    assert result.shape == exact.shape, f"{label}: the result is {list(result.shape)}"
    if result.numel() == 0:
        return
    error = error_before_rounding(result, exact)
    errors = ratio(error.norm(dim=-1), exact.norm(dim=-1)).flatten()
    if not errors.max() <= limit:
        at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
        raise AssertionError(
            f"{label}: worst token {errors.max():.3g} (limit {limit}); over it: "
            f"{(~(errors <= limit)).nonzero().flatten()[:12].tolist()} of {len(errors)} tokens; "
            f"output {at} is {result[at]:.6g}, not {exact[at]:.6g}; "
            f"{int((error > limit * exact.abs().mean()).sum())} outputs are far off"
        )


def check_equal(found, expected, label):
    """Element for element, with NaN equal to NaN."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (
        f"{label}: {found.dtype}{found.shape}"
    )
    if found.element_size() == 1:
        found, expected = found.view(torch.uint8), expected.view(torch.uint8)
    wrong = (found != expected) & ~(found.isnan() & expected.isnan())
    assert not wrong.any(), (
        f"{label}: {int(wrong.sum())} of {wrong.numel()} differ; at {wrong.nonzero()[:6].tolist()} they are "
        f"{found[wrong][:6].tolist()}, not {expected[wrong][:6].tolist()}"
    )


def check_same_bytes(found, expected, label):
    """Two QTensors, down to the padding of their scales."""
    assert (found.format, found.block) == (expected.format, expected.block), f"{label}: {found}"
    for part in ("global_scale", "scales", "codes"):
        check_equal(getattr(found, part), getattr(expected, part), f"{label}: {part}")


def line_errors(error, product, typical):
    """Relative error along the last dimension.

    Short lines are measured against the typical size of an output, |x||w|/sqrt(K), over every run
    of 64 outputs: the rounding noise of a single one has no useful bound.
    """
    if error.shape[-1] >= ENOUGH:
        return ratio(error.norm(dim=-1), product.norm(dim=-1)).flatten()
    squares = ratio(error, typical).flatten() ** 2
    runs = squares.unfold(0, min(ENOUGH, len(squares)), 1).mean(dim=-1).sqrt()
    # Each line answers for the runs that start in it.
    return torch.nn.functional.pad(runs, (0, len(squares) - len(runs))).view(-1, error.shape[-1]).amax(dim=-1)


class Expected:
    """alpha * x @ w.T + bias, against which any number of results can be checked."""

    def __init__(self, x, w, bias=None, *, precision="w4a16", alpha=1.0, input_scale=None):
        tokens, rows = exact_operands(x, w, precision, input_scale)
        self.shape = (*tokens.shape[:-1], rows.shape[-2])
        if rows.dim() == 2:
            tokens = tokens.reshape(math.prod(tokens.shape[:-1]), tokens.shape[-1])
        self.product = alpha * tokens @ rows.mT
        self.exact = self.product if bias is None else self.product + bias.double().unsqueeze(-2)
        norms = tokens.norm(dim=-1)[..., None] * rows.norm(dim=-1)[..., None, :]
        self.typical = abs(alpha) * norms / math.sqrt(max(tokens.shape[-1], 1))
        self.weights = 1
        self.whole_limit, self.line_limit = limits(x, w, precision)

    def with_equal_weights(self):
        """Counts every output alike. Otherwise a few large tokens or rows would hide all the others."""
        self.weights = 1 / self.typical
        return self

    def check(self, result, label):
        assert result.shape == self.shape, f"{label}: the result is {list(result.shape)}"
        if result.numel() == 0:
            return
        result = result.reshape(self.exact.shape)
        error = error_before_rounding(result, self.exact)
        parts = [part * self.weights for part in (error, self.product, self.typical)]
        whole = ratio(parts[0].norm(), parts[1].norm())
        by_token, by_row = line_errors(*parts), line_errors(*(part.mT for part in parts))
        # One transfer, since each makes a GPU wait.
        whole, token, row = torch.stack([whole, by_token.max(), by_row.max()]).tolist()
        whole_limit = self.whole_limit if min(result.shape[-2:]) >= ENOUGH else math.inf
        assert whole <= whole_limit and max(token, row) <= self.line_limit, (  # noqa: PT018
            f"{label}: error {whole:.3g} in all (limit {whole_limit}); worst token {token:.3g} and worst "
            f"weight row {row:.3g} (limit {self.line_limit}); over it: tokens {self.over(by_token)}, "
            f"rows {self.over(by_row)}; {self.worst_output(result, error)}"
        )

    def over(self, errors):
        lines = (errors > self.line_limit).nonzero().flatten().tolist()
        return f"{lines[:12]} ({len(lines)} of {len(errors)}, the last {lines[-1:]})"

    def worst_output(self, result, error):
        at = tuple(map(int, torch.unravel_index(ratio(error, self.typical).argmax(), error.shape)))
        return (
            f"output {at} is {result[at]:.6g}, not {self.exact[at]:.6g}; "
            f"{int((~result.isfinite()).sum())} outputs are not finite"
        )
