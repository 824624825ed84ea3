"""What runs inside a user's training script, to make it elastic."""
