"""`elastic predict`: a profile's step times for a table of configurations."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from elastic.commands import options


def predict(
    name: options.ProfileName,
    at: Annotated[Path, Option(metavar="FILE", help="A CSV of gpus, nodes, local_batch.")],
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Predict step times, with 90% intervals and what each one rests on."""
    from elastic.profiles import ProfileStore, read_configurations
    from elastic.profiles.batching import replicas_on
    from elastic.report import terminal
    from elastic.report.profiles import print_predictions, warn_about

    profile = ProfileStore(profiles).load(name)
    gpus, nodes, local_batch = read_configurations(at, profile.replica_gpus)
    columns: dict[str, Any] = {"gpus": gpus, "nodes": nodes, "local_batch": local_batch}
    columns |= vars(profile.predict(gpus, nodes, local_batch))
    samples_per_s = replicas_on(gpus, profile.replica_gpus) * local_batch / columns["step_time"]
    if profile.tokens_per_sample:
        columns["tokens_per_s"] = profile.tokens_per_sample * samples_per_s
    if (mfu := profile.mfu(samples_per_s, gpus)) is not None:
        columns["mfu"] = mfu
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    rows = [dict(zip(columns, row, strict=True)) for row in values]
    warn_about(profile, as_json=as_json)
    if gpus.min() < profile.min_gpus:
        terminal.warn(
            f"{name} does not fit in fewer than {profile.min_gpus}, so such rows cannot run."
        )
    elif too_large := sum(not profile.may_fit(row["gpus"], row["local_batch"]) for row in rows):
        terminal.warn(f"The local batch may not fit in memory in {too_large:,} of these rows.")
    if as_json:
        terminal.print_json(rows)
    else:
        print_predictions(profile, rows)
