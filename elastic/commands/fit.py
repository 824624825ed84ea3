"""`elastic fit`: from files of measurements to saved profiles."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from elastic.commands import options


def fit(
    context: Context,
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILE]...",
            show_default="every measurement file in --profiles",
            help="Files from `elastic profile`, or CSVs of gpus, nodes, local_batch, step_time.",
        ),
    ] = None,
    name: Annotated[
        str | None, Option(show_default="the file's stem", help="The profile's name.")
    ] = None,
    noise: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            show_default="NAME.noise.csv",
            help="A CSV of progress, batch, noise_scale.",
        ),
    ] = None,
    network: Annotated[
        list[str] | None,
        Option(
            metavar="LOG",
            help="For GPU counts that were emulated or not measured: an nccl-tests log, a "
            "measurement file, or a preset such as nvlink-h100 or ethernet-100g. Repeatable.",
        ),
    ] = None,
    like: Annotated[
        str | None,
        Option(
            metavar="PROFILE",
            help="The same workload on another GPU type, to transfer its scaling from. "
            "--network may then name another workload's profile on this type.",
        ),
    ] = None,
    like_network: Annotated[
        list[str] | None,
        Option(metavar="LOG", help="As --network, for the GPU type of --like. May be repeated."),
    ] = None,
    parameters: Annotated[
        str | None,
        Option(
            metavar="COUNT", help="The model's parameters, as 25.6M. Each has a 4-byte gradient."
        ),
    ] = None,
    gpus_per_node: Annotated[int | None, Option(help="For a table with no nodes column.")] = None,
    values: Annotated[
        Literal["steps_per_s", "samples_per_s", "step_time", "step_time_ms"] | None,
        Option(show_default="steps_per_s", help="What the cells of a wide table are."),
    ] = None,
    strategy: Annotated[
        Literal["ddp", "fsdp"] | None,
        Option(show_default="ddp", help="How a table's runs were made."),
    ] = None,
    min_gpus: Annotated[
        int | None, Option(show_default="as measured", help="The fewest GPUs that hold the model.")
    ] = None,
    epoch_samples: options.EpochSamples = None,
    tokens_per_sample: options.TokensPerSample = None,
    flops_per_sample: Annotated[
        str | None,
        Option(metavar="COUNT", show_default="as measured", help="Forward and backward, for MFU."),
    ] = None,
    gpu: Annotated[
        str | None,
        Option(metavar="TYPE", show_default="as measured", help="Such as h100, for MFU."),
    ] = None,
    report: options.Report = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Fit a scaling model to each file of measurements, and save it as a profile."""
    from elastic.fit import fit_files
    from elastic.profiles import ProfileStore
    from elastic.report import terminal
    from elastic.report.profiles import print_fit, summary

    options.check_outputs(report=report)
    fitted = fit_files(
        files or (),
        profiles,
        name=name,
        noise=noise,
        networks=network or (),
        like=like,
        like_networks=like_network or (),
        parameters=options.parse_optional_amount("--parameters", parameters),
        gpus_per_node=gpus_per_node,
        values=values,
        strategy=strategy,
        min_gpus=min_gpus,
        gpu=gpu,
        epoch_samples=options.parse_optional_amount("--epoch-samples", epoch_samples),
        tokens_per_sample=tokens_per_sample,
        flops_per_sample=options.parse_optional_amount("--flops-per-sample", flops_per_sample),
        on_warning=terminal.warn,
    )
    options.save_report(context, report, "write_fit_report", fitted)
    if as_json:
        terminal.print_json([summary(profile) for profile in fitted])
    for profile in fitted:
        if not as_json:
            print_fit(profile)
        terminal.tell(f"Saved {ProfileStore(profiles).path(profile.name)}")
