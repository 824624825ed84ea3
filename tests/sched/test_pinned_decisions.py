"""No change of a policy's decisions goes unnoticed."""

import json

import pytest
from pinned import PINNED, pin_of

from elastic.sched.policies import BUILT_IN


@pytest.mark.parametrize(
    ("case", "policy", "pin"),
    [
        pytest.param(case, policy, pin, id=f"{case}-{policy}", marks=marks)
        for case, pins in json.loads(PINNED.read_text()).items()
        for marks in [[pytest.mark.slow] if case == "large" else []]
        for policy, pin in pins.items()
    ],
)
def test_decisions_are_as_pinned(case, policy, pin, toy_profiles):
    assert pin_of(case, policy, toy_profiles) == pin


def test_every_policy_is_pinned_in_every_case():
    assert all(pins.keys() == BUILT_IN.keys() for pins in json.loads(PINNED.read_text()).values())
