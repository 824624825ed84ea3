"""Profiling scripts as they are, through a real torchrun."""

from pathlib import Path

import pytest
import scripts

from elastic.profiler import Settings
from elastic.profiler.workloads.user_code import Script
from elastic.profiles import Measurements
from elastic.profiles.parallel import ParallelConfig

slow = pytest.mark.slow
STEP_S = pytest.approx(0.04 + 0.0025 * 8, rel=0.3)


@pytest.fixture
def profiled(elastic, write):
    def run(text, options, arguments="", name="train.py"):
        write(name, text)
        ours = "--name", "t", "--device", "cpu", "--json", *options.split()
        return elastic("profile", *ours, "--", name, *arguments.split())

    return run


def nothing_was_saved():
    saved = (path for path in Path().rglob("*") if path.suffix in (".pt", ".ckpt", ".safetensors"))
    return all(path.parts[0] == "profiles" for path in saved) and not Path("out").exists()


@slow
@pytest.mark.alone
def test_each_count_and_batch_is_timed_and_a_rerun_resumes(profiled):
    arguments = "--batch={batch} --read 0.005"
    found = profiled(scripts.PLAIN, "--gpus 1,2 --batch-sizes 8", arguments).json
    assert [(p["gpus"], p["local_batch"]) for p in found["points"]] == [(1, 8), (2, 8)]
    for point in found["points"]:
        assert (point["compute_time"], point["data_time"]) == (STEP_S, pytest.approx(0.04, rel=0.3))
    assert found["points"][1]["weights_agree"]
    assert found["points"][1]["no_sync_step_times"]
    assert (found["parameters"], len(found["restarts"])) == (16 * 17 + 17, 2)
    assert {one["gpus"] for one in found["all_reduce"]} == {2}
    assert nothing_was_saved()

    again = profiled(scripts.PLAIN, "--gpus 1 --batch-sizes 8,24", arguments).json
    assert again["points"][::2] == found["points"]
    assert again["points"][1]["compute_time"] == pytest.approx(0.1, rel=0.3)
    assert profiled(scripts.PLAIN, "--gpus 1", "--batch {batch}").refused("another setup")


@slow
@pytest.mark.parametrize("framework", ["PLAIN", "ACCELERATE", "TRAINER", "LIGHTNING"])
@pytest.mark.alone
def test_accumulation_under_each_framework_with_the_batch_from_the_loader(profiled, framework):
    found = profiled(getattr(scripts, framework), "--gpus 2", "--passes 2").json
    ((point,), workload) = found["points"], found["setup"]["workload"]
    assert (point["gpus"], point["local_batch"], point["passes"]) == (2, 8, 2)
    assert (point["step_time"], point["weights_agree"]) == (STEP_S, True)
    assert workload["precision"] == ("bf16" if framework == "ACCELERATE" else "fp32")
    assert nothing_was_saved()


@slow
@pytest.mark.alone
def test_fsdp_is_recognised_and_its_communication_is_unknown(profiled):
    found = profiled(scripts.PLAIN, "--gpus 2", "--wrap fsdp").json
    assert (found["setup"]["workload"]["strategy"], found["parameters"]) == ("fsdp", 289)
    assert (found["points"][0]["step_time"], found["points"][0]["sync_time"]) == (STEP_S, None)
    assert found["sharding"]


@slow
@pytest.mark.alone
def test_loaders_that_fall_behind_are_not_hidden_by_what_they_prefetched(profiled):
    found = profiled(scripts.PLAIN, "--gpus 1", "--workers 4 --read 0.05").json
    point = found["points"][0]
    assert (point["step_time"], point["compute_time"]) == (pytest.approx(0.1, rel=0.15), STEP_S)
    assert found["setup"]["workload"]["loader_workers"] == 4


@slow
@pytest.mark.parametrize(
    ("framework", "count"), [("PLAIN", 160), ("TRAINER", 20), ("LIGHTNING", 320)]
)
@pytest.mark.alone
def test_what_a_script_saves_is_kept_apart(profiled, framework, count):
    (point,) = profiled(getattr(scripts, framework), "--gpus 2", f"--count {count}").json["points"]
    assert point["step_time"] == STEP_S
    assert nothing_was_saved()
    kept = Path("profiles/t.logs").glob("gpus2-*/files/**/*")
    assert {".pt", ".ckpt", ".safetensors"} & {path.suffix for path in kept}


@slow
def test_a_module_gets_its_arguments_as_they_are(elastic, write):
    write("pkg/__main__.py", "import sys; open('seen', 'w').write(repr(sys.argv[1:]))\n")
    odd = "a b", "$(touch ran); `x`", '{"k": 1}', "--name", "*"
    found = elastic(
        "profile", "--gpus", 1, "--batch-sizes", 4, "--", "-m", "pkg", *odd, "n={batch}"
    )
    assert found.refused("ended without one step of a torch.optim optimizer")
    (seen,) = Path("profiles").glob("pkg.logs/gpus1-batch4-*/files/seen")
    assert seen.read_text() == repr([*odd, "n=4"])


@slow
@pytest.mark.parametrize(
    ("options", "arguments", "phrase"),
    [
        (
            "--gpus 2",
            "--wrap alone",
            "trains 2 separate copies of its model: it ignores the process",
        ),
        ("--gpus 2", "--wrap logging", "separate copies of its model: their weights differ"),
        ("--gpus 1", "--count 24", "ended after only 3"),
        ("--gpus 1", "--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--gpus 2 --batch-sizes 4", "--batch {global_batch}", "batch of 4, and its loader gave 8"),
    ],
)
def test_a_script_that_cannot_be_timed_is_told_why(profiled, options, arguments, phrase):
    assert profiled(scripts.PLAIN, options, arguments).refused(phrase)
    assert nothing_was_saved()


@slow
def test_a_failure_shows_the_scripts_own_traceback(profiled):
    found = profiled("def load():\n    return {}['labels']\nload()\n", "--gpus 2")
    assert found.refused("train.py failed on 2 CPU workers", "KeyError: 'labels'")
    assert found.err.count('File "train.py", line 2, in load') == 1
    assert "runpy" not in found.err


@slow
def test_a_script_that_never_steps_is_shown_where_it_was(profiled):
    found = profiled("import time\ntime.sleep(600)\n", "--gpus 1 --timeout 3")
    assert found.refused("took no step of a torch.optim optimizer in 3 s")
    assert 'File "train.py", line 2' in found.err


@slow
def test_running_out_of_memory_or_crashing_costs_one_point(profiled):
    faults = "if args.batch == 4: os.abort()\nhoard = torch.ones(args.batch // 16 * 10**9)\n"
    text = scripts.PLAIN.replace("model = Net()", faults + "model = Net()")
    found = profiled(
        text, "--gpus 1 --batch-sizes 4,8,16,32 --memory-limit 1", "--batch {batch}"
    ).json
    assert [point["local_batch"] for point in found["points"]] == [8]
    assert [(f["local_batch"], f["kind"]) for f in found["failures"]] == [
        (4, "crash"),
        (16, "out_of_memory"),
    ]
    assert "rank 0 was ended by a signal (Abort" in found["failures"][0]["message"]
    assert Measurements.load("profiles/t.measurements.json").failures


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("", "Give either --model, or after --"),
        ("--model resnet18 -- train.py", "Give either"),
        ("-- absent.py", "no Python file 'absent.py'"),
        ("-- -m absent", "no Python module 'absent'"),
        ("-- torchrun train.py", "Leave out torchrun"),
        ("--allow-writes absent -- train.py", "absent is not a folder"),
        ("--model resnet18 --allow-subprocesses", "are for a script"),
        ("--batch-sizes 8 -- train.py", "Put {batch} among its arguments"),
        ("--batch-sizes 8 -- train.py name=run-${batch}", "Put {batch} among its arguments"),
        ("--precision bf16 -- train.py", "--precision is for the script itself"),
    ],
)
def test_a_wrong_command_is_refused_at_once(elastic, write, words, phrase):
    write("train.py", "")
    assert elastic("profile", *words.split()).refused(phrase)


def test_placeholders_are_filled_in_and_arguments_are_not_stored(write):
    write("train.py", "")
    words = "python3 train.py {batch}/{global_batch} {gpus_per_node}x{nodes} {other} --key=secret"
    words += " {gpus}-${batch}"
    script = Script(Settings(script=words.split()))
    assert script.arguments_for(ParallelConfig(8, 2, 16)) == [
        "16/128",
        "4x2",
        "{other}",
        "--key=secret",
        "8-${batch}",
    ]
    assert "secret" not in str(script.fields)
