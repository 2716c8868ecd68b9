"""`fourge generate`."""

from typing import Annotated, Literal

import torch
import typer
from rich.console import Console

from fourge.cli.device import DeviceOption, select_device
from fourge.cli.errors import reported
from fourge.cli.terminal import one_line, printable


def generate(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face model's name or folder.")],
    prompt: Annotated[str | None, typer.Argument(help="A message to answer, or text to continue.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    precision: Annotated[
        Literal["w4a16", "w4a8", "w4a4"] | None,
        typer.Option(help="How activations meet the weights.", show_default="the checkpoint's, or w4a8"),
    ] = None,
    format: Annotated[
        Literal["nvfp4", "mxfp4"], typer.Option(help="For a model that is not yet quantized.")
    ] = "nvfp4",
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63, help="Seeds the sampling.")] = 0,
    device_name: DeviceOption = None,
) -> None:
    """Stream text from a language model with 4-bit weights, quantizing it if need be."""
    device = select_device(device_name)
    # Only the model's text goes to stdout, so that it can be piped.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with console.status("Starting"):
        with reported(ImportError, context="generate needs the extra: pip install 'fourge[transformers]'"):
            from fourge.cli import language_model
        config, tokenizer = language_model.find(name)
        request = language_model.encode(config, tokenizer, prompt, max_new_tokens)

    console.print(f"Loading {one_line(name)}", style="dim")
    model = language_model.load(name, device, format, precision)
    report = language_model.describe(model)
    console.print(f"Loaded {len(report.converted)} layers in {report.format}\n", style="dim")

    if request.is_chat:
        console.print(f"> {printable(request.prompt)}\n", style="bold")
    torch.manual_seed(seed)
    speed = language_model.stream(model, tokenizer, request, temperature)
    console.print(f"\n{speed} on {device}, in {report.precision}", style="green")
    console.print(report.memory_summary(), style="green")
