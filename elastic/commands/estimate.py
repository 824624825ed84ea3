"""`elastic estimate`: whether a language model fits, how long it takes and what it costs."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from elastic.commands import options
from elastic.common.errors import InputError
from elastic.common.files import claim_output

_GO_WITH_RUNS = ("runs", "calibrate", "gpu_types", "as_json")


def estimate(
    context: Context,
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A config.json, its folder, or hf:NAME.")
    ] = None,
    more_types: Annotated[list[str] | None, Argument(metavar="", hidden=True)] = None,
    gpu: Annotated[
        list[str] | None, Option(metavar="TYPE...", help="The types to compare, as h100 a100-80gb.")
    ] = None,
    gpus: Annotated[
        str | None, Option(metavar="8,16", show_default="up to 4,096", help="Counts to compare.")
    ] = None,
    seq_len: Annotated[
        int | None, Option(metavar="TOKENS", show_default="the model's, up to 4,096")
    ] = None,
    batch: Annotated[
        int | None, Option(show_default="by the work", help="A step's sequences, on all the GPUs.")
    ] = None,
    tokens: Annotated[
        str | None, Option(metavar="COUNT", show_default="1B", help="The work, as 15B.")
    ] = None,
    deadline: Annotated[
        float | None, options.time_option(help="Finish within this: 90m, 12h or 7d.")
    ] = None,
    budget: Annotated[float | None, Option(metavar="MONEY", help="Spend at most this.")] = None,
    price: Annotated[
        list[str] | None,
        Option(metavar="[TYPE=]MONEY", show_default="2", help="Of a GPU-hour. Repeatable."),
    ] = None,
    currency: options.Currency = "USD",
    stack: Annotated[
        Literal["transformers", "torchtitan", "megatron"] | None,
        Option(show_default="transformers, or torchtitan to split the model"),
    ] = None,
    precision: Annotated[
        Literal["bf16", "pure-bf16"], Option(help="pure-bf16 has no fp32 master weights.")
    ] = "bf16",
    fused_loss: Annotated[
        bool, Option("--fused-loss", help="The logits are never held whole, as with Liger.")
    ] = False,
    lora: Annotated[int | None, Option(metavar="RANK", help="Train LoRA adapters only.")] = None,
    lora_targets: options.LoraTargets = "attention",
    base_bits: Annotated[int, Option(help="Of each frozen weight under --lora: 4 is QLoRA.")] = 16,
    gpus_per_node: Annotated[int | None, Option(show_default="the type's usual")] = None,
    network_gbps: Annotated[
        float | None, Option(show_default="the type's usual", help="From one node to the others.")
    ] = None,
    gpu_types: Annotated[Path | None, Option(metavar="FILE", help="More types, as TOML.")] = None,
    calibrate: Annotated[
        Path | None, Option(metavar="FILE", help="Your own runs: a run table or measurement file.")
    ] = None,
    runs: Annotated[
        Path | None, Option(metavar="TABLE", help="Estimate each row of this, in place of MODEL.")
    ] = None,
    name: Annotated[str | None, Option(help="Save the chosen layout as this profile.")] = None,
    report: options.Report = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Estimate whether a language model fits, how long it trains and what to rent. Needs no GPU."""
    from elastic import estimate as estimating
    from elastic.report import terminal
    from elastic.report.estimate import print_estimate, print_table_estimate

    if runs:
        _refuse_beside_runs(context)
        listed = estimating.estimate_runs(runs, calibration=calibrate, gpu_types=gpu_types)
        terminal.warn(*listed.warnings, *listed.doubts)
        terminal.print_result(listed, print_table_estimate, as_json=as_json)
        return
    if model is None:
        raise InputError(
            "Name a model, as in `elastic estimate hf:llama --gpu h100`, or give --runs."
        )

    if counts := [word for word in more_types or () if word.isdigit()]:
        raise InputError(f"{counts[0]} is no type of GPU. Join counts with commas: --gpus 8,16.")
    options.check_outputs(report=report)
    path = None if name is None else _claim_profile(profiles, name)
    found = estimating.estimate(
        model,
        options.parse_names(",".join([*(gpu or ()), *(more_types or ())])),
        gpus=options.parse_counts("--gpus", gpus),
        seq_len=seq_len,
        batch=batch,
        tokens=options.parse_optional_amount("--tokens", tokens),
        deadline_s=deadline,
        budget=budget,
        prices=options.parse_prices(price, "h100=3"),
        currency=currency,
        stack=stack,
        precision=precision,
        fused_loss=fused_loss,
        lora_rank=lora,
        lora_targets=lora_targets,
        base_bits=base_bits,
        gpus_per_node=gpus_per_node,
        network_gbps=network_gbps,
        gpu_types=gpu_types,
        calibration=calibrate,
    )
    options.save_report(context, report, "write_estimate_report", found)
    if as_json:
        terminal.warn(*found.warnings, *found.doubts)
    if name and path and found.layouts:  # first, in case the output is cut short by a pipe
        estimating.to_profile(found, name).save(path)
    terminal.print_result(found, print_estimate, as_json=as_json)
    if name and path:
        if not found.layouts:
            raise InputError(f"No layout fits, so there is no profile to save as {name}.")
        terminal.tell(f"Saved {path}")


def _refuse_beside_runs(context: Context) -> None:
    """Refuse an option that a run table would silently override."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if source and source.name == "COMMANDLINE" and parameter.name not in _GO_WITH_RUNS:
            given = parameter.opts[0] if parameter.opts[0].startswith("-") else "MODEL"
            raise InputError(f"--runs describes each run in full, so {given} cannot go with it.")


def _claim_profile(profiles: Path, name: str) -> Path:
    """The path for an estimate's profile, which must never replace one that was measured."""
    from elastic.profiles import Profile, ProfileStore

    path = ProfileStore(profiles).path(name)
    claim_output(f"The profile {path}", path, is_updated=True)
    if path.exists() and not Profile.load(path).is_estimated:
        raise InputError(
            f"{path} rests on measurements, and would be replaced. Give another --name."
        )
    return path
