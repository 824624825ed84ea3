"""The LLM agent, against a fake endpoint on the loopback."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from elastic.bench import Action, Episode, Terms, workload_named
from elastic.bench.agents.llm import prompt_for

KEY = "sk-very-secret"
BENCH = ("bench", "--classes", "queries", "--hours", 0.4, "--seeds", 1, "--workers", 1)
BENCH += ("--agents", "fixed", "--json")


def sensible(state):
    direction = "up" if state["size"] < 30 else "hold" if state["size"] == 30 else "down"
    return "```json\n" + json.dumps({"direction": direction, "target": 30, "reason": KEY}) + "\n```"


@pytest.fixture
def endpoint(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.keys.append(self.headers["Authorization"])
            answer = server.answer(json.loads(request["messages"][-1]["content"]))
            usage = {"prompt_tokens": 100, "completion_tokens": 10}
            body = {"choices": [{"message": {"content": answer}}], "usage": usage}
            with suppress(OSError):
                self.send_response(401 if answer is None else 200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(
                    json.dumps(body if answer else {"error": f"bad key {KEY}"}).encode()
                )

        def log_message(self, *_):
            pass

    monkeypatch.setenv("ELASTIC_LLM_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.answer = [], sensible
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
    "text",
    ["more, please", '{"target": 5}', '{"direction": "up", "target": 1e9, "reason": ""}', "} {"],
)
def test_a_bad_reply_holds_the_size_and_is_counted(elastic, endpoint, text):
    endpoint.answer = lambda state: text
    run = elastic(*BENCH, *endpoint.options).json["runs"][1]
    assert run["interpretability"]["bad_replies"] == run["cost"]["tokens"] / 110 > 0
    assert run["responsiveness"]["decisions_per_hour"] == 0


def test_spending_stops_at_the_cap(elastic, endpoint):
    found = elastic(
        *BENCH, *endpoint.options, "--llm-every", 0, "--llm-budget", 0.004, "--seeds", 2
    )
    assert "spent its budget in 2 runs" in found.err
    assert 0 < len(endpoint.keys) * 140e-6 <= 0.004


@pytest.mark.parametrize(
    ("is_slow", "told"), [(False, "AuthenticationError 401"), (True, "no answer in time")]
)
def test_an_endpoint_that_keeps_failing_fails_that_agent_alone(elastic, endpoint, is_slow, told):
    never = threading.Event()
    endpoint.answer = lambda state: never.wait(5) if is_slow else None
    found = elastic(*BENCH, *endpoint.options, "--llm-timeout", 0.2 if is_slow else 30)
    never.set()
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
    assert len(prompt_for(episode.observation)) < 1500
