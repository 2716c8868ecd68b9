"""Calls fourge_moe through ctypes, so that a test can supply the workspace."""

import ctypes
from ctypes import Structure, byref, c_char, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p

import torch

from fourge._library import device_number, native
from samples import PRECISIONS

BF16, FP32, NVFP4 = 1, 3, 4
PER_BATCH = 1


def structure(**fields):
    return type("Structure", (Structure,), {"_fields_": list(fields.items())})


Context = structure(
    device=c_int32,
    threads=c_int32,
    stream=c_void_p,
    workspace=c_void_p,
    workspace_bytes=c_size_t,
    pool=c_void_p,
)
Tensor = structure(
    type=c_int32, block=c_int32, sizes=c_int64 * 3, data=c_void_p, strides=c_int64 * 3, scales=c_void_p,
    global_scale=c_void_p, global_scope=c_int32,
)  # fmt: skip
Experts = structure(w=Tensor, bias=Tensor, input_scale=c_void_p, input_scope=c_int32)
Routing = structure(weights=Tensor, ids=c_void_p, id_bytes=c_int32)
Args = structure(
    x=Tensor, up=Experts, down=Experts, routing=Routing, out=Tensor, residual=Tensor, activation=c_int32,
    gate_layout=c_int32 * 3, gate_terms=c_float * 3, precision=c_int32, weights_on_input=c_int32,
    expert_counts=c_void_p, config=c_char_p,
)  # fmt: skip
Plan = structure(workspace_bytes=c_size_t, kernel=c_char * 32)

defaults = ctypes.CFUNCTYPE(Args)(("fourge_moe_defaults", native))
last_error = ctypes.CFUNCTYPE(c_char_p)(("fourge_last_error", native))


def matrix(tensor):
    kind = {torch.bfloat16: BF16, torch.float32: FP32}[tensor.dtype]
    return Tensor(kind, 0, (1, *tensor.shape), tensor.data_ptr(), (0, *tensor.stride()))


def stack(q):
    _, rows, columns = q.shape
    assert (q.format, q.global_scale.dim()) == ("nvfp4", 1)
    scales = q.scales.data_ptr(), q.global_scale.data_ptr(), PER_BATCH
    return Tensor(NVFP4, 16, tuple(q.shape), q.codes.data_ptr(), (rows * columns, columns, 1), *scales)


class MoeCall:
    """SwiGLU experts in NVFP4. It keeps no tensor alive."""

    def __init__(self, x, gate_up, down, expert_ids, expert_weights, precision, out, expert_counts, config):
        self.device, self.args = x.device, defaults()
        self.args.x, self.args.out = matrix(x), matrix(out)
        self.args.up.w, self.args.down.w = stack(gate_up), stack(down)
        self.args.routing = Routing(matrix(expert_weights), expert_ids.data_ptr(), expert_ids.element_size())
        self.args.precision = PRECISIONS.index(precision)
        self.args.expert_counts = expert_counts.data_ptr()
        self.args.config = config and config.encode()

    def workspace_bytes(self):
        context, plan = Context(device_number(self.device)), Plan()
        assert native.fourge_moe_plan(byref(context), byref(self.args), byref(plan)) == 0, last_error()
        return plan.workspace_bytes

    def run(self, workspace):
        stream = torch.cuda.current_stream().cuda_stream if workspace.is_cuda else None
        context = Context(device_number(self.device), 0, stream, workspace.data_ptr(), len(workspace))
        assert native.fourge_moe(byref(context), byref(self.args)) == 0, last_error()
