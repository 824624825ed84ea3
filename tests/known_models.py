"""Step times from known equations, for a fit to recover."""

import numpy as np

GRID = np.array(
    [
        (nodes * per_node, nodes, batch)
        for nodes in (1, 2, 3, 4, 8)
        for per_node in (1, 2, 4, 8)
        for batch in (8, 16, 32, 64, 128)
    ]
)


def pollux_form(gpus, nodes, batch):
    compute = 0.02 + 0.002 * batch
    network = np.where(nodes > 1, 0.1 + 0.001 * (gpus - 2), 0.02 + 0.001 * (gpus - 2)) * (gpus > 1)
    return np.hypot(compute, network), compute


def additive_form(gpus, nodes, batch):
    compute = np.maximum(0.05, 0.01 + 0.002 * batch)
    return compute + np.where(nodes > 1, 0.08, 0.01) * 2 * (gpus - 1) / gpus, compute


def sample(form, count=30, noise=0.0, seed=0, sync=True):
    random = np.random.default_rng(seed)
    at = GRID[[0, 2, 4, *random.choice(np.arange(5, len(GRID)), count - 3, replace=False)]]
    step, compute = np.array(form(*at.T)) * np.exp(noise * random.normal(size=count))
    return [
        (*where, s, max(0, s - c) if sync else None)
        for where, s, c in zip(at.tolist(), step, compute, strict=True)
    ]


def error(profile, form):
    return np.abs(profile.step_time(*GRID.T) / form(*GRID.T)[0] - 1)
