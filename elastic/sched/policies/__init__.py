"""The built-in policies, and choosing one of them or a user's own."""

from elastic.sched.policies.choice import BUILT_IN, PolicyChoice, policy_class

__all__ = ["BUILT_IN", "PolicyChoice", "policy_class"]
