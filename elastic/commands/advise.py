"""`elastic advise`: how many GPUs to use, and which of several profiles."""

from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Context, Option

from elastic.commands import options
from elastic.common.errors import InputError


def advise(
    context: Context,
    name: options.ProfileName,
    others: Annotated[
        list[str] | None, Argument(metavar="[NAME...]", help="Others, to choose between them.")
    ] = None,
    samples: Annotated[float | None, Option(help="The work: samples to train on.")] = None,
    epochs: Annotated[float | None, Option(help="The work, in passes over the dataset.")] = None,
    tokens: Annotated[
        str | None, Option(metavar="COUNT", help="The work of a language model, as 20B.")
    ] = None,
    epoch_samples: options.EpochSamples = None,
    tokens_per_sample: options.TokensPerSample = None,
    overhead: Annotated[
        str | None,
        Option(metavar="SHARE", help="Of the run's time, for validation and checkpoints: 10%."),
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
        list[str] | None,
        Option(metavar="[NAME=]MONEY", show_default="2", help="Of a GPU-hour. Repeatable."),
    ] = None,
    currency: options.Currency = "USD",
    gpu_watts: Annotated[
        float | None, Option(show_default="as measured, or its type's", help="One GPU's power.")
    ] = None,
    report: options.Report = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Recommend a GPU count and a batch for a deadline, a budget or an efficiency floor."""
    from elastic import fit
    from elastic.profiles import ProfileStore
    from elastic.report import terminal
    from elastic.report.advice import print_advice, print_advice_between
    from elastic.report.profiles import warn_about

    if batch is not None and (min_batch, max_batch) != (None, None):
        raise InputError("--batch fixes the batch, so it cannot go with a range. Drop one.")
    options.check_outputs(report=report)
    store, prices = ProfileStore(profiles), options.parse_prices(price, "h100-bert=3.2")
    names = [name, *(others or ())]
    loaded = [store.load(one) for one in names]
    # A profile may be asked for by another name than its own, such as its path.
    own_names = {given: one.name for given, one in zip(names, loaded, strict=True)}
    prices = {own_names.get(given, given): money for given, money in prices.items()}
    asked: dict[str, Any] = {
        "samples": samples,
        "epochs": epochs,
        "tokens": options.parse_optional_amount("--tokens", tokens),
        "epoch_samples": options.parse_optional_amount("--epoch-samples", epoch_samples),
        "tokens_per_sample": tokens_per_sample,
        "overhead_share": options.parse_share("--overhead", overhead),
        "gpus": options.parse_counts("--gpus", gpus),
        "gpus_per_node": gpus_per_node,
        "min_batch": min_batch if batch is None else batch,
        "max_batch": max_batch if batch is None else batch,
        "gpu_watts": gpu_watts,
        "deadline_s": None if deadline is None else options.parse_seconds("--deadline", deadline),
        "budget": budget,
        "currency": currency,
        "min_efficiency": min_efficiency,
    }

    if others:
        found = fit.advise_between(loaded, prices=prices, **asked)
        options.save_report(context, report, "write_advice_between_report", found)
        if as_json:
            terminal.warn(*found.warnings, *found.doubts)
        terminal.print_result(found, print_advice_between, as_json=as_json)
        return

    profile, siblings = loaded[0], []
    if unknown := prices.keys() - {profile.name, "*"}:
        raise InputError(f"--price {min(unknown)}=: the profile is {name}. Give the price alone.")
    if profile.setup:  # another of the user's profiles may be its twin in mixed precision
        for own in store.own_names():
            with suppress(InputError):  # `show` tells of a damaged one
                siblings.append(store.load(own))
    money = prices.get(profile.name, prices.get("*"))
    advice = fit.advise(profile, price_per_gpu_hour=money, others=siblings, **asked)
    warn_about(profile, as_json=as_json)
    options.save_report(context, report, "write_advice_report", advice, profile)
    terminal.print_result(advice, print_advice, as_json=as_json)
