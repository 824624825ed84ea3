"""What an audit says would help, and how to ask Slurm for it."""

import getpass
import shlex
import time
from pathlib import Path

import made_up_site
import pytest
from real_slurm import apply_setting
from slurm_cluster import slurm_cluster

from elastic.audit import NewType, audit
from elastic.clusters import ClusterSpec, Limit, Pool
from elastic.compare import Execution
from elastic.sites.slurm import changes
from elastic.traces import read_trace, trace_from_columns

EXAMPLES = Path(__file__).parents[2] / "examples"
HERE = Execution(workers=1)
HOUR = 3600


def audited(spec, new_types=(), **columns):
    columns = {"submit_time": [0] * len(columns["gpus"])} | columns
    trace = trace_from_columns(**columns)
    return audit(trace, cluster=spec, buy_gpus=[8], new_types=new_types, execution=HERE)


def only(found, kind):
    return [one for one in found.changes if one.kind == kind]


def test_the_examples_are_those_of_the_made_up_site():
    assert (EXAMPLES / "campus.txt").read_text() == made_up_site.export(400)
    assert (EXAMPLES / "cluster.toml").read_text() == made_up_site.cluster_file()


@pytest.mark.parametrize("cluster", [EXAMPLES / "cluster.toml", None])
def test_a_limit_is_found_to_be_the_cause_and_gpus_not_to_help(cluster, monkeypatch, write):
    found = audit(read_trace(EXAMPLES / "campus.txt"), cluster=cluster, execution=HERE)
    assert found.baseline_check.matches
    assert [(one.kind, one.subject) for one in found.changes[:2]] == [("limit", "genomics")] * 2
    assert [one.kind for one in found.recommended()] == ["limit", "limit", "elastic"]
    assert {one.subject for one in only(found, "gpus")} == {"a100", "h100"}
    assert max(one.gain for one in only(found, "gpus")) < 0.1
    # The site's own scheduler says what doubling the limit would really do.
    monkeypatch.setitem(made_up_site.LIMITS, "genomics", 16)
    real_s = read_trace(write("doubled.txt", made_up_site.export(400))).logged_wait_s.mean()
    assert found.changes[1].avg_wait_s == pytest.approx(real_s, rel=0.25)


def test_a_limit_doubled_and_lifted_with_who_loses():
    spec = ClusterSpec((Pool("gpu", 8, 8),), (), (Limit({"account": ("bio",)}, 2),), name="tern")
    found = audited(
        spec,
        gpus=[2, 2, 2, 2, 4],
        duration=[HOUR] * 5,
        wait_time=[0, HOUR, 2 * HOUR, 3 * HOUR, 0],
        account=["bio"] * 4 + ["nlp"],
    )
    doubled, lifted = only(found, "limit")  # the gentler leads, since it gains nearly as much
    assert (found.baseline.avg_wait_s, found.baseline_check.matches) == (6 * HOUR / 5, True)
    assert (doubled.avg_wait_s, doubled.losers) == (2 * HOUR / 5, ())
    assert (doubled.is_harsh, lifted.is_harsh) == (False, True)
    assert doubled.setting == (
        "sacctmgr modify account where name='bio' cluster='tern' set GrpTRES='gres/gpu=4'"
    )
    assert (lifted.avg_wait_s, lifted.gain) == pytest.approx((HOUR / 5, 5 / 6))
    assert [(g.name, g.jct_change_s) for g in lifted.losers if g.by == "account"] == [("nlp", HOUR)]
    assert [(g.name, g.avg_wait_s) for g in lifted.winners if g.by == "account"] == [("bio", 0)]


def test_overflow_and_purchases_by_their_gain_for_the_money():
    old = Pool("old", 8, 8, "v100", ("old",), speed=0.5, price=1)
    found = audited(
        ClusterSpec((old, Pool("new", 8, 8, "a100", ("new",), price=3))),
        [NewType("b200", speed=2, price=4)],
        gpus=[8, 8],
        duration=[4 * HOUR] * 2,
        wait_time=[0, 4 * HOUR],
        partition=["old"] * 2,
        gpu_type=["v100"] * 2,
    )
    (overflow,) = only(found, "overflow")  # and none to the slower pool
    assert (overflow.subject, overflow.avg_wait_s, overflow.avg_jct_s) == ("old", 0, 3 * HOUR)
    assert overflow.setting == "sbatch --partition='old,new'"
    # Over the log's 4 hours, 8 more old GPUs cost 32 and save 4 hours; b200s, 128 and 7.
    assert {
        one.subject: (one.monthly_cost, one.hours_saved_per_1000) for one in only(found, "gpus")
    } == {
        "old": (8 * 730, pytest.approx(4000 / 32)),
        "new": (24 * 730, 0),
        "b200": (32 * 730, pytest.approx(7000 / 128)),
    }


def test_tighter_time_limits_let_a_short_job_fill_a_gap():
    found = audited(
        ClusterSpec((Pool("gpu", 8, 8),)),
        submit_time=[0, 10, 20],
        gpus=[4, 8, 4],
        duration=[5 * HOUR, HOUR, HOUR],
        time_limit=[5 * HOUR, HOUR, 48 * HOUR],
        partition=["gpu"] * 3,
    )
    honest, capped = only(found, "time_limits")
    assert found.baseline.avg_wait_s == (11 * HOUR - 30) / 3
    assert honest.avg_wait_s == (5 * HOUR - 10) / 3
    # Five hours from 20 s would still delay the large job.
    assert (capped.gain, capped.setting) == (0, 'PartitionName="gpu" MaxTime=0-05:00:00')


def test_only_nodes_that_nobody_would_miss_are_retired():
    pools = Pool("a", 64, 8, partitions=("a",), price=1), Pool("b", 16, 8, partitions=("b",))
    found = audited(
        ClusterSpec(pools),
        submit_time=[0] * 5 + [9 * HOUR],
        gpus=[8] * 6,
        duration=[HOUR] * 6,
        wait_time=[0] * 6,
        partition="aaabba",
    )
    assert [(one.pool, one.nodes, one.monthly_saving) for one in found.retirements] == [
        ("a", 5, 40 * 730)
    ]


def test_a_baseline_that_misses_the_log_is_said_first_and_nothing_is_recommended(elastic, write):
    rows = "".join(f"{100 * at},7200,1000,1\n" for at in range(6))
    log = write("log.csv", "submit_time,wait_time,duration,gpus\n" + rows)
    cluster = write("site.toml", '[[pools]]\nname = "gpu"\nnodes = 4\ngpus_per_node = 8\n')
    arguments = "audit", log, "--cluster", cluster, "--workers", 1
    said, found = elastic(*arguments).out, elastic(*arguments, "--json").json
    assert said.startswith("The replay does not match the log. So no change is recommended.\n")
    assert said.splitlines()[1].startswith("Caution: The replayed jobs really waited 2.0 h")
    for part in (said.partition("What would help\n")[2], found["warnings"][0]):
        assert part.startswith("The replay does not match the log. Jobs really waited 2.0 h")
    assert (found["baseline_check"]["matches"], found["retirements"]) == (False, [])
    assert "no change is recommended" in said


def test_a_page_names_users_only_if_asked(elastic, write):
    rows = "".join(f"0,{HOUR * at},{HOUR},2,mallory,mallory\n" for at in range(4))
    header = "submit_time,wait_time,duration,gpus,user,account\n"
    log = write("log.csv", header + rows + f"0,0,{HOUR},4,trent,physics\n")
    pool = '[[pools]]\nname = "gpu"\nnodes = 1\ngpus_per_node = 8\n'
    today = write("a.toml", pool + '[[limits]]\nuser = "mallory"\nmax_gpus = 2\n')
    for command in (["audit"], ["compare", "--cluster", write("b.toml", pool)]):
        arguments = command[0], log, "--cluster", today, *command[1:], "--workers", 1
        assert "mallory" in elastic(*arguments, "--report", "sent.html").out
        elastic(*arguments, "--report", "kept.html", "--user-names")
        sent, kept = (Path(name).read_text() for name in ("sent.html", "kept.html"))
        assert [(name in sent, name in kept) for name in ("mallory", ">trent<", "physics")] == [
            (False, True),
            (False, True),
            (True, True),
        ]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--price", "a10=2"], "Did you mean a100"),
        (["--price", "cheap"], "--price cheap is not a number"),
        (["--price", "0"], "--price"),
        (["--buy", "0"], "--buy takes counts"),
        (["--new-type", "b200"], "needs a speed and a price"),
        (["--new-type", "b200:speed=0,price=1"], "a speed from 0.001"),
        (["--new-type", "H100:speed=2,price=1"], "has that already"),
    ],
)
def test_a_bad_option_is_refused(elastic, options, phrase):
    assert elastic("audit", EXAMPLES / "campus.txt", *options).refused(phrase)


def test_a_name_stays_one_word_or_gets_no_line():
    line = changes.limit_line({"account": "a b;$(date)"}, {"max_jobs": 4}, "normal", None, "c")
    assert shlex.split(line)[3:] == ["where", "name=a b;$(date)", "cluster=c", "set", "GrpJobs=4"]
    for name in ("it's", "a,root", "a\nb", ""):
        assert changes.limit_line({"account": name}, {"max_jobs": 4}, "normal") is None
    assert changes.max_time_line('a" Nodes="x', 30) is None


@pytest.mark.slow
def test_a_real_slurm_takes_the_lines():
    me = getpass.getuser()
    cases = [
        ({"account": "bio"}, "assoc where account=bio user= format=GrpTRES,GrpJobs"),
        ({"user": me, "account": "nlp"}, f"assoc where user={me} format=GrpTRES,GrpJobs"),
        ({"user": "*", "account": "nlp"}, f"assoc where user={me} format=GrpTRES,GrpJobs"),
        ({"user": "*"}, "qos format=MaxTRESPU,MaxJobsPU"),
        ({"account": "*", "qos": "normal"}, "qos format=MaxTRESPA,MaxJobsPA"),
        ({"qos": "normal"}, "qos format=GrpTRES,GrpJobs"),
    ]
    with slurm_cluster(gpus={"a100": 4}, accounts={"bio": "", "nlp": ""}) as slurm:
        for on, shown in cases:
            for most, expected in ((6, ["gres/gpu=6", "6"]), (None, [])):
                line = changes.limit_line(on, {"max_gpus": most, "max_jobs": most}, "normal")
                assert not slurm.run("sh", "-c", f"{line} --immediate").returncode, line
                cells = slurm.run("sacctmgr", "-nP", "show", *shown.split()).stdout
                assert cells.replace("|", " ").split() == expected, line
        with Path(slurm.env["SLURM_CONF"]).open("a") as config:
            config.write(changes.max_time_line("extra", 30) + " Nodes=ALL DefMemPerCPU=100\n")
        assert not slurm.run("scontrol", "reconfigure").returncode
        assert "MaxTime=1-06:00:00" in slurm.run("scontrol", "show", "partition", "extra").stdout
        job = "--account=bio --time=1 --output=/dev/null --wrap=true"
        line = changes.partitions_line(["main", "extra"])
        assert "Submitted" in slurm.run("sh", "-c", f"{line} {job}").stdout


@pytest.mark.slow
def test_on_a_real_slurm_a_line_changes_one_limit_of_one_cluster():
    me, show = getpass.getuser(), "-nP show assoc where account=bio format=Cluster,User,Partition,"
    with slurm_cluster(gpus={"a100": 4}, accounts={"bio": "MaxJobs=1"}) as slurm:

        def rows(fields):
            return set(slurm.run("sacctmgr", *(show + fields).split()).stdout.split())

        for command in (
            "add cluster other",
            "add account bio cluster=other",
            f"add user {me} account=bio cluster=test partition=main MaxJobs=3",
        ):
            assert not slurm.run("sacctmgr", "-i", *command.split()).returncode
        on_user = {"user": me, "account": "bio"}
        apply_setting(slurm, changes.limit_line(on_user, {"max_jobs": 2}, "normal", "MaxJobs"))
        apply_setting(slurm, changes.limit_line({"account": "bio"}, {"max_gpus": 8}, "", "GrpTRES"))
        assert rows("MaxJobs,GrpJobs,GrpTRES") == {
            "test|||1||gres/gpu=8",
            f"test|{me}||2||",
            f"test|{me}|main|3||",
            "other|||||",
        }


@pytest.mark.slow
def test_on_a_real_slurm_the_cap_cuts_requests_and_owners_get_their_nodes_back():
    preempting = "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE"
    site = {"gpus": {"a100": 4}, "partitions": {"gpu": 1, "lab": 1}, "settings": preempting}
    with slurm_cluster(**site) as slurm:

        def submitted(options, field):
            common = "--parsable", "--output=/dev/null", "--wrap=sleep 200"
            job = slurm.run("sbatch", *options.split(), *common).stdout.strip()
            return job, slurm.run("squeue", "-h", "-j", job, "-o", field).stdout.strip()

        apply_setting(slurm, changes.cap_script(8, 10, 4, ["gpu"]))
        for options, expected in {
            "-p gpu --gres=gpu:1 -c 28 --mem=100G": "8 10G",
            "-p gpu --gres=gpu:a100:2 -c 28 --mem=5G": "16 5G",
            "-p gpu --gpus-per-node=2 --ntasks-per-node=2 -c 14 --mem=0": "16 20G",
            "-p gpu --gpus=1 -c 4 --mem=1G": "4 1G",
            "-p gpu --gres=gpu:1 -c 4 --mem-per-cpu=20G": "4 2.50G",
            "-p gpu -c 28 --mem=100G": "28 100G",
            "-p lab --gres=gpu:1 -c 28 --mem=100G": "28 100G",
        }.items():
            assert submitted(f"--hold {options}", "%C %m")[1] == expected, options
        for options in "-n 16", "--ntasks-per-node=16", "--exclusive":
            assert not submitted(f"--hold -p gpu --gres=gpu:1 --mem=1G {options}", "")[0], options
        job, _ = submitted("--hold -p gpu --gres=gpu:1 --mem-per-gpu=100G", "")
        assert "gpu:10240" in slurm.run("scontrol", "show", "job", job).stdout

        def place_of(job, expected):
            deadline = time.monotonic() + 60
            while slurm.run("squeue", "-h", "-j", job, "-o", "%T %N").stdout.strip() != expected:
                assert time.monotonic() < deadline
                time.sleep(0.3)

        create, use = changes.scavenger_lines("gpu", ["lab"]).splitlines()
        apply_setting(slurm, create)
        place_of(submitted("-p gpu --gres=gpu:4 --mem=1G", "")[0], "RUNNING gpu0")
        guest, _ = submitted(f"{' '.join(shlex.split(use)[1:])} --gres=gpu:4 --mem=1G", "")
        place_of(guest, "RUNNING lab0")
        place_of(submitted("-p lab --gres=gpu:4 --mem=1G", "")[0], "RUNNING lab0")
        place_of(guest, "PENDING")
