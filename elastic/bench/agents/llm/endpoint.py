"""Asking an OpenAI-compatible server, of whichever dialect."""

import logging
import os
import time
from contextlib import suppress
from typing import Any

from elastic.bench.agents.llm.settings import FAULT, KEY_VARIABLE, LlmSettings
from elastic.bench.watchdog import Watchdog
from elastic.sweep.apart import HungError

REPLY_TOKENS = 96
_THINKING_TOKENS = 4096  # for a model that refuses max_tokens, or whose reply was cut off
_MOST_WAIT_S = 300.0  # for a server that is busy, on one question
_BUSY, _REFUSED = (429, 503), (400, 422)
_WORTH_TELLING_S = 10.0
_MOST_MESSAGE = 300


class Endpoint:
    def __init__(self, settings: LlmSettings) -> None:
        self._settings, self._key = settings, os.environ.get(KEY_VARIABLE, "")
        self._client: Any = None
        self._refused: set[str] = set()
        self._thinks = False

    def complete(
        self, messages: list[dict[str, str]], schema: object, most_input: int, most_output: int
    ) -> tuple[str, int, int]:
        """The text, and the tokens in and out. What is not counted is charged at its most."""
        import openai

        waited_s = 0.0
        while True:
            options = self._options(schema, most_output)
            limit = options.get("max_tokens") or options.get("max_completion_tokens", most_output)
            most = most_input, limit
            try:
                return self._read(self._ask(messages, options), most)
            except (HungError, openai.APITimeoutError):
                self._client.close()
                self._client = None
                return f"{FAULT}no answer in time", *most  # it may be billed
            except openai.APIStatusError as error:
                if error.status_code in _REFUSED and self._adapts_to(str(error.body), options):
                    continue
                wait_s = _wait_s(error.response.headers.get("retry-after"), waited_s)
                is_busy = error.status_code in _BUSY and "insufficient_quota" not in str(error.body)
                if not is_busy or waited_s + wait_s > _MOST_WAIT_S:
                    said = error.body.get("message") if isinstance(error.body, dict) else None
                    return self._fault(
                        f"{type(error).__name__} {error.status_code}", said or error.body
                    )
                if wait_s >= _WORTH_TELLING_S:
                    logging.getLogger("elastic").warning(
                        "The model is busy. Waiting %.0f s.", wait_s
                    )
                time.sleep(wait_s)
                waited_s += wait_s
            except Exception as error:
                return self._fault(type(error).__name__, error.__cause__ or error)

    def _read(self, answer: Any, most: tuple[int, int]) -> tuple[str, int, int]:
        if not getattr(answer, "choices", None):  # some gateways give their errors as a success
            said = getattr(answer, "error", None) or answer
            return self._fault(
                "no reply", said.get("message", said) if isinstance(said, dict) else said
            )
        (choice, *_), usage = answer.choices, answer.usage
        counts = (getattr(usage, name, None) for name in ("prompt_tokens", "completion_tokens"))
        sent, got = (top if n is None else int(n) for n, top in zip(counts, most, strict=True))
        if choice.finish_reason == "length":
            self._thinks = True
            return f"{FAULT}a reply that was cut off at {most[1]:,} tokens", sent, got
        return self._without_key(str(choice.message.content or "")), sent, got

    def _options(self, schema: object, most_output: int) -> dict[str, Any]:
        shape = {"name": "action", "strict": True, "schema": schema}
        options = {
            "max_tokens": min(_THINKING_TOKENS, most_output) if self._thinks else REPLY_TOKENS,
            "temperature": 0,
            "response_format": {"type": "json_schema", "json_schema": shape},
        }
        if "max_tokens" in self._refused:
            options["max_completion_tokens"] = min(_THINKING_TOKENS, most_output)
        return {name: value for name, value in options.items() if name not in self._refused}

    def _adapts_to(self, refusal: str, options: dict[str, Any]) -> bool:
        refusal = refusal.replace("json_schema", "response_format")
        named = {name for name in options if name in refusal}
        self._refused |= named
        return bool(named)

    def _ask(self, messages: list[dict[str, str]], options: dict[str, Any]) -> Any:
        """The client's own timeout is for each read, so a trickle would never meet it."""
        import openai

        settings, watchdog = self._settings, Watchdog(self._settings.timeout_s)
        self._client = self._client or openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            timeout=settings.timeout_s,
            max_retries=0,
        )
        create = self._client.chat.completions.create

        def ask() -> Any:
            with watchdog.timed():
                return create(model=settings.model, messages=messages, **options)

        return watchdog.run(ask)

    def _fault(self, kind: str, said: object) -> tuple[str, int, int]:
        message = " ".join(self._without_key(str(said or "")).split())[:_MOST_MESSAGE]
        return f"{FAULT}{kind}" + f" ({message})" * bool(message), 0, 0

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _wait_s(retry_after: str | None, waited_s: float) -> float:
    """As the server asks, or else for as long again."""
    with suppress(TypeError, ValueError):
        return max(0.1, waited_s / 4, float(retry_after or ""))
    return max(1.0, waited_s)
