"""`elastic estimate MODEL`: the search, the recommendation, its settings and its profile."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_runs import LLAMA_8B, run_table

from elastic.common.money import money
from elastic.estimate import estimate, to_profile
from elastic.report.estimate_settings import confirming_command, settings_for

WORK = {"seq_len": 4096, "batch": 512, "tokens": 15e9}
OPTIONS = [LLAMA_8B, "--gpu", "h100", "--seq-len", 4096, "--batch", 512, "--tokens", "15B"]


def test_every_layout_keeps_the_batch_and_is_priced_by_its_steps(elastic):
    found = elastic("estimate", *OPTIONS, "--price", "H100=3", "--json").json
    assert (found["basis"], found["steps"]) == ("estimated", 7153)
    flops_per_token = 6 * (8_030_261_248 - 128256 * 4096) + 12 * 32 * 4096 * 4096
    for one in found["layouts"]:
        replicas = one["gpus"] / one["tp"] / one["pp"]
        assert replicas * one["micro_batch"] * one["accumulation"] == 512
        assert one["fits"]
        assert one["time_s"]["value"] == pytest.approx(7153 * one["step_time"])
        assert one["cost"]["high"] == pytest.approx(7153 * one["high"] * one["gpus"] * 3 / 3600)
        peak_flops = one["step_time"] * one["gpus"] * 989e12
        assert one["mfu"] == pytest.approx(512 * 4096 * flops_per_token / peak_flops, rel=1e-3)
    for key, most in (("gpus", 4096), ("tp", 8)):
        assert max(one[key] for one in found["layouts"]) == most


@pytest.mark.parametrize("more", [[], ["--stack", "megatron"], ["--lora", 8, "--base-bits", 4]])
def test_layouts_are_rows_of_a_run_table(more, elastic):
    layouts = elastic("estimate", *OPTIONS, "--gpus", "4,32", *more, "--json").json["layouts"]
    flat = [{k: v for k, v in one.items() if not isinstance(v, dict)} for one in layouts]
    again = elastic("estimate", "--runs", run_table(*flat, base={}), "--json").json
    for layout, row in zip(layouts, again, strict=True):
        assert row == pytest.approx({key: layout[key] for key in row})


def test_a_deadline_gets_the_cheapest_that_surely_meets_it():
    found = estimate(
        LLAMA_8B, ["h100", "a100-80gb"], deadline_s=4 * 3600, prices={"h100": 9, "*": 1}, **WORK
    )
    best = found.layouts[0]
    in_time = [one for one in found.layouts if one.time_s.high <= 4 * 3600 and not one.is_tight]
    assert best in in_time
    assert best.gpu.name == "a100-80gb"
    assert best.cost.value <= 1.05 * min(one.cost.value for one in in_time)


def test_a_budget_gets_the_fastest_within_it():
    found = estimate(LLAMA_8B, "h100", budget=1600, **WORK)
    within = [one for one in found.layouts if one.cost.high <= 1600]
    assert found.layouts[0] in within
    assert found.layouts[0].time_s.value <= 1.05 * min(one.time_s.value for one in within)
    assert len(within) < len(found.layouts)


def test_the_simplest_of_near_ties_is_chosen():
    best, *others = estimate(LLAMA_8B, "h100", **WORK).layouts
    assert (best.config.tp, best.config.pp, best.config.sharding) == (1, 1, "fsdp")
    cheapest = min((one for one in others if not one.is_tight), key=lambda one: one.cost.value)
    assert cheapest.config.pp > 1
    assert cheapest.cost.value < best.cost.value <= 1.05 * cheapest.cost.value


def test_a_missed_deadline_is_the_headline(elastic):
    result = elastic("estimate", *OPTIONS, "--gpus", "8,16", "--deadline", "2h")
    assert result.out.startswith("No layout meets the deadline of 2 h. The nearest is 16 h100")


def test_a_missed_budget_names_the_least_cost_and_not_a_deadline_that_is_met(elastic):
    goal = "--gpus", "16,32", "--budget", 500, "--deadline", "7d"
    layouts = elastic("estimate", *OPTIONS, *goal, "--json").json["layouts"]
    costs = [one["cost"]["value"] for one in layouts]
    headline = elastic("estimate", *OPTIONS, *goal).out.splitlines()[0]
    assert headline.startswith("No layout stays within the budget of $500. The nearest is ")
    assert headline.endswith(f"for an estimated {money(min(costs), 'USD')}.")


def larger_llama(write, layers, hidden):
    config = json.loads((Path(OPTIONS[0]) / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "num_attention_heads": hidden // 128}
    config |= {"hidden_size": hidden, "intermediate_size": hidden * 7 // 2}
    return write("config.json", json.dumps(config))


def test_megatron_shortens_its_end_stages_where_the_layers_do_not_divide(write):
    path = larger_llama(write, 126, 16384)
    found = estimate(path, "h100", gpus=[8192], batch=2048, tokens=15e12, stack="megatron")
    layout = next(one for one in found.layouts if one.config.pp == 16)
    (snippet,) = settings_for(found.job.model, layout)
    assert "first-pipeline-num-layers 7 --decoder-last-pipeline-num-layers 7" in str(snippet.lines)


def test_predict_says_which_batches_would_not_fit(elastic, write):
    elastic("estimate", *OPTIONS, "--gpus", 32, "--name", "mine")
    table = write("at.csv", "gpus,nodes,local_batch\n32,4,1\n32,4,32\n")
    assert "memory in 1 of these rows" in elastic("predict", "mine", "--at", table).err


def test_what_does_not_fit_says_by_how_much_and_each_remedy_works(elastic):
    two_small = *OPTIONS[:2], "a100-40gb", *OPTIONS[3:], "--gpus", 2
    found = elastic("estimate", *two_small, "--json").json
    (misfit,) = found["misfits"]
    assert (found["layouts"], found["meets_goal"], misfit["fits"]) == ([], False, False)
    assert misfit["peak_memory_bytes"] == pytest.approx(18 * 8.03e9 / 2, rel=0.05)

    text = elastic("estimate", *two_small).out
    assert text.startswith("llama-8b is estimated not to fit on 2 a100-40gb GPUs.")
    remedies = text.partition("It would fit with ")[2].partition(".\n")[0].split(", or with ")
    assert remedies == ["--gpus 4", "--precision pure-bf16", "--lora 16"]
    for remedy in remedies:
        assert elastic("estimate", *two_small, *remedy.split(), "--json").json["layouts"]


def test_a_batch_that_is_not_given_suits_the_counts_that_are():
    found = estimate("hf:gpt2", "l4", gpus=[6, 8])
    assert {one.config.gpus for one in found.layouts if one.config.replicas == one.config.gpus} == {
        6,
        8,
    }
    assert any(f"{found.job.batch} sequences" in one for one in found.assumptions)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("hf:gpt2", "Name a type of GPU"),
        ("--gpu h100", "Name a model"),
        ("hf:gpt2 --gpu a100", "a100-40gb or a100-80gb"),
        ("absent --gpu h100", "no such file"),
        ("hf:gpt2 --gpu h100 --seq-len 2048", "positions for 1,024 tokens"),
        ("hf:bert --gpu h100 --gpus 8 --batch 12", "cannot be divided evenly"),
        ("hf:gpt2 --gpu h100 --price t4=1", "not compared"),
        ("hf:gpt2 --gpu h100 --tokens 0", "--tokens must be"),
        ("hf:gpt2 --gpu h100 --batch 0", "--batch must be"),
        ("hf:gpt2 --gpu h100 --gpus 2000000", "--gpus must be at most"),
        ("hf:gpt2 --gpu h100 --base-bits 4", "Add --lora"),
        ("hf:gpt2 --gpu h100 --lora 8 --stack megatron", "Drop --stack"),
        ("hf:gpt2 --gpu t4 --precision pure-bf16", "t4 has no bf16"),
        ("--runs runs.csv --gpu h100", "--gpu cannot go with it"),
    ],
)
def test_bad_options_are_refused(arguments, phrase, elastic):
    assert elastic("estimate", *arguments.split()).refused(phrase)


def test_types_may_be_listed_in_any_usual_way(elastic):
    spellings = ["--gpu h100 l4", "--gpu H100,L4", "--gpu h100 --gpu l4"]
    results = [
        elastic("estimate", "hf:gpt2", "--gpus", 1, "--json", *one.split()).json
        for one in spellings
    ]
    assert list(results[0]["prices"]) == ["h100-80gb", "l4"]
    assert results[0] == results[1] == results[2]


def test_it_imports_no_torch_and_no_client_of_the_hub():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    code += "from elastic.cli import main; main(sys.argv[1:])"
    command = [sys.executable, "-c", code, "estimate", *map(str, OPTIONS)]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "elastic.estimate" in words
    assert not {"torch", "transformers", "huggingface_hub"} & set(words)


@pytest.mark.parametrize(
    "asked",
    [
        {"gpus": [32], "stack": "transformers"},
        {"gpus": [32], "stack": "megatron"},
        {"gpus": [16], "stack": "torchtitan", "network_gbps": 25},
        {"gpus": [1], "lora_rank": 16},
    ],
)
def test_a_saved_profile_gives_the_estimate_again(asked):
    found = estimate(LLAMA_8B, "h100", **WORK | asked)
    best, profile = found.layouts[0], to_profile(found, "mine")
    config = best.config
    assert 512 / profile.throughput(config.gpus, config.nodes, 512) == pytest.approx(
        best.step_s.value, rel=0.03
    )
    assert profile.predict(config.gpus, config.nodes, config.local_batch).basis == "estimated"
    assert profile.replica_gpus == config.tp * config.pp
    assert profile.doubts == [
        "mine is estimated from a model's configuration. None of its speeds was measured."
    ]


def test_advise_and_replay_take_an_estimated_profile_and_say_what_it_is(elastic, write):
    best = elastic("estimate", *OPTIONS, "--gpus", 32, "--name", "mine", "--json").json["layouts"][
        0
    ]
    advice = elastic("advise", "mine", "--tokens", "15B", "--report", "a.html", "--json").json
    assert {(one["basis"], one["batch"]) for one in advice["choices"]} == {("estimated", 512)}
    assert elastic("advise", "mine", "--batch", 64, "--json").json["recommendation"]["batch"] == 64
    (same,) = [one for one in advice["choices"] if one["gpus"] == 32]
    assert same["time_s"] == pytest.approx(best["time_s"], rel=0.02)
    assert "are measured" not in Path("a.html").read_text()
    late = elastic("advise", "mine", "--tokens", "15B", "--gpus", "32,512", "--deadline", "1h")
    assert late.out.startswith("No run within the estimates meets the deadline")

    trace = write("t.csv", "job_id,submit_time,duration,gpus,profile\na,0,3600,8,mine\n")
    replayed = elastic("replay", trace, "--gpus", 32, "--policy", "greedy")
    assert "mine is estimated" in replayed.out + replayed.err


def test_a_job_with_no_batch_keeps_that_of_its_estimated_pipeline(elastic, write):
    options = "--gpus", 256, "--stack", "megatron", "--name", "mine", "--json"
    model = larger_llama(write, 80, 8192)
    best = elastic("estimate", model, *OPTIONS[1:], *options).json["layouts"][0]
    trace = write("t.csv", "submit_time,samples,gpus,profile\n0,3662109,256,mine\n")
    replayed = elastic("replay", trace, "--gpus", 256, "--policy", "fifo", "--json").json
    assert best["pp"] > 1
    assert replayed["avg_jct_s"] == pytest.approx(best["time_s"]["value"], rel=0.01)


def test_an_estimate_never_replaces_a_measured_profile(elastic):
    elastic("fit", LLAMA_8B.parent / "timings.csv", "--name", "mine")
    before = Path("profiles/mine.json").read_bytes()
    assert elastic("estimate", *OPTIONS, "--name", "mine").refused("rests on measurements")
    assert Path("profiles/mine.json").read_bytes() == before
    assert [elastic("estimate", *OPTIONS, "--name", "new").status for _ in range(2)] == [0, 0]


def test_the_report_never_replaces_the_config(elastic, write):
    config = write("c.json", json.dumps({"model_type": "gpt2"}))
    assert elastic("estimate", config, "--gpu", "l4", "--report", config).refused("c.json")
    assert json.loads(config.read_text()) == {"model_type": "gpt2"}


def lines_for(model, **asked):
    found = estimate(model, "h100", **asked)
    snippets = settings_for(found.job.model, found.layouts[0])
    return found.layouts[0].config, ["\n".join(snippet.lines) for snippet in snippets]


def test_accelerate_takes_the_launch_command():
    from accelerate.commands.launch import launch_command_parser

    _, (_, launch) = lines_for(LLAMA_8B, gpus=[16], stack="transformers", **WORK)
    command = launch.replace("\\\n", "").replace("$NODE_RANK", "1")
    options = launch_command_parser().parse_args(shlex.split(command)[2:])
    assert (options.num_machines, options.num_processes, options.machine_rank) == (2, 16, 1)
    assert (options.use_fsdp, options.training_script) == (True, "train.py")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:fan_in_fan_out")
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "bert"])
def test_the_trainers_settings_run_and_adapt_the_attention(model_type):
    from functools import partial

    import peft
    import torch
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
    builders = {
        name: getattr(transformers, name)
        for name in ("AutoModelForCausalLM", "AutoModelForMaskedLM")
    }
    builder = builders["AutoModelForMaskedLM" if model_type == "bert" else "AutoModelForCausalLM"]
    builder.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).save_pretrained("m")
    config, (code, _) = lines_for("m", gpus=[1], lora_rank=4, seq_len=64, batch=8)

    names = builders | {"MODEL": "m", "torch": torch}
    names |= {"LoraConfig": peft.LoraConfig, "get_peft_model": peft.get_peft_model}
    names["TrainingArguments"] = partial(transformers.TrainingArguments, use_cpu=True)
    exec(code, names)
    assert names["args"].per_device_train_batch_size == config.local_batch
    adapters = 2 * 4 * 32 * (6 if model_type.startswith("gpt") else 8)  # GPTs join q, k and v
    assert names["model"].num_parameters(only_trainable=True) == adapters


def test_megatrons_and_torchtitans_settings_make_the_batch():
    config, (options,) = lines_for(LLAMA_8B, gpus=[32], stack="megatron", **WORK)
    assert f"--micro-batch-size {config.local_batch} --global-batch-size 512" in options
    config, (recipe,) = lines_for(LLAMA_8B, gpus=[16], stack="torchtitan", network_gbps=25, **WORK)
    assert config.pp > 1
    assert f"num_tokens_per_train_step = {512 * 4096}\n" in recipe
    assert f"num_pp_microbatches = {config.accumulation}\n" in recipe


@pytest.mark.slow
def test_the_confirming_command_runs(elastic, write):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    write(
        "my model/config.json",
        json.dumps({"model_type": "llama", "num_attention_heads": 2} | sizes),
    )
    found = estimate("my model", "h100", gpus=[16], batch=32, seq_len=16, stack="transformers")
    (line,) = confirming_command(found.job.model, found.layouts[0]).lines
    result = elastic(*shlex.split(line)[1:], "--device", "cpu", "--budget", 1, "--json")
    (point,) = result.json["points"]
    assert (point["gpus"], point["nodes"], point["local_batch"], point["basis"]) == (
        16,
        2,
        2,
        "emulated",
    )


def test_a_batch_that_was_given_in_tokens_is_refused(elastic):
    found = elastic("estimate", LLAMA_8B, "--gpu", "h100", "--batch", 4194304)
    assert "--batch counts sequences" in " ".join(found.err.split())
