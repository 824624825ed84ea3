"""How steps are timed, whoever owns the training loop: a recipe's worker, a script or a user."""
