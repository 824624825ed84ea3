"""Measuring from inside a training loop that is not ours."""
