"""Looking at this machine, without judging it."""

import os
import platform
import warnings
from itertools import combinations

import torch
import torch.distributed as dist

from elastic.profiler import machine, nvml
from elastic.profiler.doctor.checks import Gpu, Survey
from elastic.profiles.measurements import MAX_GPUS
from elastic.slurm.allocation import gpus_on_node


def survey(most_gpus: int = MAX_GPUS) -> Survey:
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        cuda = torch.cuda.is_available()
        count = min(most_gpus, cuda * torch.cuda.device_count())
        cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    uuids = [str(card.uuid) for card in cards]
    pairs = list(combinations(range(len(cards)), 2))
    return Survey(
        python=platform.python_version(),
        torch=str(torch.__version__),
        torch_cuda=torch.version.cuda,
        cuda_complaint=next((str(one.message).splitlines()[0] for one in told if not cuda), None),
        architectures=tuple(torch.cuda.get_arch_list()),
        nccl=machine.versions_of(True)["nccl"] if cuda and dist.is_nccl_available() else None,
        driver=nvml.driver(),
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        gpus=tuple(
            Gpu(card.name, card.total_memory, (card.major, card.minor), nvml.card(uuid))
            for card, uuid in zip(cards, uuids, strict=True)
        ),
        links=tuple(nvml.link(uuids[one], uuids[other]) for one, other in pairs),
        pairs_without_peer_access=sum(not torch.cuda.can_device_access_peer(*p) for p in pairs),
        cpu=machine.cpu_name(),
        cores=machine.cores(),
        shared_memory_bytes=machine.free_shared_memory_bytes(),
        slurm_gpus=min(most_gpus, gpus_on_node()),
    )
