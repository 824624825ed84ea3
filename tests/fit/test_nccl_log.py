"""An nccl-tests log gives its true times, or says what it could not read."""

from contextlib import suppress
from pathlib import Path

import pytest
from damage import ROUNDS
from nccl_spellings import PREFIXES, SIZES, as_json, comments, mangled, plain, row, spelled, time_us

from elastic import InputError
from elastic.fit.nccl import parse_nccl_log
from elastic.profiles import Profile

LOGS = Path(__file__).parent / "network_logs"
FOREIGN = [
    "[1740996000.123456] [node1:77 :0]  ucp_context.c:1 UCX  WARN  device 'mlx5_0:1' is absent\n",
    "NCCL version 2.26.2+cuda12.8\n",
    "libfabric:77:1740996000::efa:mr():9<warn> Unable to register 4096 bytes\n",
]


def parsed(text):
    return parse_nccl_log(Path("nccl.log"), text)


def found_in(log):
    return [(t.gpus, t.nodes, t.size_bytes, round(t.time_s * 1e6, 1)) for t in log.timings]


def expected(gpus=4, nodes=2):
    return [(gpus, nodes, size, time_us(size)) for size in SIZES if size]


@pytest.fixture
def fit_with(elastic):
    table = LOGS / "one-gpu.csv"
    return lambda log, *more: elastic("fit", table, "--parameters", 2**26, "--network", log, *more)


@pytest.mark.parametrize(
    ("file", "link", "busbw"),
    [
        ("tag-none.log", "across_nodes", 281.2),
        ("tag-some.log", "across_nodes", 281.2),
        ("stamped-info.log", "across_nodes", 281.2),
        ("prefix-ompi5.log", "across_nodes", 37.5),
        ("rank-prefix.log", "across_nodes", 251.7),
        ("split-div8.log", "inside_node", 455.0),
    ],
)
def test_a_saved_profile_has_the_logs_bandwidth(fit_with, file, link, busbw):
    assert fit_with(LOGS / file).status == 0
    profile = Profile.load("profiles/one-gpu.json")
    assert getattr(profile, link).busbw_gb_per_s == pytest.approx([busbw], abs=0.1)
    assert (getattr(profile, link).gpus_per_node, profile.warnings) == ((8,), ())


def test_groups_inside_nodes_say_nothing_of_the_network(fit_with):
    (profile,) = fit_with(LOGS / "split-div8.log", "--json").json
    assert "split-div8" not in profile["across_nodes"]["source"]
    assert "8 GPUs on 1 node" in profile["assumptions"][-1]


def test_a_log_whose_own_check_failed_is_refused(fit_with):
    assert fit_with(LOGS / "wrong.log").refused("wrong.log", "own check failed", "run it again")


def test_unread_rows_are_counted_beside_every_answer(elastic, fit_with, write):
    text = (LOGS / "tag-none.log").read_text().replace("1819.6", "18?9.6", 1)
    told = "1 of 6 rows in cut.log could not be read (line 25)"
    assert told in fit_with(write("cut.log", text)).err
    assert told in elastic("advise", "one-gpu", "--samples", 1e6).out
    log = parse_nccl_log(Path("cut.log"), text)
    assert (len(log.timings), told in log.warnings[0]) == (5, True)


def test_a_log_of_small_messages_alone_is_doubted(fit_with, write):
    text = "".join((LOGS / "tag-none.log").read_text().splitlines(keepends=True)[:-5])
    assert "stops at messages of 1,048,576 bytes" in fit_with(write("short.log", text)).err


@pytest.mark.parametrize("launcher", PREFIXES)
def test_every_spelling_of_one_log_gives_the_same_times(launcher):
    for seed in range(40):
        log = parsed(spelled(seed, launcher))
        assert (found_in(log), log.warnings) == (expected(12, 3), []), seed


@pytest.mark.parametrize("launcher", PREFIXES)
def test_unknown_text_inside_rows_gives_true_times_and_a_count_or_a_refusal(launcher):
    read = 0
    for seed in range(40):
        with suppress(InputError):
            log = parsed(spelled(seed, launcher, FOREIGN))
            assert set(found_in(log)) <= set(expected(12, 3)), seed
            assert found_in(log) == expected(12, 3) or "could not be read" in log.warnings[0], seed
            read += 1
    assert read >= 20


def test_a_row_that_lands_inside_another_ranks_message_is_read():
    text = plain().replace("     1048576  ", "b:7:9 [1] NCCL INFO Connected all ri     1048576  ")
    assert found_in(parsed(text + "ngs\n")) == expected()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("  1821.1", "   821.1"),
        ("268435456      67108864", "68435456      67108864"),
        (
            "67108864     float     sum      -1   1821.1",
            "67108864     fl?at     sum      -1   1821.1",
        ),
        ("".join(row(2**28, 4)), "   268435456      6710\n"),
        ("".join(row(2**28, 4)), row(2**28, 4)[0] + "\n"),
    ],
)
def test_a_damaged_row_is_counted_once(old, new):
    log = parsed(plain().replace(old, new))
    assert found_in(log) == [one for one in expected() if one[2] != 2**28]
    assert "1 of 6 rows in nccl.log could not be read (line 15)" in log.warnings[0]


def test_a_piece_of_a_small_messages_time_is_not_taken_for_the_whole():
    cut = "".join(row(8, 4)).replace("31.5", "3NCCL version 2.26.2\n1.5")
    log = parsed(plain().replace("".join(row(8, 4)), cut))
    assert found_in(log) == expected()[1:]
    assert "1 of 6 rows" in log.warnings[0]


def test_times_from_ten_seconds_up_have_two_digits():
    text = "".join(comments("ab")) + "17179869184 4294967296 float sum -1 1.2e+07 1.38 1.38 N/A\n"
    assert found_in(parsed(text)) == [(2, 2, 2**34, 1.2e7)]


@pytest.mark.parametrize("program", [None, "all_reduce_perf", "/opt/our_test"])
@pytest.mark.parametrize(
    ("group_of", "shape"),
    [(lambda rank: rank // 4, (4, 1)), (lambda rank: rank % 4, (2, 2)), (lambda r: r & 2, (4, 2))],
    ids=["DIV 4", "MOD 4", "AND 2"],
)
def test_the_times_are_those_of_one_group(group_of, shape, program):
    log = parsed(plain("aaaabbbb", shape[0], program=program, group_of=group_of))
    assert (found_in(log), log.warnings) == (expected(*shape), [])
    assert "NCCL_TESTS_SPLIT" in log.assumptions[0]


def copies(gpus):
    """As a program built without MPI prints under mpirun."""
    first, second = comments("a" * gpus), comments("b" * gpus)
    ranks = [line.replace("Pid    401", "Pid    400") for line in first[4:] + second[4:]]
    return "".join(first[:4] + second[:4] + ranks + row(2**28, gpus) * 2)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (plain("aaaabb", 4, group_of=lambda rank: rank // 4), "groups in nccl.log differ"),
        (copies(2), "ran by itself, with 2 GPUs on 1 node"),
        (plain() + plain(errors="64"), "1 of 2 runs in nccl.log could not be used: its own check"),
        (plain() + plain(errors="64", program="all_gather_perf"), "another collective"),
        (plain() + "# Avg bus bandwidth    : 1.5 FAILED\n", '"Avg bus bandwidth FAILED"'),
        (plain() + "b: Test NCCL failure common.cu:9 'remote process exited'\n", "NCCL failure"),
        (as_json().replace('"time": 38.5', '"time": "nan"', 1), "1 of 6 rows"),
    ],
)
def test_what_spoils_a_usable_log_is_a_warning(text, phrase):
    (warning,) = parsed(text).warnings
    assert phrase in warning


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (plain(errors="1.04858e+06"), "own check failed"),
        (plain().replace("0\n", "3\n"), "own check failed"),
        (plain() + "# Out of bounds values : 248 FAILED\n", "own check failed"),
        (plain().replace("time  algbw", "cputime  algbw"), "without -C 1"),
        (plain().replace("Rank  2", "..."), "Rank lines are missing"),
        (plain().replace("Rank  3 ", "Rank  3 UCX WARN\n"), "Rank lines are missing or cut"),
        (plain(gpus=16), "list 4 GPUs"),
        (plain("ab", 1, group_of=lambda rank: rank), "each of its groups ran on one GPU"),
        (copies(1), "MPI=1"),
        (plain().replace(".", ","), "none of its 6 rows could be read"),
        (as_json(out_of_bounds={"count": 2, "okay": "false"}), "own check failed"),
        (as_json().replace('"nwrong": 0.0', '"nwrong": 5.0'), "own check failed"),
        (as_json().replace('"time"', '"cpu_time"'), "without -C 1"),
        (as_json(args=["all_gather_perf"]), "another collective"),
        (as_json().replace("hostname", "host"), "field config.devices.0.hostname"),
        (as_json()[:-40], "truncated"),
    ],
)
def test_a_log_that_cannot_be_trusted_is_refused(text, phrase):
    with pytest.raises(InputError, match=rf"nccl\.log.*{phrase}"):
        parsed(text)


@pytest.mark.parametrize("name", ["out.json", "out.json.0"])
def test_json_output_is_read_with_all_of_each_processes_gpus(fit_with, write, name):
    assert found_in(parsed(as_json())) == expected()
    (profile,) = fit_with(write(name, as_json()), "--json").json
    assert profile["across_nodes"]["gpus_per_node"] == [2]


def test_any_damage_gives_possible_timings_or_a_refusal():
    read = 0
    for seed in range(15 * ROUNDS):
        with suppress(InputError):
            timings = parsed(mangled(seed)).timings
            assert timings, seed
            assert all(1 <= t.nodes <= t.gpus > 1 and 0 < t.time_s < 1e6 for t in timings), seed
            read += 1
    assert 3 * ROUNDS < read < 14 * ROUNDS


@pytest.mark.parametrize(
    "unit",
    [
        " ",
        "\n",
        "1",
        "1 ",
        "1.0 ",
        "a",
        ":1",
        "[",
        "# Rank ",
        "NCCL INFO ",
        "a:1:1 [0] NCCL WARN\n",
    ],
)
def test_a_long_run_of_one_thing_is_passed_over(unit):
    """A pattern that backtracked over these would take hours."""
    filler = unit * (300_000 // len(unit))
    text = f"{plain()}x{filler}x:1:1 [0] NCCL INFO {filler}x\n"
    assert found_in(parsed(text)) == expected()
