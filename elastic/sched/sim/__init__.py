"""Replaying job logs on a simulated cluster. Only this package knows the true speeds of jobs."""
