"""Fitted profiles and their predictions."""

from dataclasses import asdict
from typing import Any

import numpy as np

from elastic.common.phrases import counted, first_few
from elastic.fit.likeness import WorkloadFacts
from elastic.profiles.measurements import device_count
from elastic.profiles.profile import LEAST_VALIDATED_POINTS, MergedPoint, Profile, layout_of
from elastic.report import terminal
from elastic.report.cautions import cautions
from elastic.report.measurements import describe, devices_heading, restart_in_words
from elastic.report.units import figure, percent, short_time, size

_ROWS_SHOWN = 30
_NOTABLE_WAIT = 0.05


def warn_about(profile: Profile, *, as_json: bool) -> None:
    """An answer in words has the profile's doubts in it."""
    for doubt in profile.doubts if as_json else ():
        terminal.warn(doubt)
    if profile.device == "cpu":
        terminal.warn(f"{profile.name} was measured on CPU workers, so these are CPU times.")


def print_listing(profiles: list[tuple[Profile, bool]]) -> None:
    """Each profile, with whether it is bundled."""
    terminal.print_table(
        ["name", "from", "device", "measured\nup to", "local\nbatches", "error"],
        (
            [
                profile.name,
                "bundled" if bundled else "yours",
                {"cpu": "CPU", "cuda": "GPU", None: "not stated"}[profile.device],
                _reach(profile),
                "{}-{}".format(*profile.local_range),
                _error_of(profile),
            ]
            for profile, bundled in profiles
        ),
        left=3,
    )


def print_profile(profile: Profile) -> None:
    print_fit(profile)
    facts = [
        f"Source: {profile.source}; fitted by {profile.fitted_by}",
        "Measured up to {}, on {}, at local batches {} to {}".format(
            _reach(profile), counted(profile.coverage.max_nodes, "node"), *profile.local_range
        ),
    ]
    if setup := profile.setup:
        for title, part in setup.model_dump(exclude_none=True).items():
            facts.append(f"{title.title()}: {', '.join(f'{k} {v}' for k, v in part.items())}")
    if flags := profile.precision_flags:
        facts.append(f"On fp32 tensors: {flags.in_words(profile.device)}")
    terminal.print_notes("Provenance:", facts)


def _print_cautions(profile: Profile) -> None:
    for caution in cautions(profile.diagnostics):
        terminal.say(caution, "bold")


def _error_of(profile: Profile) -> str:
    if not (check := profile.validated):
        return "too few points"
    return "poor: " * check.is_poor + percent(check.mean_error)


def _reach(profile: Profile) -> str:
    return device_count(profile.coverage.max_gpus, profile.device)


def origin_of(profile: Profile) -> str:
    return describe(profile.setup) if profile.setup else profile.source


def accuracy_of(profile: Profile) -> str:
    if not (check := profile.validated):
        return (
            "Cross-validated error: unknown. There are too few points to validate, which takes "
            f"{LEAST_VALIDATED_POINTS}."
        )
    return (
        f"Cross-validated error: {percent(check.mean_error)} on average, "
        f"{percent(check.worst_error)} at worst ({check.points:,} points, {check.folds} folds)."
    ) + " That is of the measured points, and not of what is transferred." * bool(profile.transfer)


def workload_of(profile: Profile) -> str:
    facts = WorkloadFacts.of(profile)
    parts = {
        "Parameters": facts.parameters,
        "Image size" if facts.image_size else "Sequence length": facts.image_size or facts.seq_len,
        "Precision": facts.precision,
        "Hardware": facts.hardware,
    }
    return " ".join(
        f"{title}: {value:,}." if isinstance(value, int) else f"{title}: {value or 'unknown'}."
        for title, value in parts.items()
    )


def print_fit(profile: Profile) -> None:
    terminal.say(f"{profile.name}: {origin_of(profile)}", "bold")
    _print_cautions(profile)
    terminal.say(workload_of(profile))
    if points := profile.points:
        _print_points(profile)
    terminal.say(accuracy_of(profile))
    if far := [f"({p.gpus}, {p.nodes}, {p.local_batch})" for p in points if p.outlier]:
        listed = first_few(far, 10)
        terminal.say(f"Outliers (gpus, nodes, local batch), where the model is used: {listed}.")
    _print_other_models(profile)
    terminal.print_notes("Assumed:", profile.assumptions)


def _print_points(profile: Profile) -> None:
    points = profile.points
    picks = np.linspace(0, len(points) - 1, min(len(points), _ROWS_SHOWN)).round().astype(int)
    shown = [points[pick] for pick in picks]
    at, _ = layout_of(*np.array([(p.gpus, p.nodes, p.local_batch) for p in shown]).T)
    has_waits = any(p.data_time is not None for p in shown)
    terminal.print_table(
        [
            devices_heading(profile.device),
            *("nodes", "local\nbatch", "measured\nstep", "fitted\nstep", "fitted\ncompute"),
            *["waiting\nfor data"] * has_waits,
            *("fitted\ncomm.", "error"),
        ],
        (
            [
                *map(str, (p.gpus, p.nodes, p.local_batch)),
                *map(short_time, (p.step_time, step_s)),
                *(_compute_and_wait(p, busy_s) if has_waits else [short_time(busy_s)]),
                short_time(max(0, step_s - busy_s)),
                f"{step_s / p.step_time - 1:+.1%}",
            ]
            for p, step_s, busy_s in zip(shown, *profile.model.times_s(at), strict=True)
        ),
    )
    if len(shown) < len(points):
        terminal.say(f"{len(shown)} of {len(points):,} configurations are shown.")
    if not has_waits:
        terminal.say("Time spent waiting for data was not measured. Any of it is within compute.")
    elif (share := max((p.data_time or 0) / p.step_time for p in points)) >= _NOTABLE_WAIT:
        terminal.say(f"Up to {percent(share, 0)} of a measured step is spent waiting for data.")


def _compute_and_wait(point: MergedPoint, busy_s: float) -> list[str]:
    """The fit has one time for both, from which the measured wait is taken."""
    if point.data_time is None:
        return ["unknown", "unknown"]
    return [short_time(max(0, busy_s - point.data_time)), short_time(point.data_time)]


def _print_other_models(profile: Profile) -> None:
    least = device_count(profile.min_gpus, profile.device)
    if (transfer := profile.transfer) and transfer.max_gpus:
        reach = device_count(transfer.max_gpus, profile.device)
        terminal.say(f"Its scaling is transferred from {transfer.like}, up to {reach}.")
    if sharding := profile.sharding:
        state = f" shards {size(sharding.state_bytes)} of state, and" * bool(sharding.state_bytes)
        terminal.say(
            f"FSDP{state} moves as much in each pass as an all-reduce of "
            f"{size(sharding.traffic_bytes)}."
        )
    if profile.min_gpus > 1:
        terminal.say(f"The model needs at least {least}.")
    if memory := profile.memory:
        fixed, each = size(memory.fixed_bytes), size(memory.sample_bytes)
        fixed += f" + {size(memory.sharded_bytes)} / GPUs" * bool(memory.sharded_bytes)
        largest = memory.largest_batch(profile.min_gpus)
        limit = (
            f"; the largest local batch on {least} is predicted to be {largest:,}"
            if largest
            else ""
        )
        terminal.say(f"Peak memory: {fixed} + {each} a sample{limit}.")
    for found in profile.bandwidths:
        timed = (
            f"; an all-reduce alone got {found.timed_gb_per_s:.3g}" if found.timed_gb_per_s else ""
        )
        terminal.say(
            f"Bus bandwidth, {device_count(found.gpus, profile.device, found.nodes)}: "
            f"{found.fitted_gb_per_s:.3g} GB/s is fitted from the steps{timed}."
        )
    if profile.restart:
        terminal.say(restart_in_words(profile.restart, profile.device))
    if (noise := profile.noise) and noise.max_batch == noise.base_batch:
        scales = (f"{phase.scales[0]:,.0f}" for phase in (noise.phases[0], noise.phases[-1]))
        terminal.say("Gradient noise scale: {} at the start, and {} at the end.".format(*scales))
    elif noise:
        worth = 1 / float(noise.phase_costs(noise.max_batch).sum())
        terminal.say(
            f"Statistical efficiency: a sample at batch {noise.max_batch:,} is worth "
            f"{percent(worth, 0)} of one at batch {noise.base_batch:,}, over the whole run."
        )
    for where, link in (
        ("inside a node", profile.inside_node),
        ("across nodes", profile.across_nodes),
    ):
        if link and link.left_out_error is not None:
            error = percent(link.left_out_error)
            terminal.say(f"Network model {where}: {error} mean error on a left-out log.")


def summary(profile: Profile) -> dict[str, Any]:
    fields = {"name", "source", "device", "coverage", "validation", "assumptions"}
    fields |= {"min_gpus", "sharding", "restart", "bandwidths", "tokens_per_sample"}
    fields |= {"memory", "inside_node", "across_nodes", "transfer"}
    more = {"workload": asdict(WorkloadFacts.of(profile)), "doubts": profile.doubts}
    return profile.model_dump(mode="json", include=fields) | more


def print_predictions(profile: Profile, rows: list[dict[str, Any]]) -> None:
    terminal.print_table(
        [
            devices_heading(profile.device),
            "nodes",
            "local batch",
            "step",
            "90% interval",
            "tokens/s",
            "basis",
        ],
        (
            [
                *(str(row[name]) for name in ("gpus", "nodes", "local_batch")),
                short_time(row["step_time"]),
                f"{short_time(row['low'])} to {short_time(row['high'])}",
                figure(row.get("tokens_per_s")),
                row["basis"],
            ]
            for row in rows
        ),
    )
    _print_cautions(profile)
    if any(row["basis"] in ("assumed", "transferred") for row in rows):
        terminal.print_notes("Assumed:", profile.assumptions)
