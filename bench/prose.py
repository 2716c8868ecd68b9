"""A real model and real text, for the accuracy scripts."""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

# Chapters of The Python Language Reference (Python Software Foundation, PSF License), which every Python
# installs for help(). These are the ones that are mostly sentences.
CHAPTERS = ("objects", "execmodel", "types")


def python_reference() -> str:
    paragraphs = (paragraph for chapter in CHAPTERS for paragraph in re.split(r"\n\s*\n", topics[chapter]))
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, instead of the Python Language Reference")


def load(arguments: argparse.Namespace, dtype: torch.dtype, count: int) -> tuple[Any, torch.Tensor]:
    """The model, and the text's first `count` tokens."""
    import transformers  # checking saved layers must work without it

    transformers.logging.set_verbosity_error()
    text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else python_reference()
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(text)[:count]
    if len(tokens) < 2:
        raise SystemExit("the text needs at least two tokens")
    return transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype), torch.tensor(
        tokens
    )
