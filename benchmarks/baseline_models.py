"""The two published step-time models, written from their equations."""

import numpy as np
from scipy.optimize import minimize


def columns(points):
    table = [(p.gpus, p.nodes, p.local_batch, p.step_time, p.sync_time) for p in points]
    return np.array(table, dtype=float).T


def pollux(points):
    """Qiao et al., OSDI 2021: linear compute and network terms, overlapped by a p-norm."""
    return _fitted(points, gamma_range=(1, 10))


def additive(points):
    """Saxena et al., 2020: the same terms, added. Here the network's is fitted to the rows too."""
    return _fitted(points, gamma_range=(1, 1))


def _fitted(points, gamma_range):
    gpus, nodes, batch, step_s, sync_s = columns(points)
    unit_s, unit_batch = np.median(step_s), batch.max()

    def times_s(theta, gpus, nodes, batch):
        fixed, per_sample, inside, inside_per_gpu, across, across_per_gpu, gamma = theta
        compute = fixed + per_sample * batch / unit_batch
        extra = np.maximum(gpus - 2, 0)
        network = np.where(
            nodes > 1, across + across_per_gpu * extra, inside + inside_per_gpu * extra
        )
        step = (compute**gamma + (network * (gpus > 1)) ** gamma) ** (1 / gamma)
        return unit_s * step, unit_s * compute

    def loss(theta):
        fitted_step_s, fitted_compute_s = times_s(theta, gpus, nodes, batch)
        errors = [np.log(fitted_step_s / step_s)]
        if not np.isnan(sync_s).any():
            errors.append(np.log(fitted_compute_s / (step_s - sync_s)))
        return sum(np.sqrt(np.mean(error**2) + 1e-12) for error in errors)

    # As in Pollux, a term that no row shows stays at zero.
    inside, across = (nodes == 1) & (gpus > 1), nodes > 1
    seen = [
        True,
        True,
        inside.any(),
        (inside & (gpus > 2)).any(),
        across.any(),
        (across & (gpus > 2)).any(),
    ]
    bounds = [(1e-8, 1e3 if shown else 1e-8) for shown in seen] + [gamma_range]
    start = np.clip([0.1, 0.5, 0.1, 0.01, 0.5, 0.01, 2], *np.transpose(bounds))
    theta = minimize(loss, start, bounds=bounds).x
    return lambda *where: times_s(theta, *where)[0]
