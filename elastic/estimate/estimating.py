"""From a model, its work and some types of GPU to one recommended layout and its runners-up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from elastic.common.defaults import PRICE_PER_GPU_HOUR
from elastic.common.diagnostics import ASSUMPTION, DOUBT, KEY_ASSUMPTION, WARNING, Diagnostic
from elastic.common.errors import InputError, require_known, require_positive
from elastic.common.files import StrPath
from elastic.common.money import DOLLARS, exact_money, require_currency
from elastic.estimate.architectures import Model, read_model
from elastic.estimate.calibration import calibrate
from elastic.estimate.estimator import Estimator
from elastic.estimate.measured_runs import read_measured_runs
from elastic.estimate.ranking import best_first
from elastic.estimate.results import Layout, Misfit, Remedy, TrainingEstimate
from elastic.estimate.runs import Precision, Stack
from elastic.estimate.search import Framework, Job, fewest_that_fit, search, usual_counts
from elastic.fit.advice import Goal
from elastic.profiles.gpu_types import GpuType, read_gpu_types, require_gpu_type
from elastic.profiles.measurements import MAX_GPUS, LoraTargets

_USUAL_SEQ_LEN, _USUAL_TOKENS, _USUAL_LORA_RANK = 4096, 1e9, 16
# A batch that is not given makes about so many steps, and holds between so many tokens.
_USUAL_STEPS, _USUAL_BATCH_TOKENS = 4000, (2**16, 2**22)
_MOST_SEQ_LEN, _MOST_BATCH, _MOST_COUNTS = 10**8, 10**9, 200
_MOST_MISFITS = 3  # for each type of GPU


def estimate(
    model: StrPath,
    gpu: str | Sequence[str],
    *,
    gpus: Sequence[int] | None = None,
    seq_len: int | None = None,
    batch: int | None = None,
    tokens: float | None = None,
    deadline_s: float | None = None,
    budget: float | None = None,
    prices: Mapping[str, float] | None = None,
    currency: str = DOLLARS,
    stack: Framework | None = None,
    precision: Precision = "bf16",
    fused_loss: bool = False,
    lora_rank: int | None = None,
    lora_targets: LoraTargets = "attention",
    base_bits: int = 16,
    gpus_per_node: int | None = None,
    network_gbps: float | None = None,
    gpu_types: StrPath | None = None,
    calibration: StrPath | None = None,
) -> TrainingEstimate:
    """Estimate whether a language model fits, how long it trains and what that costs.

    The recommended layout is the cheapest that meets the goals, or with only a budget the fastest.

    Args:
        model: A config.json, its folder, or `hf:NAME`.
        gpu: The types of GPU to compare, such as `h100`.
        gpus: The counts to compare. The default is every usual count up to 4,096.
        seq_len: The tokens of a sequence. The default is the model's longest, up to 4,096.
        batch: The sequences of a step, over all the GPUs. The default grows with `tokens`.
        tokens: The work. The default is a billion.
        deadline_s: The time within which the run must end.
        budget: The most that the run may cost.
        prices: The price of a GPU-hour by type, with `*` for any other. The default is 2.
        currency: That of the prices and the budget, as a code such as `EUR`.
        stack: `transformers`, `torchtitan` or `megatron`. The default is Transformers, and
            torchtitan for layouts that split the model.
        precision: `bf16` has fp32 master weights, and `pure-bf16` has none.
        fused_loss: Whether the logits are never held whole, as with Liger's kernels.
        lora_rank: Train only LoRA adapters of this rank.
        lora_targets: The matrices that get adapters: those of `attention`, or `all`.
        base_bits: The bits of each frozen weight: 4 for QLoRA.
        gpus_per_node: The size of a node, in place of each type's usual one.
        network_gbps: One node's bandwidth to the others in Gbit/s, likewise.
        gpu_types: A file of more types of GPU.
        calibration: A run table or a measurement file, to correct the estimate with.

    Returns:
        The layouts that fit, best first, and what would help on the counts where none does.

    Raises:
        InputError: If an argument is impossible, or the architecture is not modelled.
    """
    amounts = (
        {"--seq-len": seq_len, "--batch": batch, "--tokens": tokens, "--deadline": deadline_s}
        | {"--budget": budget, "--lora": lora_rank, "--gpus": min(gpus) if gpus else None}
        | {"--gpus-per-node": gpus_per_node, "--network-gbps": network_gbps}
    )
    for option, amount in amounts.items():
        require_positive(option, amount)
    require_currency(currency)
    notes: list[Diagnostic] = []
    known, names = read_gpu_types(gpu_types), [gpu] if isinstance(gpu, str) else gpu
    types = {one.name: one for one in (require_gpu_type(name, known) for name in names)}
    servers = [one.in_server(gpus_per_node, network_gbps) for one in types.values()]
    if not servers:
        raise InputError("Name a type of GPU, as in --gpu h100.")
    price_by_type = _prices(prices or {}, servers, known, currency, notes)

    if tokens is None:
        tokens = _USUAL_TOKENS
        notes.append(Diagnostic("estimate.assumed_tokens", KEY_ASSUMPTION, tokens=tokens))
    recipe = Stack(
        precision=precision,
        fused_loss=fused_loss,
        fused_optimizer=True,
        grouped_experts=True,
        lora_rank=lora_rank or 0,
        lora_targets=lora_targets,
        base_bits=base_bits,
    )
    read = read_model(model)
    seq_len = _seq_len(read, seq_len, notes)
    if batch is None:
        batch = _usual_batch(tokens, seq_len, gpus, notes)
    elif seq_len * batch > tokens and batch <= _MOST_BATCH:
        raise InputError(
            f"One step of {batch:,} sequences has {batch * seq_len:,} tokens, which is more than "
            f"the work of {tokens:,.0f}. --batch counts sequences. Lower it, or raise --tokens."
        )
    job = Job(read, recipe, _frameworks(read, recipe, stack), seq_len, batch)
    _check(job, servers, gpus)
    estimator = Estimator()
    if calibration is not None:
        estimator = calibrate(read_measured_runs(calibration, known, read))

    steps, layouts, misfits = math.ceil(tokens / (batch * seq_len)), [], []
    for server in servers:
        found = search(job, server, gpus or usual_counts(server, batch), estimator)
        price = price_by_type[server.name]
        layouts += [Layout.of(one, steps, price) for own in found.fitting.values() for one in own]
        # Of the counts that nobody asked for, only the last before the job fits is of interest.
        fewest = min(found.fitting, default=math.inf)
        too_few = (
            sorted(found.too_large) if gpus else [n for n in found.too_large if n < fewest][-1:]
        )
        for count in too_few[-_MOST_MISFITS:]:
            smallest = Layout.of(found.too_large[count], steps, price)
            misfits.append(Misfit(smallest, list(_remedies(job, server, count, estimator))))
        if left_out := sorted(set(gpus or ()) - found.fitting.keys() - found.too_large.keys()):
            notes.append(Diagnostic("estimate.indivisible", WARNING, counts=left_out, batch=batch))
    if not (layouts or misfits):
        raise InputError(
            f"A batch of {batch:,} cannot be divided evenly among those --gpus. Give a --batch "
            "that is a multiple of them."
        )

    goal = Goal(deadline_s, budget, None)
    layouts = best_first(layouts, goal)
    notes += [*estimator.diagnostics, *estimator.gpu_doubts(servers), *_notes_on(job, layouts)]
    return TrainingEstimate(
        job=job,
        tokens=tokens,
        steps=steps,
        prices=price_by_type,
        currency=currency,
        goal=goal,
        layouts=layouts,
        misfits=misfits,
        estimator=estimator,
        diagnostics=list(dict.fromkeys(notes)),
    )


def _prices(
    given: Mapping[str, float],
    servers: list[GpuType],
    known: dict[str, GpuType],
    currency: str,
    notes: list[Diagnostic],
) -> dict[str, float]:
    """The price of each type that is compared. Assumptions are added to `notes`."""
    names, by_type = [server.name for server in servers], {}
    for name, price in given.items():
        require_positive("--price", price)
        own_name = name if name == "*" else require_gpu_type(name, known, "--price").name
        if own_name not in ("*", *names):
            raise InputError(f"--price {name}=: that type is not compared. Add --gpu {name}.")
        by_type[own_name] = price
    usual = by_type.get("*", PRICE_PER_GPU_HOUR)
    if "*" not in by_type and (unpriced := [name for name in names if name not in by_type]):
        code = "estimate.unpriced_types" if len(names) > 1 else "estimate.assumed_price"
        notes.append(
            Diagnostic(code, KEY_ASSUMPTION, names=unpriced, price=exact_money(usual, currency))
        )
    return {name: by_type.get(name, usual) for name in names}


def _seq_len(model: Model, given: int | None, notes: list[Diagnostic]) -> int:
    longest = model.max_seq_len
    if given is None:
        seq_len = min(longest, _USUAL_SEQ_LEN)
        notes.append(Diagnostic("estimate.assumed_seq_len", KEY_ASSUMPTION, tokens=seq_len))
        return seq_len
    if given > longest and model.family.learns_positions:
        raise InputError(f"{model.name} has positions for {longest:,} tokens. Lower --seq-len.")
    if given > longest:
        notes.append(Diagnostic("estimate.long_sequences", ASSUMPTION, longest=longest))
    return given


def _usual_batch(
    tokens: float, seq_len: int, counts: Sequence[int] | None, notes: list[Diagnostic]
) -> int:
    """A power of two that suits the work, raised to a multiple of the most GPUs that were named."""
    least, most = _USUAL_BATCH_TOKENS
    sequences = min(max(tokens / _USUAL_STEPS, least), most) / seq_len
    multiple = max(counts or [1])
    if math.lcm(*counts or [1]) <= max(sequences, multiple):
        multiple = math.lcm(*counts or [1])
    batch: int = multiple * math.ceil(2 ** round(math.log2(sequences)) / multiple)
    notes.append(Diagnostic("estimate.assumed_batch", KEY_ASSUMPTION, batch=batch))
    return batch


def _frameworks(model: Model, recipe: Stack, asked: Framework | None) -> tuple[Framework, ...]:
    if asked:
        require_known("--stack", asked, get_args(Framework))
        return (asked,)
    if recipe.lora_rank or model.family.is_encoder:
        return ("transformers",)
    return "transformers", "torchtitan"


def _check(job: Job, servers: list[GpuType], counts: Sequence[int] | None) -> None:
    """Refuse a job that cannot exist, or that is past a limit."""
    stack = job.stack
    require_known("--precision", stack.precision, get_args(Precision))
    require_known("--lora-targets", stack.lora_targets, get_args(LoraTargets))
    require_known("--base-bits", str(stack.base_bits), ("4", "8", "16"))
    limits = {
        "--seq-len": (job.seq_len, _MOST_SEQ_LEN),
        "--gpus": (max(counts or [1]), MAX_GPUS),
        "--batch": (job.batch, _MOST_BATCH),
        "The number of counts in --gpus": (len(counts or ()), _MOST_COUNTS),
    }
    for option, (value, most) in limits.items():
        if value > most:
            raise InputError(f"{option} must be at most {most:,}.")
    if stack.lora_targets != "attention" and not stack.lora_rank:
        raise InputError("--lora-targets needs --lora RANK.")
    if stack.base_bits < 16 and not stack.lora_rank:
        raise InputError("Quantised weights cannot be trained. Add --lora RANK to --base-bits.")
    if stack.lora_rank and job.frameworks != ("transformers",):
        raise InputError("LoRA is modelled for Transformers with peft alone. Drop --stack.")
    if job.frameworks == ("megatron",) and (stack.precision != "bf16" or stack.fused_loss):
        raise InputError(
            "Megatron has its own optimizer and loss. Drop --precision and --fused-loss."
        )
    for server in servers:
        if stack.precision == "pure-bf16" and not server.has_bf16:
            raise InputError(f"{server.name} has no bf16. Drop --precision, to train it in fp16.")


def _remedies(job: Job, gpu: GpuType, count: int, estimator: Estimator) -> Iterator[Remedy]:
    """The changes that would each make the job fit, from those that change the training least."""
    larger = [one for one in usual_counts(gpu, job.batch) if one > count]
    if fewest := fewest_that_fit(job, gpu, larger, estimator):
        yield Remedy("gpus", fewest)

    def fits(changed: Job) -> bool:
        return changed != job and bool(fewest_that_fit(changed, gpu, [count], estimator))

    stack = job.stack
    if job.frameworks != ("megatron",):
        if fits(replace(job, stack=replace(stack, fused_loss=True))):
            yield Remedy("fused_loss")
        if gpu.has_bf16 and fits(replace(job, stack=replace(stack, precision="pure-bf16"))):
            yield Remedy("pure_bf16")
    for seq_len in (job.seq_len // 2, job.seq_len // 4):
        if seq_len and fits(replace(job, seq_len=seq_len)):
            yield Remedy("seq_len", seq_len)
            break
    lora = replace(stack, lora_rank=stack.lora_rank or _USUAL_LORA_RANK)
    if fits(replace(job, stack=lora, frameworks=("transformers",))):
        yield Remedy("lora", lora.lora_rank)
    elif fits(replace(job, stack=replace(lora, base_bits=4), frameworks=("transformers",))):
        yield Remedy("qlora", lora.lora_rank)


def _notes_on(job: Job, layouts: list[Layout]) -> Iterator[Diagnostic]:
    """What the recommended layout takes for granted."""
    yield Diagnostic("estimate.steps_only", ASSUMPTION)
    if job.model.shape.experts > 1:
        yield Diagnostic("estimate.experts", ASSUMPTION)
        if job.stack.base_bits < 16:
            yield Diagnostic("estimate.unquantised_experts", KEY_ASSUMPTION)
    if not layouts:
        return
    best, gpu = layouts[0], layouts[0].gpu
    if best.is_tight:
        yield Diagnostic("estimate.tight", DOUBT)
    if best.config.gpus > 1:
        server = {"gpu": gpu.name, "gpus": gpu.gpus_per_node, "gbps": gpu.network_gbps}
        yield Diagnostic(
            "estimate.server", KEY_ASSUMPTION if best.config.nodes > 1 else ASSUMPTION, **server
        )
