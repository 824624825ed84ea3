"""What runs inside a user's training script, to make it elastic.

A `session` does what every framework needs. `loop` drives one for plain PyTorch, and so do
`elastic.live.lightning` and `elastic.live.huggingface`. Under it, `sampler` and `streams` choose
each pass's samples, `losses` weighs the passes, and `checkpoints` and `state` save and resume.
"""
