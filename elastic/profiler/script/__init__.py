"""What runs beside a user's unchanged script: torchrun, and in each rank the hooks that time it."""
