"""What runs inside each worker process: training, and timing it."""
