"""A language model as the agent: its settings, prompt and budget, and its recorded replies."""

import copy
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from elastic.bench.agents import v1
from elastic.bench.agents.llm_client import ERROR_PREFIX, KEY_VARIABLE, REPLY_TOKENS, ChatClient
from elastic.bench.interface import (
    Action,
    Agent,
    AgentError,
    Observation,
    Terms,
    direction_of,
    validate_action,
)
from elastic.common.errors import InputError
from elastic.common.files import StrPath, atomic_writer, open_text

_MAX_REASON_CHARS = 300
_MAX_ERRORS_IN_A_ROW = 3


class Reply(NamedTuple):
    """One answer of a model, as it is recorded."""

    key: str
    """The prompt's `key_prefix`, and a digest of the run and the question."""
    text: str
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class LlmSettings:
    """How the `llm` agent reaches its model, and what it may spend.

    The API key is not here. Each process reads it from ELASTIC_LLM_API_KEY, so nothing stores it.

    Args:
        url: An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`.
        model: The model to ask there.
        every_s: The simulated time between questions. In between, the size is held.
        timeout_s: The real time allowed for each whole reply.
        budget: The most to spend on all runs, probes included. Each run gets an equal share.
        price_per_million: The prices of a million input tokens, and of a million output tokens.
        replies: Replies from `read_replies`, to use in place of an endpoint.

    Raises:
        InputError: Both or neither of an endpoint and replies are given, or a value is invalid.
    """

    url: str | None = None
    model: str | None = None
    every_s: float = 300.0
    timeout_s: float = 30.0
    budget: float = 1.0
    price_per_million: tuple[float, float] = (1.0, 4.0)
    replies: Sequence[Reply] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.replies is None) != bool(self.url) or (self.url and not self.model):
            raise InputError("Give --llm-url with --llm-model, or else --llm-replay.")
        if self.url and not re.fullmatch(r"https?://[^@\s?]+", self.url):
            raise InputError(
                "--llm-url must be like http://localhost:8000/v1, and hold no key: "
                f"put that in {KEY_VARIABLE}."
            )
        amounts = self.every_s, self.timeout_s, self.budget, *self.price_per_million
        if len(self.price_per_million) != 2 or not all(0 <= one < math.inf for one in amounts):
            raise InputError("The --llm options take numbers of 0 or more, and --llm-price two.")

    def price(self, input_tokens: float, output_tokens: float) -> float:
        """The cost of so many tokens."""
        input_price, output_price = self.price_per_million
        return (input_price * input_tokens + output_price * output_tokens) / 1e6


def write_replies(replies: Sequence[Reply], path: StrPath) -> None:
    """Save a leaderboard's `replies` to a JSON Lines file at `path`, for `read_replies`."""
    with atomic_writer(Path(path)) as stream:
        stream.writelines(json.dumps(reply._asdict()) + "\n" for reply in replies)


def read_replies(path: StrPath) -> list[Reply]:
    """Load the replies recorded at `path`, for the `replies` of `LlmSettings`.

    Raises:
        InputError: The file is not one from `write_replies` or `--llm-record`.
    """
    with open_text(Path(path)) as stream:
        try:
            rows = [Reply(**json.loads(line)) for line in stream if line.strip()]
            return [
                Reply(str(key), str(text), int(sent), int(got)) for key, text, sent, got in rows
            ]
        except (ValueError, TypeError):
            raise InputError(f"{path}: not replies from --llm-record. Record them again.") from None


class Prompt(NamedTuple):
    """One version of what a model is asked."""

    key_prefix: str
    instructions: str
    state: Callable[[Observation], dict[str, Any]]
    """Sums up an observation, at a length that does not grow with the jobs."""

    def question(self, seen: Observation) -> str:
        """The user message for one decision."""
        return json.dumps(self.state(seen), separators=(",", ":"))


def _prompt_state(seen: Observation) -> dict[str, Any]:
    return {
        "provisioning_s": round(seen.terms.provisioning_s),
        "size": seen.size,
        "busy": seen.busy,
        "jobs": len(seen.jobs),
        "next_due_s": sorted(round(job.deadline_in_s) for job in seen.jobs)[:3],
        "earlier_demand": [moment.demand for moment in seen.history[:-1:13]],
        "demand": seen.demand,
        "deadlines_need": sum(math.ceil(job.need_within(job.deadline_in_s)) for job in seen.jobs),
    }


PROMPT = Prompt(
    "2-",
    "You size a cluster for batch jobs. Every worker costs money, and 95% of jobs must meet their "
    "deadlines. size is the workers that you have. demand is the most that the jobs could use. "
    "deadlines_need is the fewest that would finish them just in time, by an estimate. New workers "
    "take provisioning_s to arrive, and more jobs will come before you are asked again. Reply in "
    'JSON: {"target": the new size, "reason": a few words on which figure decided it}',
    _prompt_state,
)
V1_PROMPT = Prompt("", v1.INSTRUCTIONS, v1.prompt_state)


def _reply_schema(terms: Terms) -> dict[str, Any]:
    """A JSON schema that only valid actions fit. The direction follows from the target."""
    target = {"type": "integer", "minimum": terms.min_workers, "maximum": terms.max_workers}
    reason = {"type": "string", "pattern": "^[A-Za-z0-9 .,%_-]{1,70}$"}
    return {
        "type": "object",
        "properties": {"target": target, "reason": reason},
        "required": ["target", "reason"],
        "additionalProperties": False,
    }


class LlmSession:
    """One run's connection, replies and spending. An agent's copies share it, so probes count."""

    def __init__(self, settings: LlmSettings) -> None:
        self.replies: list[Reply] = []
        self._settings, self._spent = settings, 0.0
        self._client = ChatClient(settings.url, settings.model, settings.timeout_s)
        self._times_asked: Counter[str] = Counter()
        self._recorded = {reply.key: reply for reply in settings.replies or ()}
        is_v1 = self._recorded and not any(
            key.startswith(PROMPT.key_prefix) for key in self._recorded
        )
        self._prompt = V1_PROMPT if is_v1 else PROMPT

    def ask(self, seed: int, seen: Observation) -> Reply | None:
        """The live or recorded reply to an observation. None if the budget might not cover it."""
        settings, prompt = self._settings, self._prompt
        question = prompt.question(seen)
        max_input = len((prompt.instructions + question).encode()) + 50  # a token is a byte or more
        if self._spent + settings.price(max_input, REPLY_TOKENS) > settings.budget:
            return None
        self._times_asked[question] += 1
        digest = hashlib.sha256(f"{seed} {self._times_asked[question]} {question}".encode())
        key = prompt.key_prefix + digest.hexdigest()[:24]
        if settings.url:
            messages = [
                {"role": "system", "content": prompt.instructions},
                {"role": "user", "content": question},
            ]
            money_left = settings.budget - self._spent - settings.price(max_input, 0)
            max_output = int(money_left / max(settings.price(0, 1), 1e-12))
            schema = _reply_schema(seen.terms)
            reply = Reply(key, *self._client.complete(messages, schema, max_input, max_output))
        elif key in self._recorded:
            reply = self._recorded[key]
        else:
            raise AgentError(
                "no reply was recorded for this prompt. Use the options of the recording"
            )
        self.replies.append(reply)
        self._spent += settings.price(reply.input_tokens, reply.output_tokens)
        return reply

    def parse(self, text: str, seen: Observation) -> Action | None:
        """The action in a reply, which may have other text around its JSON. None if it is bad."""
        try:
            fields = json.loads(text[text.index("{") : text.rindex("}") + 1])
            if self._prompt is PROMPT:  # version 1 asked the model for the direction too
                fields["direction"] = direction_of(fields["target"], seen.size)
            action = Action(fields["direction"], fields["target"], fields["reason"])
            return validate_action(action, seen)
        except (ValueError, KeyError, TypeError, AgentError, RecursionError):
            return None


class Llm(Agent):
    """Asks a language model for the size now and then. Without a valid reply it holds the size."""

    def __init__(self, settings: LlmSettings) -> None:
        self.session = LlmSession(settings)
        self.budget_skips = 0
        """The decisions at which the model was not asked, because the budget was spent."""
        self.last_fallback = ""
        """A sentence on why the agent last had to hold the size."""
        self._settings = settings
        self._errors_in_a_row = 0
        self._asked_s = -math.inf

    def __deepcopy__(self, memo: Mapping[int, Any]) -> Self:
        return copy.copy(self)  # which shares the session

    def begin(self, seed: int) -> None:
        self._seed = seed

    def is_due(self, seen: Observation) -> bool:
        return seen.time_s == self._asked_s or seen.time_s >= self._asked_s + self._settings.every_s

    def decide(self, seen: Observation) -> Action:
        if not self.is_due(seen):
            return Action("hold", seen.size, "the model is not asked at every decision")
        self._asked_s = seen.time_s
        reply = self.session.ask(self._seed, seen)
        if reply is None:
            if not self.session.replies:
                raise AgentError("its share of --llm-budget does not cover one question. Raise it")
            self.budget_skips += 1
            self.last_fallback = "Its share of --llm-budget was spent"
            return Action("hold", seen.size)
        self.tokens += reply.input_tokens + reply.output_tokens
        self.spent += self._settings.price(reply.input_tokens, reply.output_tokens)
        is_error = reply.text.startswith(ERROR_PREFIX)
        shown = reply.text.removeprefix(ERROR_PREFIX) if is_error else repr(reply.text[:80])
        self._errors_in_a_row = self._errors_in_a_row + 1 if is_error else 0
        if self._errors_in_a_row == _MAX_ERRORS_IN_A_ROW:
            raise AgentError(f"its endpoint failed {_MAX_ERRORS_IN_A_ROW} times in a row: {shown}")
        action = self.session.parse(reply.text, seen)
        if action is None:
            self.bad_replies += 1
            self.last_fallback = f"The last was {shown}"
            return Action("hold", seen.size)
        return action._replace(reason=action.reason[:_MAX_REASON_CHARS])
