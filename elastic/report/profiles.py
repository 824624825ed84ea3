"""Fitted profiles and their predictions, in the terminal and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import median
from typing import Any, TypeVar

import numpy as np

from elastic.common.formatting import (
    counted,
    figure,
    first_few,
    format_short_duration,
    percent,
    size,
)
from elastic.fit.choices import RESTS_ON_A_LINK
from elastic.fit.workload_facts import WorkloadFacts
from elastic.profiles.measurements import device_count
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.profile import LEAST_VALIDATED_POINTS, Profile
from elastic.report import terminal
from elastic.report.cautions import cautions
from elastic.report.grid import Grid
from elastic.report.measurements import STRATEGY_NAMES, describe, devices_heading, restart_in_words

T = TypeVar("T")

_POINTS_SHOWN = 30
_NOTABLE_WAIT = 0.05


def warn_about(profile: Profile, *, as_json: bool) -> None:
    """Warn of CPU timings, and with `as_json` of the doubts that an answer in words would hold."""
    if as_json:
        terminal.warn(*profile.doubts)
    if profile.device == "cpu":
        terminal.warn(f"{profile.name} was measured on CPU workers, so these are CPU times.")


def print_listing(profiles: list[tuple[Profile, bool]]) -> None:
    """Print a row for each profile, which is given with whether it is bundled."""
    rows = []
    for profile, is_bundled in profiles:
        error = "unknown" if profile.is_estimated else "too few points"
        if check := profile.validated:
            error = ("poor: " if check.is_poor else "") + percent(check.mean_error)
        row = {
            "name": profile.name,
            "from": "bundled" if is_bundled else "yours",
            "device": {"cpu": "CPU", "cuda": "GPU", None: "not stated"}[profile.device],
            "measured\nup to": _reach_in_words(profile),
            "local\nbatches": "{}-{}".format(*profile.local_range),
            "error": error,
        }
        rows.append(row)
    terminal.print_table(Grid.of(rows, left=3))


def _reach_in_words(profile: Profile) -> str:
    """The most GPUs of any point, marked if they did not all run."""
    most = device_count(profile.coverage.max_gpus, profile.device)
    if profile.measured_gpus == profile.coverage.max_gpus:
        return most
    return f"{most} ({profile.predicted_points[0].basis})"


def print_profile(profile: Profile) -> None:
    """Print what `print_fit` does, and then where the profile came from."""
    print_fit(profile)
    coverage, (least, most) = profile.coverage, profile.local_range
    facts = [
        f"Source: {profile.source}; fitted by {profile.fitted_by}",
        f"{'Its points go' if profile.predicted_points else 'Measured'} up to "
        f"{_reach_in_words(profile)}, on {counted(coverage.max_nodes, 'node')}, at local batches "
        f"{least} to {most}",
    ]
    if setup := profile.setup:
        for title, part in setup.model_dump(exclude_none=True).items():
            facts.append(f"{title.title()}: {', '.join(f'{k} {v}' for k, v in part.items())}")
    if flags := profile.precision_flags:
        facts.append(f"On fp32 tensors: {flags.in_words(profile.device)}")
    terminal.print_notes("Provenance:", facts)


def print_fit(profile: Profile) -> None:
    """Print a profile's workload, its points beside the fit, its accuracy and its assumptions."""
    terminal.say(f"{profile.name}: {origin_of(profile)}", style="bold")
    terminal.say(*cautions(profile.diagnostics), style="bold")
    terminal.say(_workload_in_words(WorkloadFacts.of(profile)))
    if profile.points:
        _print_points(profile)
    terminal.say(accuracy_of(profile))
    if outliers := [f"({p.gpus}, {p.nodes}, {p.local_batch})" for p in profile.points if p.outlier]:
        listed = first_few(outliers, 10)
        terminal.say(f"Outliers (gpus, nodes, local batch), where the model is used: {listed}.")
    terminal.say(*_other_findings(profile))
    terminal.print_notes("Assumed:", profile.assumptions)


def origin_of(profile: Profile) -> str:
    """A phrase for what a profile was measured on, or else for the file that it was fitted to."""
    return describe(profile.setup) if profile.setup else profile.source


def accuracy_of(profile: Profile) -> str:
    """A sentence or two on a profile's cross-validated error."""
    if profile.is_estimated:
        return "Nothing was measured, so the intervals are those of the estimator."
    if not (check := profile.validated):
        return (
            "Cross-validated error: unknown. There are too few points to validate, which takes "
            f"{LEAST_VALIDATED_POINTS}."
        )
    text = (
        f"Cross-validated error: {percent(check.mean_error)} on average, "
        f"{percent(check.worst_error)} at worst ({check.points:,} points, {check.folds} folds)."
    )
    if profile.transfer:
        text += " That is of the measured points, and not of what is transferred."
    if profile.predicted_points:
        text += " That is of the curve through the points, and not of the predicted communication."
    return text


def _workload_in_words(facts: WorkloadFacts) -> str:
    parts = {
        "Parameters": facts.parameters,
        "Image size" if facts.image_size else "Sequence length": facts.image_size or facts.seq_len,
        "Precision": facts.precision,
        "Hardware": facts.hardware,
    }
    extras = {"Trainable": facts.trainable_parameters, "Layout": facts.layout}
    parts |= {title: value for title, value in extras.items() if value}
    return " ".join(f"{title}: {fact_text(value) or 'unknown'}." for title, value in parts.items())


def fact_text(value: int | str | None) -> str:
    """One field of a `WorkloadFacts` as text, which is empty if it is not known."""
    return f"{value:,}" if isinstance(value, int) else value or ""


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, spread evenly from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]


def _print_points(profile: Profile) -> None:
    points = profile.points
    shown = evenly_spaced(points, _POINTS_SHOWN)
    fitted_s = profile.model.times_s(ParallelConfig.stack([point.config for point in shown]))
    has_waits = any(point.data_time is not None for point in shown)
    has_predicted = bool(profile.predicted_points)
    rows = []
    for point, step_s, busy_s in zip(shown, *fitted_s, strict=True):
        # The fit has one time for compute and waiting, from which the measured wait is taken.
        compute = format_short_duration(max(0, busy_s - (point.data_time or 0)))
        wait = format_short_duration(point.data_time)
        if has_waits and point.data_time is None:
            compute = wait = "unknown"
        row = {
            devices_heading(profile.device): str(point.gpus),
            "nodes": str(point.nodes),
            "local\nbatch": str(point.local_batch),
            "basis": point.basis if has_predicted else "",
            "step" if has_predicted else "measured\nstep": format_short_duration(point.step_time),
            "MFU": percent(profile.mfu(point.config.global_batch / point.step_time, point.gpus), 0),
            "fitted\nstep": format_short_duration(step_s),
            "fitted\ncompute": compute,
            "waiting\nfor data": wait,
            "fitted\ncomm.": format_short_duration(max(0, step_s - busy_s)),
            "error": f"{step_s / point.step_time - 1:+.1%}",
        }
        rows.append(row)
    terminal.print_table(Grid.of(rows))
    if len(shown) < len(points):
        terminal.say(f"{len(shown)} of {len(points):,} configurations are shown.")
    if not has_waits:
        terminal.say("Time spent waiting for data was not measured. Any of it is within compute.")
    elif (share := max((p.data_time or 0) / p.step_time for p in points)) >= _NOTABLE_WAIT:
        terminal.say(f"Up to {percent(share, 0)} of a measured step is spent waiting for data.")


def _other_findings(profile: Profile) -> Iterator[str]:
    """A sentence for each thing that a profile knows besides step time, such as peak memory."""
    fewest = device_count(profile.min_gpus, profile.device)
    if (transfer := profile.transfer) and transfer.max_gpus:
        most = device_count(transfer.max_gpus, profile.device)
        yield f"Its scaling is transferred from {transfer.like}, up to {most}."
    if sharding := profile.sharding:
        state = (
            f" shards {size(sharding.state_bytes)} of state, and" if sharding.state_bytes else ""
        )
        traffic = size(sharding.traffic_bytes)
        name, each = STRATEGY_NAMES[sharding.stage], "step" if sharding.stage == "zero1" else "pass"
        yield f"{name}{state} moves as much in each {each} as an all-reduce of {traffic}."
    times_s = [p.optimizer_time for p in profile.points if p.optimizer_time is not None]
    if times_s and not profile.is_estimated:  # whose figure holds a pipeline's bubble too
        usual = format_short_duration(median(times_s))
        yield f"The optimizer takes about {usual} a step, which accumulation pays only once."
    if profile.min_gpus > 1:
        yield f"The model needs at least {fewest}."
    if memory := profile.memory:
        sharded = f" + {size(memory.sharded_bytes)} / GPUs" if memory.sharded_bytes else ""
        text = f"{size(memory.fixed_bytes)}{sharded} + {size(memory.sample_bytes)} a sample"
        if largest := memory.largest_batch(profile.min_gpus):
            text += f"; the largest local batch on {fewest} is predicted to be {largest:,}"
        yield f"Peak memory: {text}."
    known_bandwidths = () if profile.hides_communication else profile.bandwidths
    for bandwidth in known_bandwidths:
        text = f"{bandwidth.fitted_gb_per_s:.3g} GB/s is fitted from the steps"
        if bandwidth.timed_gb_per_s:
            text += f"; an all-reduce alone got {bandwidth.timed_gb_per_s:.3g}"
        devices = device_count(bandwidth.gpus, profile.device, bandwidth.nodes)
        yield f"Bus bandwidth, {devices}: {text}."
    if profile.restart:
        yield restart_in_words(profile.restart, profile.device)
    if (noise := profile.noise) and noise.max_batch == noise.base_batch:
        first, last = noise.phases[0].scales[0], noise.phases[-1].scales[0]
        yield f"Gradient noise scale: {first:,.0f} at the start, and {last:,.0f} at the end."
    elif noise:
        worth = 1 / float(noise.phase_costs(noise.max_batch).sum())
        yield (
            f"Statistical efficiency: a sample at batch {noise.max_batch:,} is worth "
            f"{percent(worth, 0)} of one at batch {noise.base_batch:,}, over the whole run."
        )
    links = {"inside a node": profile.inside_node, "across nodes": profile.across_nodes}
    for where, link in links.items():
        if link and link.left_out_error is not None:
            error = percent(link.left_out_error)
            yield f"Network model {where}: {error} mean error on a left-out log."


def summary(profile: Profile) -> dict[str, Any]:
    """What `elastic fit --json` prints of a profile: all but the model and its points."""
    fields = {"name", "source", "device", "coverage", "validation", "assumptions"}
    fields |= {"min_gpus", "sharding", "restart", "bandwidths", "tokens_per_sample"}
    fields |= {"memory", "inside_node", "across_nodes", "transfer"}
    fields |= {"real_coverage", "epoch_samples", "flops_per_sample", "gpu_type"}
    more = {"workload": asdict(WorkloadFacts.of(profile)), "doubts": profile.doubts}
    return profile.model_dump(mode="json", include=fields) | more


def print_predictions(profile: Profile, predictions: list[dict[str, Any]]) -> None:
    """Print the rows that `elastic predict --json` would, with the profile's doubts."""
    rows = [
        {
            devices_heading(profile.device): str(one["gpus"]),
            "nodes": str(one["nodes"]),
            "local batch": str(one["local_batch"]),
            "step": format_short_duration(one["step_time"]),
            "90% interval": " to ".join(map(format_short_duration, (one["low"], one["high"]))),
            "tokens/s": figure(one.get("tokens_per_s")),
            "MFU": percent(one.get("mfu"), 0),
            "basis": one["basis"],
        }
        for one in predictions
    ]
    terminal.print_table(Grid.of(rows))
    terminal.say(*cautions(profile.diagnostics), style="bold")
    if any(one["basis"] in RESTS_ON_A_LINK for one in predictions):
        terminal.print_notes("Assumed:", profile.assumptions)
