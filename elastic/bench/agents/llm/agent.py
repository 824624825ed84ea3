"""A language model as the agent, through any OpenAI-compatible endpoint."""

import copy
import hashlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from elastic.bench.interface import Action, Agent, AgentError, Observation, checked
from elastic.errors import InputError
from elastic.files import StrPath, atomic_writer, open_text

KEY_VARIABLE = "ELASTIC_LLM_API_KEY"
_MOST_JOBS, _MOST_REPLY_TOKENS, _MOST_REASON = 12, 96, 300
_MOST_FAULTS_IN_A_ROW = 3
_FAULT = "\0"  # begins the text of a reply that never came
_INSTRUCTIONS = (
    "You size a cluster for batch jobs. Every worker costs money, and jobs should meet their "
    "deadlines. New workers take provisioning_s to arrive. Each job's seconds_left is an estimate "
    "for each count of workers. Reply with one JSON object and nothing else: "
    '{"direction": "up" or "down" or "hold", "target": the new size, "reason": one short sentence}'
)


class Reply(NamedTuple):
    key: str
    """Of the run and the prompt."""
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


class _Line:
    """One run's connection and spending. An agent's copies share it, so probes count too."""

    def __init__(self, settings: LlmSettings) -> None:
        self.replies: list[Reply] = []
        self.spent = 0.0
        self._settings = settings
        self._asked: Counter[str] = Counter()
        self._recorded = {reply.key: reply for reply in settings.replies or ()}
        self._client: Any = None

    def price(self, input_tokens: float, output_tokens: float) -> float:
        each_in, each_out = self._settings.price_per_million
        return (each_in * input_tokens + each_out * output_tokens) / 1e6

    def ask(self, seed: int, prompt: str) -> Reply | None:
        """None if the budget might not cover it. No token is shorter than a byte."""
        most_tokens = len((_INSTRUCTIONS + prompt).encode()) + 50
        if self.spent + self.price(most_tokens, _MOST_REPLY_TOKENS) > self._settings.budget:
            return None
        self._asked[prompt] += 1
        key = hashlib.sha256(f"{seed} {self._asked[prompt]} {prompt}".encode()).hexdigest()[:24]
        if self._settings.url:
            reply = Reply(key, *self._complete(prompt, most_tokens))
        elif (found := self._recorded.get(key)) is None:
            raise AgentError(
                "no reply was recorded for this prompt. Use the options of the recording"
            )
        else:
            reply = found
        self.replies.append(reply)
        self.spent += self.price(reply.input_tokens, reply.output_tokens)
        return reply

    def _complete(self, prompt: str, most_tokens: int) -> tuple[str, int, int]:
        import openai

        settings, key = self._settings, os.environ.get(KEY_VARIABLE, "")
        self._client = self._client or openai.OpenAI(
            base_url=settings.url, api_key=key or "none", timeout=settings.timeout_s, max_retries=0
        )
        try:
            answer = self._client.chat.completions.create(
                model=settings.model,
                messages=[
                    {"role": "system", "content": _INSTRUCTIONS},
                    {"role": "user", "content": prompt},
                ],
                max_tokens=_MOST_REPLY_TOKENS,
                temperature=0,
            )
            text, usage = str(answer.choices[0].message.content or ""), answer.usage
            # A server that does not count is charged the most that it could have been.
            tokens = (
                (usage.prompt_tokens, usage.completion_tokens)
                if usage
                else (most_tokens, _MOST_REPLY_TOKENS)
            )
            return text.replace(key, "[key]") if key else text, int(tokens[0]), int(tokens[1])
        except openai.APITimeoutError:
            return f"{_FAULT}no answer in time", most_tokens, _MOST_REPLY_TOKENS  # it may be billed
        except Exception as error:
            # Only its kind, since a server's own message may quote the key.
            return (
                f"{_FAULT}{type(error).__name__} {getattr(error, 'status_code', '')}".strip(),
                0,
                0,
            )


class Llm(Agent):
    def __init__(self, settings: LlmSettings) -> None:
        self._settings, self._line = settings, _Line(settings)
        self._seed, self._faults = 0, 0
        self._asked_s = -math.inf
        self.is_out_of_budget = False

    @property
    def replies(self) -> list[Reply]:
        return self._line.replies

    def __deepcopy__(self, memo: Mapping[int, Any]) -> Self:
        return copy.copy(self)

    def begin(self, seed: int) -> None:
        self._seed = seed

    def is_due(self, seen: Observation) -> bool:
        return seen.time_s == self._asked_s or seen.time_s >= self._asked_s + self._settings.every_s

    def decide(self, seen: Observation) -> Action:
        if not self.is_due(seen):
            return Action("hold", seen.size, "the model is not asked at every decision")
        self._asked_s = seen.time_s
        if (reply := self._line.ask(self._seed, prompt_for(seen))) is None:
            if not self.replies:
                raise AgentError("its share of --llm-budget does not cover one question. Raise it")
            self.is_out_of_budget = True
            return Action("hold", seen.size, "this run's share of the budget is spent")
        self.tokens += reply.input_tokens + reply.output_tokens
        self.spent += self._line.price(reply.input_tokens, reply.output_tokens)
        self._faults = self._faults + 1 if reply.text.startswith(_FAULT) else 0
        if self._faults == _MOST_FAULTS_IN_A_ROW:
            raise AgentError(f"its endpoint failed {self._faults} times in a row: {reply.text[1:]}")
        try:
            said = json.loads(reply.text[reply.text.index("{") : reply.text.rindex("}") + 1])
            action = checked(Action(said["direction"], said["target"], said["reason"]), seen)
        except (ValueError, KeyError, AgentError, RecursionError):
            self.bad_replies += 1
            return Action("hold", seen.size)
        return action._replace(reason=action.reason[:_MOST_REASON])


def prompt_for(seen: Observation) -> str:
    """Of bounded length: only the jobs that are due soonest, and every fifth moment."""
    soonest = sorted(seen.jobs, key=lambda job: job.deadline_in_s)[:_MOST_JOBS]
    content = {
        "size": seen.size,
        "ready": seen.workers,
        "limits": [seen.terms.min_workers, seen.terms.max_workers],
        "provisioning_s": seen.terms.provisioning_s,
        "utilisation": round(seen.utilisation, 2),
        "demand": seen.demand,
        "earlier_demand": [moment.demand for moment in seen.history[::5]],
        "job_count": len(seen.jobs),
        "jobs": [
            {
                "workers": job.workers,
                "deadline_in_s": round(job.deadline_in_s),
                "seconds_left": {count: round(left_s) for count, left_s in job.curve[::-2][:3]},
            }
            for job in soonest
        ],
    }
    return json.dumps(content, separators=(",", ":"))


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
