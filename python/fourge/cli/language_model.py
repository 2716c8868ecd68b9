"""Loads and runs a transformers model. Only this file of the command line needs that package."""

import logging
import os
import re
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fourge.cli.errors import CommandError, reported

CHAT_PROMPT = "Give me three tips for sleeping well."
TEXT_PROMPT = "The most surprising thing about the deep ocean is"
REPETITION_PENALTY = 1.15  # small models soon go round in circles without one
SMALLEST_TEMPERATURE = 1e-6  # below it sampling is as good as greedy, and dividing by it may overflow

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey, and those that it cannot show."""
    text = _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _pretrained(loader: Any, name: str, **options: Any) -> Any:
    source = "as a folder" if os.path.isdir(name) else "as a name on the Hugging Face hub (it is no folder)"
    # The hub, the file formats and the models each raise exceptions of their own.
    with reported(Exception, context=f"cannot load {name!r} {source}"):
        return loader.from_pretrained(name, trust_remote_code=False, **options)


def find(name: str) -> tuple[Any, Any]:
    """A model's configuration and tokenizer, which are small, so that a mistake shows at once."""
    transformers.logging.set_verbosity_error()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return _pretrained(transformers.AutoConfig, name), _pretrained(transformers.AutoTokenizer, name)


def load(name: str) -> Any:
    model, found = _pretrained(
        transformers.AutoModelForCausalLM, name, dtype="auto", output_loading_info=True
    )
    if found["missing_keys"]:  # transformers would run with random numbers in their place
        raise CommandError(f"cannot load {name!r}: it has no tensor {min(found['missing_keys'])}")
    return model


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
