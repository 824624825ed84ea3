"""The agent, and its run's spending."""

import copy
import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from elastic.bench.agents.llm.endpoint import REPLY_TOKENS, Endpoint
from elastic.bench.agents.llm.prompts import FIRST_PROMPT, PROMPT, schema_for
from elastic.bench.agents.llm.settings import FAULT, LlmSettings, Reply
from elastic.bench.interface import Action, Agent, AgentError, Observation, checked

_MOST_REASON = 300
_MOST_FAULTS_IN_A_ROW = 3


class _Line:
    """One run's connection and spending. An agent's copies share it, so probes count too."""

    def __init__(self, settings: LlmSettings) -> None:
        self.replies: list[Reply] = []
        self.spent = 0.0
        self._settings, self._endpoint = settings, Endpoint(settings)
        self._asked: Counter[str] = Counter()
        self._recorded = {reply.key: reply for reply in settings.replies or ()}
        is_old = self._recorded and not any(key.startswith(PROMPT.mark) for key in self._recorded)
        self.prompt = FIRST_PROMPT if is_old else PROMPT

    def ask(self, seed: int, seen: Observation) -> Reply | None:
        """None if the budget might not cover it. No token is shorter than a byte."""
        settings, instructions, text = (
            self._settings,
            self.prompt.instructions,
            self.prompt.text(seen),
        )
        most_input = len((instructions + text).encode()) + 50
        if self.spent + settings.price(most_input, REPLY_TOKENS) > settings.budget:
            return None
        self._asked[text] += 1
        digest = hashlib.sha256(f"{seed} {self._asked[text]} {text}".encode()).hexdigest()
        key = self.prompt.mark + digest[:24]
        if settings.url:
            messages = [
                {"role": "system", "content": instructions},
                {"role": "user", "content": text},
            ]
            left = settings.budget - self.spent - settings.price(most_input, 0)
            most_output = int(left / max(settings.price(0, 1), 1e-12))
            schema = schema_for(seen.terms)
            reply = Reply(key, *self._endpoint.complete(messages, schema, most_input, most_output))
        elif (found := self._recorded.get(key)) is None:
            raise AgentError(
                "no reply was recorded for this prompt. Use the options of the recording"
            )
        else:
            reply = found
        self.replies.append(reply)
        self.spent += settings.price(reply.input_tokens, reply.output_tokens)
        return reply


class Llm(Agent):
    def __init__(self, settings: LlmSettings) -> None:
        self._settings, self._line = settings, _Line(settings)
        self._seed, self._faults = 0, 0
        self._asked_s = -math.inf
        self.unasked = 0
        """Decisions at which the budget was spent."""
        self.last_trouble = ""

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
        if (reply := self._line.ask(self._seed, seen)) is None:
            if not self.replies:
                raise AgentError("its share of --llm-budget does not cover one question. Raise it")
            self.unasked += 1
            self.last_trouble = "Its share of --llm-budget was spent"
            return Action("hold", seen.size)
        self.tokens += reply.input_tokens + reply.output_tokens
        self.spent += self._settings.price(reply.input_tokens, reply.output_tokens)
        self._faults = self._faults + 1 if reply.text.startswith(FAULT) else 0
        if self._faults == _MOST_FAULTS_IN_A_ROW:
            raise AgentError(f"its endpoint failed {self._faults} times in a row: {reply.text[1:]}")
        try:
            said = json.loads(reply.text[reply.text.index("{") : reply.text.rindex("}") + 1])
            action = checked(self._line.prompt.action(said, seen), seen)
        except (ValueError, KeyError, TypeError, AgentError, RecursionError):
            self.bad_replies += 1
            told = reply.text[1:] if self._faults else f"{reply.text[:80]!r}"
            self.last_trouble = f"The last was {told}"
            return Action("hold", seen.size)
        return action._replace(reason=action.reason[:_MOST_REASON])
