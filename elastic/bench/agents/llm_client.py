"""A client for OpenAI-compatible servers, which retries, and adapts to the options they refuse."""

import logging
import multiprocessing.pool
import os
import re
import time
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import urlsplit

Completion: TypeAlias = tuple[str, int, int]
"""A reply's text, its input tokens and its output tokens."""

KEY_VARIABLE = "ELASTIC_LLM_API_KEY"
ERROR_PREFIX = "\0"
"""Begins the text of a completion that describes an error, in place of a reply."""
REPLY_TOKENS = 96

_REASONING_TOKENS = 4096  # for a model that refuses max_tokens, or whose reply was cut off
_MIN_TOKENS = 16  # no valid reply is shorter
# How long one question waits, by status: long for a busy server, briefly for a failing one.
_MAX_WAIT_S = {429: 300.0, 503: 300.0, 500: 8.0, 502: 8.0, 504: 8.0}
_ANNOUNCED_WAIT_S = 10.0
_BAD_REQUEST = (400, 422)
_UNKNOWN_OPTION = re.compile(
    r"unsupported (param|arg|field)|not supported|unrecognized|unknown|instead|deprecated|extra ",
    re.I,
)
_MAX_ERROR_CHARS = 300
_LOG = logging.getLogger("elastic")


class ChatClient:
    """Asks one model for chat completions. The API key never appears in what it returns."""

    def __init__(self, url: str | None, model: str | None, timeout_s: float) -> None:
        self._url, self._model, self._timeout_s = url, model, timeout_s
        self._key = os.environ.get(KEY_VARIABLE, "")
        self._openai: Any = None
        self._refused_options: set[str] = set()
        self._cap_option = "max_tokens"
        self._reply_tokens = REPLY_TOKENS

    def complete(
        self, messages: list[dict[str, str]], schema: object, max_input: int, max_output: int
    ) -> Completion:
        """Ask for a reply that fits a JSON schema. A failure comes back as an error's text.

        Every request caps its reply's tokens at `max_output` or fewer, since the budget rests on
        that. Tokens that the server does not count are charged at `max_input` and at that cap.
        """
        import openai

        waited_s = 0.0
        while True:
            cap = min(self._reply_tokens, max_output)
            options = self._options(schema, cap)
            try:
                return self._read(self._request(messages, options), max_input, cap)
            except (multiprocessing.TimeoutError, openai.APITimeoutError):
                self._openai.close()  # which also ends the abandoned request
                self._openai = None
                return f"{ERROR_PREFIX}no answer in time", max_input, cap  # it may be billed
            except openai.APIStatusError as error:
                status, body = error.status_code, str(error.body)
                if status in _BAD_REQUEST:
                    if self._adapt_options(body, options):
                        continue
                    if re.search(r"max_\w*tokens", body) and cap // 2 >= _MIN_TOKENS:
                        max_output = cap // 2  # too large, perhaps only beside this prompt
                        continue
                wait_s = _backoff_s(error.response.headers.get("retry-after"), waited_s)
                if "insufficient_quota" in body or waited_s + wait_s > _MAX_WAIT_S.get(status, 0):
                    return self._error(f"{type(error).__name__} {status}", error.body)
                if wait_s >= _ANNOUNCED_WAIT_S:
                    _LOG.warning("The model is busy. Waiting %.0f s.", wait_s)
                time.sleep(wait_s)
                waited_s += wait_s
            except Exception as error:
                return self._error(type(error).__name__, error.__cause__ or error)

    def _request(self, messages: list[dict[str, str]], options: dict[str, Any]) -> Any:
        """Send one request, in a thread so that the wait for the whole reply can time out.

        The OpenAI client's own timeout is for each read, so a trickle would never meet it.
        """
        self._openai = self._openai or self._connect()
        request = {"model": self._model, "messages": messages, **options}
        with multiprocessing.pool.ThreadPool(1) as pool:
            pending = pool.apply_async(self._openai.chat.completions.create, kwds=request)
            return pending.get(self._timeout_s)

    def _connect(self) -> Any:
        """Make the OpenAI client. It reads the OPENAI_ variables, so only OpenAI may get those."""
        import openai

        hidden = {}
        if urlsplit(self._url or "").hostname != "api.openai.com":
            names = [name for name in os.environ if name.startswith("OPENAI_")]
            hidden = {name: os.environ.pop(name) for name in names}
        try:
            key, timeout_s = self._key or "none", self._timeout_s
            return openai.OpenAI(base_url=self._url, api_key=key, timeout=timeout_s, max_retries=0)
        finally:
            os.environ.update(hidden)

    def _options(self, schema: object, cap: int) -> dict[str, Any]:
        json_schema = {"name": "action", "strict": True, "schema": schema}
        response_format = {"type": "json_schema", "json_schema": json_schema}
        options = {self._cap_option: cap, "temperature": 0, "response_format": response_format}
        return {name: value for name, value in options.items() if name not in self._refused_options}

    def _adapt_options(self, body: str, options: dict[str, Any]) -> bool:
        """Replace or drop the options that an error's body names. False if it names none."""
        if (
            self._cap_option == "max_tokens"
            and "max_tokens" in body
            and _UNKNOWN_OPTION.search(body)
        ):
            self._cap_option, self._reply_tokens = "max_completion_tokens", _REASONING_TOKENS
            return True
        body = body.replace("json_schema", "response_format")
        named = {name for name in options if name in body and name != self._cap_option}
        self._refused_options |= named
        return bool(named)

    def _read(self, response: Any, max_input: int, cap: int) -> Completion:
        if not getattr(response, "choices", None):  # some gateways give their errors as a success
            return self._error("no reply", getattr(response, "error", None) or response)
        sent = getattr(response.usage, "prompt_tokens", None)
        received = getattr(response.usage, "completion_tokens", None)
        tokens = (
            max_input if sent is None else int(sent),
            cap if received is None else int(received),
        )
        choice = response.choices[0]
        if choice.finish_reason == "length":
            self._reply_tokens = _REASONING_TOKENS
            return f"{ERROR_PREFIX}a reply that was cut off at {cap:,} tokens", *tokens
        return self._redact(str(choice.message.content or "")), *tokens

    def _error(self, kind: str, detail: object) -> Completion:
        if isinstance(detail, dict):
            detail = detail.get("message") or detail
        message = " ".join(self._redact(str(detail or "")).split())[:_MAX_ERROR_CHARS]
        return ERROR_PREFIX + (f"{kind} ({message})" if message else kind), 0, 0

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _backoff_s(retry_after: str | None, waited_s: float) -> float:
    """How long to wait before a retry: as the server asks, or else as long again as so far."""
    with suppress(ValueError):
        return max(0.1, waited_s / 4, float(retry_after or ""))
    return max(1.0, waited_s)
