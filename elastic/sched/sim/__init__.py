"""Replaying job logs on a simulated cluster. Only this package knows the true speeds of jobs.

`replaying.simulate` shows the whole flow. `workload` prepares a trace's jobs, `engine` runs them
under a policy, and `metrics` sums up what happened.
"""
