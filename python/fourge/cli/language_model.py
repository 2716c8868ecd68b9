"""Loads and runs a transformers model. Only this file of the command line needs that package."""

import logging
import os
import sys
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from fourge.checkpoints.stored import json_object
from fourge.cli.errors import CommandError, reported
from fourge.cli.terminal import printable
from fourge.conversion.report import ConversionReport, weight_bytes
from fourge.integrations import from_pretrained, quantize_plain
from fourge.integrations.transformers_models import read_config
from fourge.nn import Experts, Linear

CHAT_PROMPT = "Give me three tips for sleeping well."
TEXT_PROMPT = "The most surprising thing about the deep ocean is"
REPETITION_PENALTY = 1.15  # small models soon go round in circles without one
SMALLEST_TEMPERATURE = 1e-6  # below it sampling is as good as greedy, and dividing by it may overflow


def _loading(name: str) -> AbstractContextManager[None]:
    source = "as a folder" if os.path.isdir(name) else "as a name on the Hugging Face hub (it is no folder)"
    # The hub, the file formats and the models each raise exceptions of their own.
    return reported(Exception, context=f"cannot load {name!r} {source}")


def find(name: str) -> tuple[Any, Any]:
    """A model's configuration and tokenizer, which are small, so that a mistake shows at once."""
    transformers.logging.set_verbosity_error()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with _loading(name):
        file = Path(transformers.utils.hub.cached_file(name, "config.json") or Path(name, "config.json"))
        config, _ = read_config(json_object(file.read_bytes(), file))
        return config, transformers.AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=False
        )


def _load_pickled(name: str, device: torch.device, format: str, precision: str | None) -> Any:
    """transformers reads only tensors from such files, which `from_pretrained` does not open at all."""
    kind: Any = transformers.AutoModelForCausalLM
    model, found = kind.from_pretrained(name, dtype="auto", output_loading_info=True, trust_remote_code=False)
    if found["missing_keys"]:  # transformers would run with random numbers in their place
        raise ValueError(f"it has no tensor {min(found['missing_keys'])}")
    quantize_plain(model, name, format, precision)
    return model.to(device)


def load(name: str, device: torch.device, format: str, precision: str | None) -> Any:
    kind = transformers.AutoModelForCausalLM
    with _loading(name):
        try:
            return from_pretrained(name, device=device, precision=precision, format=format, model_class=kind)
        except ValueError as error:
            if "pickled weights" not in str(error):
                raise
        return _load_pickled(name, device, format, precision)


def describe(model: Any) -> ConversionReport:
    """What converting the plain model would have reported."""
    layers = {name: part for name, part in model.named_modules() if isinstance(part, Linear | Experts)}
    weights = {part.codes: part.qweight for part in model.modules() if "codes" in part._buffers}.values()
    formats = ", ".join(sorted({weight.format for weight in weights}))
    precisions = ", ".join(sorted({layer.precision for layer in layers.values()}))
    size, plain_size = weight_bytes(model), model.dtype.itemsize
    saved = sum(weight.shape.numel() * plain_size - weight.nbytes for weight in weights)
    return ConversionReport(formats, precisions, list(layers), bytes_before=size + saved, bytes_after=size)


@dataclass(frozen=True)
class Request:
    prompt: str
    is_chat: bool
    tokens: list[int]
    max_new_tokens: int


def encode(config: Any, tokenizer: Any, prompt: str | None, max_new_tokens: int) -> Request:
    is_chat = tokenizer.chat_template is not None
    if prompt is None:
        prompt = CHAT_PROMPT if is_chat else TEXT_PROMPT
    with reported(UnicodeError, context="the prompt is not valid text"):
        prompt.encode()
    if is_chat:
        messages = [{"role": "user", "content": prompt}]
        with reported(Exception, context="the model's chat template failed"):  # a template is a program
            tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    else:
        tokens = tokenizer.encode(prompt)
    if not tokens:
        raise CommandError("the prompt is empty, or the model has no tokenizer")
    vocabulary = getattr(config.get_text_config(), "vocab_size", None) or sys.maxsize
    if max(tokens) >= vocabulary:
        raise CommandError(f"the tokenizer gave token {max(tokens)}, but the model has only {vocabulary}")
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if len(tokens) >= context:
        raise CommandError(f"the prompt has {len(tokens)} tokens, but the model's context holds {context}")
    return Request(prompt, is_chat, tokens, min(max_new_tokens, context - len(tokens)))


class _TimedPrinter(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, skip_prompt: bool) -> None:
        super().__init__(tokenizer, skip_prompt, skip_special_tokens=True)
        self._times: list[float] = []  # of the prompt, and then of each new token

    def put(self, value: torch.Tensor) -> None:
        self._times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)

    def speed(self) -> str:
        count = len(self._times) - 1
        # The first token also pays for the prompt, so it counts only when it is alone.
        times = self._times[1:] if count > 1 else self._times
        return f"{count} token{'s' * (count > 1)} at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"


def stream(model: Any, tokenizer: Any, request: Request, temperature: float) -> str:
    """Prints the text as it comes, and returns its speed in words."""
    printer = _TimedPrinter(tokenizer, skip_prompt=request.is_chat)
    tokens = torch.tensor([request.tokens], device=model.device)
    samples = temperature >= SMALLEST_TEMPERATURE
    with torch.inference_mode():
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=request.max_new_tokens,
            do_sample=samples,
            temperature=temperature if samples else None,
            repetition_penalty=REPETITION_PENALTY,
            num_beams=1,
            streamer=printer,
        )
    return printer.speed()
