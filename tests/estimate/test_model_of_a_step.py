"""The time and the memory of single runs, through run tables."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from damage import ROUNDS, damaged_text
from made_up_runs import SMALL, estimates_of, run_table

from elastic import InputError
from elastic.estimate import estimate_runs
from elastic.estimate.constants import Constants

LAYER_WEIGHTS, TABLE_WEIGHTS = 12 * 2048**2, 50000 * 2048
WEIGHTS = 24 * LAYER_WEIGHTS + 2 * TABLE_WEIGHTS


@pytest.mark.parametrize(
    ("run", "bytes_per_weight"),
    [
        ({}, 4 + 4 + 8 + 4),  # weights, gradients, moments, and the temporary of `foreach`
        ({"fused_optimizer": 1, "accumulation": 1}, 16),
        ({"precision": "pure-bf16"}, 10),
        ({"gpus": 2}, 24),  # with DDP's buckets
        ({"gpus": 4, "sharding": "fsdp"}, 20 / 4),
        ({"kernels": "fused"}, 2 + 4 + 12),
        ({"kernels": "fused", "gpus": 8, "sharding": "zero1"}, 2 + 4 + 12 / 8),
        ({"kernels": "fused", "gpus": 4, "tp": 4}, 18 / 4),
    ],
)
def test_with_hardly_any_tokens_the_peak_is_the_state(run, bytes_per_weight):
    found = estimates_of(run | {"seq_len": 1})
    held_bytes = found.peak_memory_bytes[0] - Constants().memory.workspace_bytes
    assert held_bytes == pytest.approx(bytes_per_weight * WEIGHTS, rel=0.025)


def test_qlora_keeps_four_bits_and_a_scale_for_each_frozen_weight():
    found = estimates_of({"seq_len": 1, "lora_rank": 8, "base_bits": 4})
    adapters = 24 * 4 * 8 * 2 * 2048
    frozen_bytes = 24 * LAYER_WEIGHTS * (0.5 + 4 / 64) + 2 * 2 * TABLE_WEIGHTS
    assert found.memory_parts.weights[0] == frozen_bytes + 4 * adapters


def test_checkpointing_keeps_only_each_layers_input():
    run = {"micro_batch": 16, "precision": "pure-bf16", "checkpointing": "full"}
    parts = estimates_of(run).memory_parts
    tokens = 16 * 2048
    assert (parts.activations[0], parts.logits[0]) == (25 * 2 * 2048 * tokens, 12 * 50000 * tokens)


def test_a_pipeline_pays_its_bubble_once():
    even = {"vocab": 1, "micro_batch": 4, "gpus": 4, "pp": 4}
    found = estimates_of(*(even | {"accumulation": passes} for passes in (1, 5, 9)))
    one, five, nine = found.step_time
    stage_s = (nine - five) / 4
    assert five - one == pytest.approx(4 * stage_s)
    assert one - found.step_parts.optimizer[0] == pytest.approx(4 * stage_s, rel=0.01)


@pytest.mark.parametrize(
    ("quicker", "slower"),
    [
        ({}, {"checkpointing": "full"}),
        ({}, {"attention": "math"}),
        ({"gpu": "h100"}, {}),
        ({"lora_rank": 8, "micro_batch": 8}, {"micro_batch": 8}),
        ({"seq_len": 32768, "sliding_window": 1024}, {"seq_len": 32768}),
        ({"experts": 8, "active_experts": 1}, {"experts": 8, "active_experts": 2}),
        ({"gpus": 16, "network_gbps": 800}, {"gpus": 16, "network_gbps": 25}),
        ({"gpus": 8, "tp": 8}, {"gpus": 8, "tp": 8, "gpus_per_node": 4, "network_gbps": 100}),
    ],
)
def test_more_work_or_a_slower_link_takes_longer(quicker, slower):
    first, second = estimates_of(quicker, slower).step_time
    assert 1.05 * first < second


def test_no_run_beats_the_peak_and_each_is_estimated_as_if_alone():
    draw, rows = random.Random(1), []
    for _ in range(60):
        tp, pp = draw.choice([1, 2, 8]), draw.choice([1, 2, 5])
        row = {"tp": tp, "pp": pp, "gpus": tp * pp * draw.choice([1, 3, 64]), "gpu": "rtx-4090"}
        row |= {"micro_batch": draw.choice([1, 64]), "accumulation": draw.choice([1, 16])}
        row["sharding"] = draw.choice(["none", "zero1", "zero2", "fsdp"])
        rows.append(row | {"kernels": draw.choice(["eager", "fused"])})
    found = estimates_of(*rows)
    for row, step_s in zip(rows, found.step_time, strict=True):
        tokens = 2048 * row["micro_batch"] * row["accumulation"]
        assert step_s > 6 * 24 * LAYER_WEIGHTS * tokens / (row["tp"] * row["pp"] * 165.2e12)
    assert (np.array(found.step_parts) >= 0).all()
    assert (np.array(found.memory_parts) >= 0).all()
    for row, together in zip(rows[:5], found.summary(), strict=False):
        assert estimates_of(row).summary()[0] == pytest.approx(together)


def test_a_run_that_does_not_fit_has_every_figure_and_what_was_measured_changes_none(elastic):
    big = {"micro_batch": 512}
    table = run_table({}, big, {"step_time": 99, "peak_memory_bytes": 1e9}, big | {"status": "oom"})
    small, large, *again = elastic("estimate", "--runs", table, "--json").json
    assert list(large) == ["step_time", "low", "high", "peak_memory_bytes", "fits"]
    assert (small["fits"], large["fits"], again) == (True, False, [small, large])
    assert large["low"] < large["step_time"] < large["high"]
    assert "2 of 4 runs are estimated to fit." in elastic("estimate", "--runs", table).out


def test_a_type_with_no_public_runs_gets_wider_intervals_and_says_so(elastic, write):
    twin = "peak_tflops = 312\nmemory_gib = 80\nmemory_gb_per_s = 2039\nwatts = 400"
    options = ["--runs", run_table({}, {"gpu": "Twin"}), "--json"]
    assert elastic("estimate", *options).refused("line 3", "not a known type", "--gpu-types")
    result = elastic("estimate", *options, "--gpu-types", write("t.toml", f"[twin]\n{twin}"))
    known, added = result.json
    assert added["step_time"] == known["step_time"]
    assert added["high"] > 1.1 * known["high"]
    assert "No measured run on twin" in result.err


@pytest.mark.parametrize(
    ("run", "phrase"),
    [
        ({"gpus": 3, "tp": 3}, "does not divide the heads"),
        ({"gpus": 4, "tp": 8}, "leaves GPUs over"),
        ({"gpus": 32, "pp": 32}, "more stages than layers"),
        ({"kv_heads": 5}, "kv_heads"),
        ({"experts": 2, "active_experts": 3}, "more than the experts"),
        ({"base_bits": 4}, "needs a lora_rank"),
        ({"sharding": "hsdp"}, "Write one of none, zero1, zero2, fsdp"),
        ({"peak_memory_bytes": 61.5}, "in bytes"),
    ],
)
def test_a_run_that_cannot_exist_is_refused(run, phrase, elastic):
    assert elastic("estimate", "--runs", run_table({}, run)).refused("runs.csv", phrase)


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same(write):
    clean = estimates_of({"sharding": "fsdp", "gpus": 8, "gated_mlp": 1}).summary()
    header = ";".join([*SMALL, "sharding", "gpus", "gated_mlp"]).upper()
    row = "A100-80GB;24;2048;16;8192;50000;2048;ZeRO-3;8;TRUE"
    text = f"\ufeffOur runs\r\n\r\n{header}\r\n{row}\r\n;;;\r\n"
    assert estimate_runs(write("saved.csv", text)).summary() == clean


def test_a_damaged_table_is_estimated_or_refused(write):
    rows = {"gpus": 16, "tp": 2, "pp": 2, "network_gbps": 100}, {"lora_rank": 8, "step_time": 1}
    draw, text, refused = random.Random(0), Path(run_table(*rows)).read_text(), 0
    for _ in range(ROUNDS):
        try:
            found = estimate_runs(write("damaged.csv", damaged_text(text, draw)))
            json.dumps(found.summary(), allow_nan=False)
        except InputError:
            refused += 1
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize("case", ["bf16", "pure-bf16", "LoRA"])
def test_memory_is_that_of_the_tensors_that_a_real_llama_holds(case, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path])
    from estimate_memory import CASES, ratio

    assert ratio("llama", CASES[case]) == pytest.approx(1, abs=0.03)


EXPERTS = {"experts": 64, "active_experts": 2, "gated_mlp": 1, "ffn": 512, "grouped_experts": 1}


def test_qlora_leaves_grouped_experts_in_16_bits():
    found = estimates_of(EXPERTS | {"seq_len": 1, "lora_rank": 8, "base_bits": 4})
    layer_bytes = 4 * 2048**2 * (0.5 + 4 / 64) + 2 * 64 * 3 * 2048 * 512 + 4 * 4 * 8 * 2 * 2048
    assert found.memory_parts.weights[0] == 24 * layer_bytes + 2 * 2 * TABLE_WEIGHTS


def test_grouped_experts_are_not_launched_one_by_one():
    grouped_s, apart_s = estimates_of(EXPERTS, EXPERTS | {"grouped_experts": 0}).step_time
    assert grouped_s < apart_s / 2


def test_a_column_that_is_ignored_is_named():
    found = estimate_runs(run_table({"grad_accum": 8, "model": "mine"}))
    assert [one for one in found.warnings if "are ignored: grad_accum." in one]
