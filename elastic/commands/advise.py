from dataclasses import asdict
from typing import Annotated

from typer import Argument, Context, Option

from elastic.commands import options
from elastic.errors import InputError


def advise(
    context: Context,
    name: Annotated[str, Argument(metavar="NAME", help="Your own profile, or a bundled one.")],
    samples: Annotated[float | None, Option(help="The work: samples to train on.")] = None,
    epochs: Annotated[float | None, Option(help="The work, if elastic profiled it.")] = None,
    tokens: Annotated[
        str | None, Option(metavar="COUNT", help="The work of a language model, as 20B.")
    ] = None,
    deadline: Annotated[
        str | None, Option(metavar="TIME", help="Finish within this: seconds, 90m, 12h or 2d.")
    ] = None,
    budget: Annotated[float | None, Option(metavar="MONEY", help="Spend at most this.")] = None,
    min_efficiency: Annotated[
        float | None,
        Option(metavar="SHARE", show_default="0.7 with no other goal", help="Of linear speed-up."),
    ] = None,
    gpus: Annotated[
        str | None, Option(metavar="1,2,4", show_default="powers of two", help="Counts to compare.")
    ] = None,
    gpus_per_node: Annotated[int | None, Option(show_default="as measured, or 8")] = None,
    batch: Annotated[int | None, Option(help="Fix the global batch.")] = None,
    min_batch: Annotated[int | None, Option(help="The least global batch.")] = None,
    max_batch: Annotated[int | None, Option(help="The largest global batch.")] = None,
    price: Annotated[
        float | None, Option(metavar="MONEY", show_default="2", help="Of a GPU-hour.")
    ] = None,
    gpu_watts: Annotated[
        float | None, Option(show_default="as measured, or 300", help="One GPU's power.")
    ] = None,
    report: options.Report = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Recommend a GPU count and a batch for a deadline, a budget or an efficiency floor."""
    from elastic import fit
    from elastic.profiles import ProfileStore
    from elastic.report import terminal
    from elastic.report.advice import print_advice
    from elastic.report.profiles import warn_about

    if batch is not None and (min_batch, max_batch) != (None, None):
        raise InputError("--batch fixes the batch, so it cannot go with a range. Drop one.")
    options.check_outputs(report=report)
    profile = ProfileStore(profiles).load(name)
    advice = fit.advise(
        profile,
        samples=samples,
        epochs=epochs,
        tokens=None if tokens is None else options.amount("--tokens", tokens),
        gpus=options.counts("--gpus", gpus),
        gpus_per_node=gpus_per_node,
        min_batch=min_batch if batch is None else batch,
        max_batch=max_batch if batch is None else batch,
        price_per_gpu_hour=price,
        gpu_watts=gpu_watts,
        deadline_s=None if deadline is None else options.seconds("--deadline", deadline),
        budget=budget,
        min_efficiency=min_efficiency,
    )
    warn_about(profile, as_json=as_json)
    if report:
        from elastic.report.html import write_advice_report

        write_advice_report(advice, profile, report, command=options.command_line(context))
        terminal.tell(f"Saved {report}")
    if as_json:
        terminal.print_json(asdict(advice))
    else:
        print_advice(advice)
