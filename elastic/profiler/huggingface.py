"""The recorder as a callback for Hugging Face's `Trainer`. It needs the `hf` extra."""

from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from elastic.profiler.recording import Recorder

__all__ = ["TrainerRecorder"]


class TrainerRecorder(TrainerCallback):
    """A callback for Hugging Face's `Trainer` that records its step time, as a `Recorder` does.

    Args:
        name: The point is added to `profiles/NAME.measurements.json`.
        **options: Any keyword argument of `Recorder`. The trainer supplies `local_batch`,
            `first_step`, `total_steps` and `gpus` unless they are given.
    """

    def __init__(self, name: str, **options: Any) -> None:
        self._name, self._options = name, options
        self._recorder: Recorder | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        """Make the recorder, from the trainer's optimizer, batch and steps."""
        defaults = {
            # After `auto_find_batch_size`, only the state has the batch that was found.
            "local_batch": (state.train_batch_size or args.train_batch_size) // max(1, args.n_gpu),
            "first_step": state.global_step,
            "total_steps": state.max_steps or None,
            "gpus": args.n_gpu if args.n_gpu > 1 else None,
        }
        self._recorder = Recorder(self._name, kwargs["optimizer"], **defaults | self._options)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        """Record a batch, whether it only accumulated gradients or ended in a step."""
        if self._recorder:
            self._recorder.step()

    on_step_end = on_substep_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Stop recording, and save what is not yet saved."""
        if self._recorder:
            self._recorder.close()
        self._recorder = None
