"""The LLM agent, against a fake endpoint on the loopback."""

import json
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from elastic.bench import Action, Episode, Terms, workload_named
from elastic.bench.agents.llm import PROMPT, V1_PROMPT

KEY = "sk-very-secret"
BENCH = ("bench", "--classes", "queries", "--hours", 0.4, "--seeds", 1, "--workers", 1)
BENCH += ("--agents", "fixed", "--json", "--no-reference")


def sensible(state):
    return "```json\n" + json.dumps({"target": 30, "reason": KEY}) + "\n```"


@pytest.fixture
def endpoint(monkeypatch):
    """`refusal` gives a request's status, message and headers, if it is to be refused."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.keys.append(self.headers["Authorization"])
            server.requests.append(request)
            server.headers.append(str(self.headers))
            status, message, headers = server.refusal(request) or (200, None, {})
            body = {"error": {"message": message}}
            if message is None:
                answer = server.answer(json.loads(request["messages"][-1]["content"]))
                usage = {"prompt_tokens": 100, "completion_tokens": 10}
                body = {"choices": [{"message": {"content": answer}}], "usage": usage}
            with suppress(OSError):
                self.send_response(status)
                for header in ({"Content-Type": "application/json"} | headers).items():
                    self.send_header(*header)
                self.end_headers()
                for _ in range(server.drips):
                    self.wfile.write(b" ")
                    time.sleep(0.05)
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("ELASTIC_LLM_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.requests, server.answer = [], [], sensible
        server.refusal, server.drips, server.headers = lambda request: None, 0, []
        server.options = (
            "--llm-url",
            f"http://127.0.0.1:{server.server_port}/v1",
            "--llm-model",
            "m",
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_tokens_are_cost_replies_replay_and_the_key_is_written_nowhere(elastic, endpoint):
    live = elastic(
        *BENCH, *endpoint.options, "--llm-record", "replies", "--journal", "j", "--report", "r"
    )
    run = live.json["runs"][1]
    asked = run["cost"]["tokens"] / 110
    assert 5 <= asked < len(endpoint.keys)  # probes are asked too, and are not the agent's cost
    assert run["cost"]["llm"] == pytest.approx(asked * 140e-6)
    assert run["interpretability"]["bad_replies"] == 0
    assert set(endpoint.keys) == {f"Bearer {KEY}"}
    written = [path.read_text() for path in Path().rglob("*") if path.is_file()]
    assert not any(KEY in text for text in [live.out, live.err, *written])

    endpoint.keys.clear()
    assert elastic(*BENCH, "--llm-replay", "replies").json["runs"] == live.json["runs"]
    assert endpoint.keys == []
    assert (
        "no reply was recorded" in elastic(*BENCH, "--llm-replay", "replies", "--interval", 20).err
    )


@pytest.mark.parametrize(
    "text", ["", "more", '{"target": 5}', '{"target": 1e9, "reason": ""}', '{"target": []}', "} {"]
)
def test_a_model_that_gives_only_bad_replies_is_not_ranked(elastic, endpoint, text):
    endpoint.answer = lambda state: text
    found = elastic(*BENCH, *endpoint.options)
    assert [entry["agent"] for entry in found.json["entries"]] == ["fixed"]
    assert f"decisions were fallbacks. The last was {text!r}" in found.json["failures"][0]["error"]


def test_a_bad_reply_holds_the_size_and_is_counted(elastic, endpoint):
    texts = ["more, please"]
    endpoint.answer = lambda state: texts.pop() if texts else '{"target": 9, "reason": "demand"}'
    run = elastic(*BENCH, *endpoint.options).json["runs"][1]
    asked, scores = run["cost"]["tokens"] / 110, run["interpretability"]
    assert (scores["bad_replies"], scores["fallbacks"]) == (1, 1 / asked)
    assert scores["with_reason"] == pytest.approx(1 - 1 / asked)


def test_the_schema_allows_only_valid_actions(elastic, endpoint):
    elastic(*BENCH, *endpoint.options, "--max-workers", 99)
    schema = endpoint.requests[0]["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["target"] == {"type": "integer", "minimum": 1, "maximum": 99}
    assert (schema["required"], schema["additionalProperties"]) == (["target", "reason"], False)


def test_options_that_a_model_refuses_are_dropped_once(elastic, endpoint):
    messages = {
        "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "temperature": "'temperature' does not support 0 with this model.",
    }
    endpoint.refusal = lambda request: next(
        ((400, said, {}) for name, said in messages.items() if name in request), None
    )
    assert elastic(*BENCH, *endpoint.options).json["runs"][1]["interpretability"]["fallbacks"] == 0
    assert all(request["max_completion_tokens"] > 1000 for request in endpoint.requests[1:])
    assert sum(bool(endpoint.refusal(request)) for request in endpoint.requests) == 2


@pytest.mark.parametrize("refusal", [(200, "No credit", {}), (429, "insufficient_quota", {})])
def test_a_fault_is_shown_and_is_not_kept_in_the_journal(elastic, endpoint, refusal):
    endpoint.refusal = lambda request: refusal
    assert f"({refusal[1]})" in elastic(*BENCH, *endpoint.options, "--journal", "j").err
    endpoint.refusal = lambda request: None
    assert elastic(*BENCH, *endpoint.options, "--journal", "j").json["failures"] == []


def test_a_429_is_waited_out_beyond_the_timeout(elastic, endpoint, monkeypatch):
    waits_s, refusals = [], [(429, "Slow down", {})] * 3 + [(429, "", {"Retry-After": "40"})]
    monkeypatch.setattr("elastic.bench.agents.llm_client.time.sleep", waits_s.append)
    endpoint.refusal = lambda request: refusals.pop(0) if refusals else None
    assert elastic(*BENCH, *endpoint.options).json["runs"][1]["interpretability"]["fallbacks"] == 0
    assert waits_s == [1, 1, 2, 40]


def test_openais_own_variables_go_to_no_other_server(elastic, endpoint, monkeypatch):
    for name in ("ORG_ID", "PROJECT_ID", "API_KEY", "ADMIN_KEY"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nAuthorization: private")
    assert elastic(*BENCH, *endpoint.options).json["failures"] == []
    assert set(endpoint.keys) == {f"Bearer {KEY}"}
    assert not any("private" in headers for headers in endpoint.headers)
    assert os.environ["OPENAI_ORG_ID"] == "private"


@pytest.mark.parametrize(
    "message",
    [
        "'max_tokens' or 'max_completion_tokens' is too large: 96.",
        "max_tokens is too large: 96. This model supports at most 64 completion tokens.",
        "Invalid max_tokens value, the valid range is [1, 64]",
    ],
)
def test_a_cap_that_is_too_large_is_halved_for_that_question(elastic, endpoint, message):
    refusals = [(400, message, {})]
    endpoint.refusal = lambda request: refusals.pop() if refusals else None
    assert elastic(*BENCH, *endpoint.options).json["runs"][1]["interpretability"]["fallbacks"] == 0
    first, second, *later = (request["max_tokens"] for request in endpoint.requests)
    assert (first, second, set(later)) == (96, 48, {96})


def test_a_server_that_takes_no_cap_is_never_asked_without_one(elastic, endpoint):
    refusal = 400, "Unsupported parameter: max_tokens, max_completion_tokens", {}
    endpoint.refusal = lambda request: refusal
    assert refusal[1] in elastic(*BENCH, *endpoint.options).json["failures"][0]["error"]
    assert all({"max_tokens", "max_completion_tokens"} & set(one) for one in endpoint.requests)


@pytest.mark.parametrize("status", [500, 502, 504])
def test_a_servers_error_is_tried_again_a_few_times(elastic, endpoint, monkeypatch, status):
    waits_s, refusals = [], [(status, "Oops", {})] * 4
    monkeypatch.setattr("elastic.bench.agents.llm_client.time.sleep", waits_s.append)
    endpoint.refusal = lambda request: refusals.pop() if refusals else None
    assert elastic(*BENCH, *endpoint.options).json["runs"][1]["interpretability"]["fallbacks"] == 0
    assert waits_s == [1, 1, 2, 4]
    endpoint.refusal = lambda request: (status, "Oops", {})
    assert f"{status} (Oops)" in elastic(*BENCH, *endpoint.options).json["failures"][0]["error"]


def test_spending_stops_at_the_cap(elastic, endpoint):
    found = elastic(
        *BENCH, *endpoint.options, "--llm-every", 0, "--llm-budget", 0.004, "--seeds", 2
    )
    assert "spent its budget in 2 runs" in found.err
    assert 0 < len(endpoint.keys) * 140e-6 <= 0.004


@pytest.mark.parametrize(
    ("trickles", "told"), [(False, "401 (bad key [key])"), (True, "no answer in time")]
)
def test_an_endpoint_that_keeps_failing_fails_that_agent_alone(elastic, endpoint, trickles, told):
    endpoint.drips = 10**6 if trickles else 0
    endpoint.refusal = lambda request: None if trickles else (401, f"bad key {KEY}", {})
    found = elastic(*BENCH, *endpoint.options, "--llm-timeout", 0.3 if trickles else 30)
    assert [entry["agent"] for entry in found.json["entries"]] == ["fixed"]
    assert told in found.err
    assert KEY not in found.err + found.out


def test_a_prompt_is_bounded_however_many_jobs_wait():
    episode = Episode(
        workload_named("etl", {"arrivals": {"jobs_per_hour": 900}}).jobs(0), Terms(600)
    )
    for _ in range(6):
        episode.step(Action.towards(1, episode.observation, ""))
    assert len(episode.observation.jobs) > 300
    assert len(V1_PROMPT.question(episode.observation)) < 1500
    assert len(PROMPT.question(episode.observation)) < 300
