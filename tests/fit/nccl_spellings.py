"""One made-up all-reduce, as nccl-tests' versions print it and as launchers pass it on."""

import json
import random

SIZES = [0, 8, 4096, 2**20, 2**24, 2**28, 2**32]
LAYOUTS = ["no root", "usual", "timestamps", "per iteration", "bitwise"]
# Each is given the rank, its host and a count of the writes so far.
PREFIXES = {
    "none": lambda rank, host, tick: "",
    "Open MPI 4": lambda rank, host, tick: f"[1,{rank}]<stdout>:",
    "Open MPI 5": lambda rank, host, tick: f"[prterun-{host}-77@1,{rank}]<stdout>: ",
    "Open MPI, stamped": lambda rank, host, tick: (
        f"Mon Mar  3 10:00:{tick % 60:02} 2025[1,{rank}]<stdout>:"
    ),
    "MPICH": lambda rank, host, tick: f"[{rank}] ",
    "srun": lambda rank, host, tick: f"{rank:2}: ",
    "srun, few tasks": lambda rank, host, tick: f"{rank % 10}: ",
    "torchrun": lambda rank, host, tick: f"[default{rank}]:",
    "pdsh": lambda rank, host, tick: f"{host}: ",
    "kubectl": lambda rank, host, tick: (
        f"[pod/{host}/main] 2025-03-03T10:00:{tick % 60:02}.{tick * 7919 % 10**9}Z "
    ),
    "docker": lambda rank, host, tick: f"2025-03-03T10:00:{tick % 60:02}.{tick * 7919:09}Z ",
    "compose": lambda rank, host, tick: f"\x1b[36mworker-{rank}  | \x1b[0m",
    "ray": lambda rank, host, tick: f"(worker{rank}, rank={rank}, pid={990 + rank}) ",
    "ts": lambda rank, host, tick: f"{1740996000 + tick}.{tick * 31:06} ",
    "syslog": lambda rank, host, tick: f"Mar  3 10:00:{tick % 60:02} {host} job[{99 + rank}]: ",
    "buildkit": lambda rank, host, tick: f"#12 {tick / 7:.3f} ",
}
STAMPS = ["", "[2025-03-03 10:00:00] ", "[2025-03-03 10:00:00.123] ", "2025-03-03T10:00:00Z "]
MESSAGES = [
    "{}:400:412 [0] NCCL INFO Channel 00/02 :    0   1   2   3\n",
    "{}:400:412 [3] NCCL INFO AllReduce: opCount 0 count 262144 datatype 7 op 0 root 0\n",
    "{}:400:412 [0] NCCL INFO 1048576 Bytes -> Algo 1 proto 2 time 37.000000\n",
    "{}:400:412 [1] misc/socket.cc:49 NCCL WARN retrying, max 20 times\n",
    "{}:400:412 [1] 12.500000 enqueue.cc:9 NCCL TRACE float sum\n",
]


def time_us(size):
    return round(31.5 + size / 1.5e5, 1)


def comments(hosts, *, program="all_reduce_perf", group_of=lambda rank: 0):
    lines = [f"# Collective test starting: {program}"] if program else []
    lines += ["# nThread 1 nGpus 1 minBytes 0 maxBytes 4294967296 step: 2(factor)", "#"]
    lines += ["# Using devices"] + [
        f"#  Rank {rank:2} Group {group_of(rank):2} Pid {400 + rank:6} on {host:>10} "
        f"device {rank % 8:2} [0000:1{rank % 8}:00] Made-up GPU"
        for rank, host in enumerate(hosts)
    ]
    lines += ["#  size  count  type  redop  root  time  algbw  busbw  #wrong"]
    return [f"{line}\n" for line in lines]


def row(size, gpus, layout="usual", errors="0"):
    """In the pieces that it is printed in. In place, it is a little slower."""
    root = "" if layout == "no root" else "      -1"
    pieces = [f"{size:12}  {size // 4:12}     float     sum{root}"]
    for time in (time_us(size), time_us(size) + 1):
        algbw = size / time / 1e3
        shown = "2e-07" if layout == "no root" else errors
        pieces += [f"  {time:7.1f}  {algbw:6.2f}  {algbw * 2 * (gpus - 1) / gpus:6.2f}  {shown:>6}"]
        if layout == "per iteration":
            pieces.append(f"  {time - 1:7.2f}  {time + 9:7.2f}  {time + 8:7.2f}     1.50")
        if layout == "bitwise":
            pieces.append("         0")
    return [*pieces, "  2025-03-03 10:00:00\n" if layout == "timestamps" else "\n"]


def plain(hosts=("a", "a", "b", "b"), gpus=None, errors="0", **header):
    rows = (piece for size in SIZES for piece in row(size, gpus or len(hosts), errors=errors))
    return "".join([*comments(hosts, **header), *rows])


def spelled(seed, launcher, foreign=()):
    """12 GPUs on 3 nodes. `foreign` lines, of no known shape, land where NCCL's own do."""
    draw = random.Random(seed)
    name = draw.choice(["node{}", "ip-10-0-0-{}", "3f2a9c0{}be", "gpu{}.example.org"])
    hosts = [name.format(rank // 4) for rank in range(12)]
    layout, stamp = draw.choice(LAYOUTS), draw.choice(STAMPS)
    cut_share, tags_pieces = draw.choice([0, 0.2, 1]), draw.random() < 0.5
    pieces = comments(hosts, program=draw.choice([None, "all_reduce_perf"]))
    pieces += [piece for size in SIZES for piece in row(size, 12, layout)]
    pieces += ["# Out of bounds values : 0 OK\n"] * draw.randrange(2)
    written = []

    def write(text, rank=0, is_tagged=True):
        for part in text.splitlines(keepends=True):
            if is_tagged or not written or written[-1].endswith("\n"):
                part = PREFIXES[launcher](rank, hosts[rank], len(written)) + part
            written.append(part)

    for piece in pieces:
        # Comments are printed whole, though a full buffer may cut one too.
        if draw.random() < (cut_share / 10 if piece[0] == "#" else cut_share):
            cut, rank = draw.choice([0, draw.randrange(len(piece))]), draw.randrange(12)
            write(piece[:cut], is_tagged=tags_pieces)
            message = stamp + draw.choice(MESSAGES).format(hosts[rank].split(".")[0])
            if foreign:
                message = draw.choice(foreign)
            elif "WARN" in message:
                message = f"\n{message}"
            write(message, rank, tags_pieces)
            piece = piece[cut:]
        write(piece, is_tagged=tags_pieces)
    return "".join(written).replace("\n", draw.choice(["\n", "\r\n"]))


def as_json(hosts=("a", "b"), each=2, **changes):
    """It lists one device for each process, and spells its booleans as text."""
    gpus = len(hosts) * each

    def half(size):
        algbw = size / time_us(size) / 1e3
        busbw = algbw * 2 * (gpus - 1) / gpus
        return {"time": time_us(size), "alg_bw": algbw, "bus_bw": busbw, "nwrong": 0.0}

    devices = [
        {"rank": at * each, "group": 0, "pid": 7, "hostname": host} for at, host in enumerate(hosts)
    ]
    head = {"type": "float", "redop": "sum", "root": "    -1"}
    content = {
        "version": 1,
        "args": ["./build/all_reduce_perf", "-J", "out.json"],
        "config": {"nthreads": 1, "ngpus": each, "devices": devices},
        "results": [
            {"size": size, **head, "out_of_place": half(size), "in_place": half(size)}
            for size in SIZES
        ],
        "out_of_bounds": {"count": 0, "okay": "true"},
    }
    return json.dumps(content | changes)


def mangled(seed):
    """A log with some stretches dropped, repeated or replaced."""
    draw = random.Random(seed)
    text = as_json() if seed % 4 == 0 else spelled(seed, draw.choice(list(PREFIXES)))
    odd = ["0", "-1", "9" * 30, "1e999", "nan", "null", "٣", "²", "\0", "\r", "\n", '"', "[", "\\"]
    odd += ["NCCL INFO", "# Rank 0 on x device", "# nThread 1 nGpus 1", " 0.00 ", " 8 2 float "]
    for _ in range(draw.choice([1, 1, 3, 30])):
        start, other = draw.randrange(len(text) + 1), draw.randrange(len(text) + 1)
        new = draw.choice(["", draw.choice(odd), draw.choice(odd), text[other : other + 80]])
        text = text[:start] + new + text[start + draw.choice([0, 1, 3, 200]) :]
    return text
