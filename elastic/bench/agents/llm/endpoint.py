"""Asking an OpenAI-compatible server, of whichever dialect."""

import os
import time
from contextlib import suppress
from typing import Any

from elastic.bench.agents.llm.settings import FAULT, KEY_VARIABLE, LlmSettings
from elastic.bench.watchdog import HungError, Watchdog

REPLY_TOKENS = 96
_THINKING_TOKENS = 4096  # a model that refuses max_tokens counts its thinking in the limit
_MOST_WAIT_S = 300.0  # for a server that is busy, on one question
_BUSY, _REFUSED = (429, 503), (400, 422)
_MOST_MESSAGE = 300


class Endpoint:
    def __init__(self, settings: LlmSettings) -> None:
        self._settings, self._key = settings, os.environ.get(KEY_VARIABLE, "")
        self._client: Any = None
        self._refused: set[str] = set()

    def complete(
        self, messages: list[dict[str, str]], schema: object, most_input: int, most_output: int
    ) -> tuple[str, int, int]:
        """The text, and the tokens in and out. What is not counted is charged at its most."""
        import openai

        waited_s = 0.0
        while True:
            options = self._options(schema, most_output)
            most = most_input, options.get("max_completion_tokens", REPLY_TOKENS)
            try:
                answer = self._ask(messages, options)
                text, usage = str(answer.choices[0].message.content or ""), answer.usage
                used = (usage.prompt_tokens, usage.completion_tokens) if usage else most
                return self._without_key(text), int(used[0]), int(used[1])
            except (HungError, openai.APITimeoutError):
                self._client.close()
                self._client = None
                return f"{FAULT}no answer in time", *most  # it may be billed
            except openai.APIStatusError as error:
                if error.status_code in _REFUSED and self._adapts_to(str(error.body), options):
                    continue
                wait_s = _wait_s(error.response.headers.get("retry-after"), waited_s)
                if error.status_code not in _BUSY or waited_s + wait_s > _MOST_WAIT_S:
                    said = error.body.get("message") if isinstance(error.body, dict) else None
                    return self._fault(
                        f"{type(error).__name__} {error.status_code}", said or error.body
                    )
                time.sleep(wait_s)
                waited_s += wait_s
            except Exception as error:
                return self._fault(type(error).__name__, error.__cause__ or error)

    def _options(self, schema: object, most_output: int) -> dict[str, Any]:
        shape = {"name": "action", "strict": True, "schema": schema}
        options = {
            "max_tokens": REPLY_TOKENS,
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
