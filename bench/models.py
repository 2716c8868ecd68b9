"""Whole layers of real models in w4a8, beside the same layers in bf16. The method is in docs/models.md.

Without a case it runs them all, in processes that compile together and then take turns on the device.
"""

import argparse
import contextlib
import copy
import fcntl
import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fourge
from fourge.bench.timing import Method, make_timer, median_seconds

OURS = "w4a8"
LAYERS = 4
PROMPT_TOKENS = 4096
CONTEXT, CACHE_LENGTH = 200, 256
NEW_TOKENS = 32
# Rounding to 8 bits costs each product 4%, and now and then a router's choice. A fault costs 100%.
LARGEST_ERROR = 0.3

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
QWEN = {
    "hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, "vocab_size": 151936,
    "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
}  # fmt: skip
HEADS = {"num_attention_heads": 32, "head_dim": 128}
TINY = {
    "hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 64, "vocab_size": 256,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "num_experts": 16,
}  # fmt: skip


@dataclass
class Contest:
    calls: dict[str, Callable[[], Tensor]]
    """Ours, and then the peers."""
    start: Tensor | float = 0.0
    """The residual stream's input. Errors are measured on what the layers add to it."""
    graph: bool = True
    steps: int = 1


@dataclass(frozen=True)
class Setting:
    tiny: bool
    backend: str

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, fullgraph=True, dynamic=False, backend=self.backend)


def quantized_twin(plain: nn.Module) -> nn.Module:
    """Also gives `plain` the quantized values, so that the two differ only in their arithmetic."""
    model = copy.deepcopy(plain)
    with torch.device("cpu"):  # as in a program that sets no default device
        fourge.convert(model, precision=OURS)
    for name, layer in model.named_modules():
        if isinstance(layer, fourge.nn.Linear):
            plain.get_submodule(name).weight.copy_(layer.weight)
        elif isinstance(layer, fourge.nn.Experts):
            plain.get_parameter(f"{name}.gate_up_proj").copy_(layer.gate_up.weight)
            plain.get_parameter(f"{name}.down_proj").copy_(layer.down.weight)
    return model


def language_model(family: str, setting: Setting, attention: str = "sdpa") -> Any:
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Once compiled, "sdpa" always builds a mask, and so loses the causal kernels. This name has none.
    transformers.AttentionInterface.register("causal", sdpa_attention_forward)
    sizes = (LLAMA if family == "Llama" else QWEN) | HEADS
    if setting.tiny:
        sizes = {name: TINY.get(name, size) for name, size in sizes.items()}
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=1 if setting.tiny else LAYERS, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation=attention
    )
    return model.eval()


def layers_only(model: Any) -> Any:
    model.model.embed_tokens = model.model.norm = nn.Identity()
    return model.model


def contenders(
    plain: Any, make_call: Callable[[Any], Callable[[], Tensor]], experts: list[str]
) -> dict[str, Any]:
    def with_experts(name: str, call: Callable[[], Tensor]) -> Tensor:
        plain.config._experts_implementation = name
        return call()

    calls = {OURS: make_call(quantized_twin(plain))}
    if not hasattr(plain.config, "num_experts"):
        return calls | {"bf16": make_call(plain)}
    return calls | {f"bf16 {name}": partial(with_experts, name, make_call(plain)) for name in experts}


def prompt(family: str, setting: Setting) -> Contest:
    plain = layers_only(language_model(family, setting, "causal"))
    x = torch.randn(1, 64 if setting.tiny else PROMPT_TOKENS, plain.config.hidden_size, dtype=torch.bfloat16)

    def make_call(model: Any) -> Callable[[], Tensor]:
        return partial(
            setting.compiled(lambda x: model(inputs_embeds=x, use_cache=False).last_hidden_state), x
        )

    # batched_mm would copy an expert for every token.
    return Contest(contenders(plain, make_call, ["grouped_mm"]), x)


def decode(family: str, setting: Setting) -> Contest:
    from transformers import StaticCache

    plain = layers_only(language_model(family, setting))
    config = plain.config
    x, position = torch.randn(1, 1, config.hidden_size, dtype=torch.bfloat16), torch.tensor([[CONTEXT]])
    past = torch.randn(2, 1, config.num_key_value_heads, CONTEXT, config.head_dim, dtype=torch.bfloat16)
    argument = "cache" if "cache" in inspect.signature(plain.forward).parameters else "past_key_values"

    def make_call(model: Any) -> Callable[[], Tensor]:
        cache = StaticCache(config, max_cache_len=CACHE_LENGTH)
        for layer in range(config.num_hidden_layers):
            cache.update(*past, layer)
        lengths = [layer.cumulative_length for layer in cache.layers]

        @setting.compiled
        def step(x: Tensor, position: Tensor) -> Any:
            return model(inputs_embeds=x, position_ids=position, use_cache=True, **{argument: cache})[0]

        def call() -> Any:
            result = step(x, position)
            torch._foreach_sub_(lengths, 1)  # so that every replay decodes the same token
            return result

        return call

    return Contest(contenders(plain, make_call, ["grouped_mm", "batched_mm"]), x)


def generate(setting: Setting) -> Contest:
    plain = language_model("Llama", setting)
    tokens = torch.randint(plain.config.vocab_size, (1, 32))
    options = {
        "max_new_tokens": NEW_TOKENS,
        "min_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "pad_token_id": 0,
    }

    def first_logits(model: Any) -> Any:
        """After a near tie the two texts part, so later tokens cannot be compared."""
        mask = torch.ones_like(tokens)
        return model.generate(
            tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
        ).logits[0]

    return Contest(
        contenders(plain, lambda model: partial(first_logits, model), []), graph=False, steps=NEW_TOKENS
    )


def flux(setting: Setting) -> Contest:
    from diffusers import FluxTransformer2DModel

    heads, text, side = (1, 8, 4) if setting.tiny else (24, 512, 64)
    # FLUX.1 has twice as many single blocks as double ones.
    singles = 1 if setting.tiny else LAYERS - 1
    plain = FluxTransformer2DModel(num_layers=1, num_single_layers=singles, num_attention_heads=heads)
    nn.Module.to(plain.eval(), torch.bfloat16)
    x = torch.randn(1, text + side**2, 128 * heads, dtype=torch.bfloat16)
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2)
    rotation = plain.pos_embed(torch.cat([torch.zeros(text, 3), places]))
    inputs = x[:, :text].clone(), x[:, text:].clone(), 4 * torch.randn(1, 128 * heads, dtype=torch.bfloat16)

    def make_call(model: Any) -> Callable[[], Tensor]:
        @setting.compiled
        def blocks(words: Tensor, image: Tensor, time: Tensor) -> Tensor:
            for block in (*model.transformer_blocks, *model.single_transformer_blocks):
                words, image = block(image, words, time, rotation)
            return torch.cat([words, image], 1)

        return partial(blocks, *inputs)

    return Contest(contenders(plain, make_call, []), x)


CASES: dict[str, Callable[[Setting], Contest]] = {
    "llama-decode": partial(decode, "Llama"),
    "llama-prompt": partial(prompt, "Llama"),
    "qwen-decode": partial(decode, "Qwen3Moe"),
    "qwen-prompt": partial(prompt, "Qwen3Moe"),
    "flux": flux,
    "generate": generate,
}


@contextlib.contextmanager
def holding(mode: int) -> Iterator[None]:
    """Processes prepare under a shared lock, and measure under an exclusive one."""
    with Path(tempfile.gettempdir(), f"fourge-bench-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, mode)
        yield


def profile(call: Callable[[], Tensor], device: torch.device, steps: int) -> list[str]:
    on_gpu, repeats = device.type == "cuda", 3
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as trace:
        for _ in range(repeats):
            call()
        torch.get_device_module(device).synchronize()
    times = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in trace.key_averages()
    ]
    calls = repeats * steps
    return [
        f"    {time / calls:9.1f} us {count / calls:4.0f} x {name.replace('fourge::cuda::', '')[:90]}"
        for time, count, name in sorted(times, reverse=True)[:16]
        if time
    ]


def attempted(case: str, steps: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    """A peer that cannot run on this machine is left out."""
    results = {}
    for name, step in steps.items():
        try:
            results[name] = step()
        except Exception as error:
            if name == OURS:
                raise
            print(f"{case}: {name} failed: {str(error)[:300]}", flush=True)
    return results


@torch.no_grad()
def run(case: str, setting: Setting, device: torch.device, profiled: str | None) -> bool:
    """Returns whether our result is right."""
    with holding(fcntl.LOCK_SH):
        torch.manual_seed(0)
        with device:
            contest = CASES[case](setting)
        calls = {name: contest.calls[name] for name in attempted(case, contest.calls)}
    method = Method(
        graph=contest.graph and device.type == "cuda", rounds=7 if contest.graph else 21, turn_seconds=0.01
    )
    with holding(fcntl.LOCK_EX):
        timers = attempted(
            case, {name: partial(make_timer, [call], device, method) for name, call in calls.items()}
        )
        seconds = median_seconds(timers, method)
        peer = min(seconds.keys() - {OURS}, key=seconds.__getitem__)
        ours, theirs = (timers[name].result().float() - contest.start for name in (OURS, peer))
        error = float((ours - theirs).norm() / theirs.norm())
        times = ", ".join(f"{name} {time / contest.steps * 1e6:.0f} us" for name, time in seconds.items())
        verdict = f"{seconds[peer] / seconds[OURS]:.2f}x" if error <= LARGEST_ERROR else "WRONG"
        print(f"{case}: {verdict} ({times}; error {error:.1%})", flush=True)
        for name in {None: [], "ours": [OURS], "both": [OURS, peer]}[profiled]:
            print(f"  {name}", *profile(calls[name], device, contest.steps), sep="\n", flush=True)
    return error <= LARGEST_ERROR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="may be repeated; by default all")
    parser.add_argument("--tiny", action="store_true", help="one small layer, to try the program out")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--profile", choices=["ours", "both"], help="lists the slowest kernels")
    given = parser.parse_args()
    cases = given.case or list(CASES)
    if len(cases) == 1:
        sys.exit(
            not run(cases[0], Setting(given.tiny, given.backend), torch.device(given.device), given.profile)
        )
    options = ["--device", given.device, "--backend", given.backend, *["--tiny"] * given.tiny]
    options += ["--profile", given.profile] if given.profile else []
    workers = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(1, (os.cpu_count() or 1) // len(cases)))}
    command = [sys.executable, __file__, *options, "--case"]
    processes = [subprocess.Popen([*command, case], env=workers | dict(os.environ)) for case in cases]
    sys.exit(max(abs(process.wait()) for process in processes))


if __name__ == "__main__":
    main()
