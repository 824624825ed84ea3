"""How a model is reached and paid for, and the file of its recorded replies."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from elastic.common.errors import InputError
from elastic.common.files import StrPath, atomic_writer, open_text

KEY_VARIABLE = "ELASTIC_LLM_API_KEY"
FAULT = "\0"
"""Begins the text of a reply that never came."""


class Reply(NamedTuple):
    key: str
    """Of the run and the prompt. It begins with the prompt's version, if that is not the first."""
    text: str
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class LlmSettings:
    """The key is not here: each process reads it from ELASTIC_LLM_API_KEY, so nothing stores it."""

    url: str | None = None
    model: str | None = None
    every_s: float = 300.0
    """Of simulated time between questions. In between, the size is held."""
    timeout_s: float = 30.0
    budget: float = 1.0
    """For all runs together, probes included. Each gets an equal share."""
    price_per_million: tuple[float, float] = (1.0, 4.0)
    """Of input tokens, and of output tokens."""
    replies: Sequence[Reply] | None = field(default=None, repr=False)
    """Recorded ones, to use in place of an endpoint."""

    def __post_init__(self) -> None:
        if (self.replies is None) != bool(self.url) or (self.url and not self.model):
            raise InputError("Give --llm-url with --llm-model, or else --llm-replay.")
        if self.url and not re.fullmatch(r"https?://[^@\s?]+", self.url):
            raise InputError(
                "--llm-url must be like http://localhost:8000/v1, and hold no key: "
                f"put that in {KEY_VARIABLE}."
            )
        amounts = self.every_s, self.timeout_s, self.budget, *self.price_per_million
        if len(amounts) != 5 or not all(0 <= amount < math.inf for amount in amounts):
            raise InputError("The --llm options take numbers of 0 or more, and --llm-price two.")

    def price(self, input_tokens: float, output_tokens: float) -> float:
        each_in, each_out = self.price_per_million
        return (each_in * input_tokens + each_out * output_tokens) / 1e6


def write_replies(replies: Sequence[Reply], path: StrPath) -> None:
    with atomic_writer(Path(path)) as stream:
        stream.writelines(json.dumps(reply._asdict()) + "\n" for reply in replies)


def read_replies(path: StrPath) -> list[Reply]:
    with open_text(Path(path)) as stream:
        try:
            rows = [Reply(**json.loads(line)) for line in stream if line.strip()]
            return [
                Reply(str(key), str(text), int(sent), int(got)) for key, text, sent, got in rows
            ]
        except (ValueError, TypeError):
            raise InputError(f"{path}: not replies from --llm-record. Record them again.") from None
