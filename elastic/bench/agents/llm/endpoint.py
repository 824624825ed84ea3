"""Asking an OpenAI-compatible server, of whichever dialect."""

import logging
import os
import re
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from elastic.bench.agents.llm.settings import FAULT, KEY_VARIABLE, LlmSettings
from elastic.bench.watchdog import Watchdog
from elastic.common.sweep.isolation import TaskTimeoutError

REPLY_TOKENS = 96
_THINKING_TOKENS = 4096  # for a model that refuses max_tokens, or whose reply was cut off
_FEWEST_TOKENS = 16  # no valid reply is shorter
# How long one question waits, by status: long for a busy server, briefly for a failing one.
_MOST_WAIT_S = {429: 300.0, 503: 300.0, 500: 8.0, 502: 8.0, 504: 8.0}
_REFUSED = (400, 422)
_NAMES_THE_CAP = re.compile(r"max_\w*tokens")
_UNKNOWN_OPTION = re.compile(
    r"unsupported (param|arg|field)|not supported|unrecognized|unknown|instead|deprecated|extra ",
    re.I,
)
_OPENAI_HOST = "api.openai.com"
_WORTH_TELLING_S = 10.0
_MOST_MESSAGE = 300


class Endpoint:
    def __init__(self, settings: LlmSettings) -> None:
        self._settings, self._key = settings, os.environ.get(KEY_VARIABLE, "")
        self._client: Any = None
        self._refused: set[str] = set()
        self._cap_name = "max_tokens"
        self._thinks = False

    def complete(
        self, messages: list[dict[str, str]], schema: object, most_input: int, most_output: int
    ) -> tuple[str, int, int]:
        """The text, and the tokens in and out. What is not counted is charged at its most.

        No request goes without a cap on its reply's tokens, since the budget rests on that.
        """
        import openai

        waited_s = 0.0
        while True:
            cap = min(_THINKING_TOKENS if self._thinks else REPLY_TOKENS, most_output)
            options, most = self._options(schema, cap), (most_input, cap)
            try:
                return self._read(self._ask(messages, options), most)
            except (TaskTimeoutError, openai.APITimeoutError):
                self._client.close()
                self._client = None
                return f"{FAULT}no answer in time", *most  # it may be billed
            except openai.APIStatusError as error:
                status, refusal = error.status_code, str(error.body)
                if status in _REFUSED:
                    if self._adapts_to(refusal, options):
                        continue
                    if _NAMES_THE_CAP.search(refusal) and cap // 2 >= _FEWEST_TOKENS:
                        most_output = cap // 2  # too large, perhaps only beside this prompt
                        continue
                wait_s = _wait_s(error.response.headers.get("retry-after"), waited_s)
                if "insufficient_quota" in refusal or waited_s + wait_s > _MOST_WAIT_S.get(
                    status, 0
                ):
                    said = error.body.get("message") if isinstance(error.body, dict) else None
                    return self._fault(f"{type(error).__name__} {status}", said or error.body)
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

    def _options(self, schema: object, cap: int) -> dict[str, Any]:
        shape = {"name": "action", "strict": True, "schema": schema}
        options = {
            self._cap_name: cap,
            "temperature": 0,
            "response_format": {"type": "json_schema", "json_schema": shape},
        }
        return {name: value for name, value in options.items() if name not in self._refused}

    def _adapts_to(self, refusal: str, options: dict[str, Any]) -> bool:
        """Replace or drop the options that the server does not take. False if there are none."""
        if (
            self._cap_name == "max_tokens"
            and "max_tokens" in refusal
            and _UNKNOWN_OPTION.search(refusal)
        ):
            self._cap_name, self._thinks = "max_completion_tokens", True
            return True
        refusal = refusal.replace("json_schema", "response_format")
        named = {name for name in options if name in refusal and name != self._cap_name}
        self._refused |= named
        return bool(named)

    def _ask(self, messages: list[dict[str, str]], options: dict[str, Any]) -> Any:
        """The client's own timeout is for each read, so a trickle would never meet it."""
        settings, watchdog = self._settings, Watchdog(self._settings.timeout_s)
        self._client = self._client or _new_client(settings, self._key)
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


def _new_client(settings: LlmSettings, key: str) -> Any:
    """The client takes headers from the OPENAI_ variables, which are for OpenAI's eyes alone."""
    import openai

    hidden = {}
    if urlsplit(settings.url or "").hostname != _OPENAI_HOST:
        hidden = {
            name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")
        }
    try:
        return openai.OpenAI(
            base_url=settings.url, api_key=key or "none", timeout=settings.timeout_s, max_retries=0
        )
    finally:
        os.environ.update(hidden)


def _wait_s(retry_after: str | None, waited_s: float) -> float:
    """As the server asks, or else for as long again."""
    with suppress(TypeError, ValueError):
        return max(0.1, waited_s / 4, float(retry_after or ""))
    return max(1.0, waited_s)
