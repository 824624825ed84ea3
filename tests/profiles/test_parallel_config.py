"""What each field of a `ParallelConfig` means, and that no predictor ignores one."""

from dataclasses import replace
from pathlib import Path

import pytest

from elastic import InputError
from elastic.profiles import Profile
from elastic.profiles.parallel import ParallelConfig

STORED = Path(__file__).parents[1] / "stored"


def test_gpus_that_share_a_replica_count_its_samples_once():
    config = ParallelConfig(64, 8, local_batch=2, accumulation=3, tp=4, pp=2)
    assert (config.replicas, config.global_batch) == (8, 48)


def test_only_the_last_pass_communicates_unless_gradients_are_sharded():
    plain = ParallelConfig(8, 1, 16, accumulation=3)
    sharded = replace(plain, sharding="fsdp")
    assert (plain.accumulated_step_s(10, 4), plain.accumulated_sync_s(4)) == (22, 4)
    assert (sharded.accumulated_step_s(10, 4), sharded.accumulated_sync_s(4)) == (30, 12)


def test_every_count_broadcasts_into_rows():
    rows = ParallelConfig([[8], [16]], 2, 4, tp=[1, 2]).flattened()
    assert rows.global_batch.tolist() == [32, 16, 64, 32]
    assert rows.take(rows.tp == 2).replicas.tolist() == [4, 8]


@pytest.mark.parametrize(
    "name", ["v1-nodes", "v4-assumed-links", "v4-transfer", "v4-packing", "v4-fsdp"]
)
def test_a_predictor_refuses_what_was_not_measured(name):
    profile = Profile.load(STORED / f"{name}.json")
    own = profile.config_for([8, 16], 2, 16)
    assert profile.predictor.predict(own.flattened()).step_time.shape == (2,)
    changes = {"accumulation": 2, "tp": [1, 2], "pp": 2, "checkpointing": "full"}
    changes["sharding"] = "none" if profile.sharding else "fsdp"
    for field, value in changes.items():
        for ask in (profile.predictor.times_s, profile.predictor.predict):
            with pytest.raises(InputError, match=f"{field}="):
                ask(replace(own, **{field: value}).flattened())
