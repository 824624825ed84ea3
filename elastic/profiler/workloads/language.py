"""Hugging Face language models, built from their configuration alone."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from elastic.common.errors import InputError
from elastic.common.plugins import import_extra
from elastic.profiler.recipe import Recipe
from elastic.profiler.settings import Settings
from elastic.profiler.workloads import WorkloadFactory, refuse_options
from elastic.profiles.measurements import ProfiledWorkload

_USUAL_SEQ_LEN = 512
_LEARNING_RATE = 1e-5


class LanguageModel(WorkloadFactory):
    """A language model that trains with AdamW on random tokens.

    `source` is a model on the Hub, a folder with a config.json, or an architecture such as `llama`.
    """

    packages = ("transformers",)

    def __init__(self, source: str, settings: Settings) -> None:
        refuse_options(settings, "data_root", "download", "image_size", "loader_workers")
        transformers = import_extra("hf", "transformers", "--model hf:NAME")
        try:
            if source in transformers.CONFIG_MAPPING and not Path(source).exists():
                config = transformers.AutoConfig.for_model(source)
            else:
                config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # the Hub's client has many of its own
            raise InputError(
                f"--model hf:{source}: its configuration cannot be read "
                f"({str(error).strip().splitlines()[0]}). Name a model on the Hub, or a folder "
                "with a config.json."
            ) from None
        text = config.get_text_config()
        most = getattr(text, "max_position_embeddings", None) or 0
        if 0 < most < (settings.seq_len or 0):
            raise InputError(f"{source} takes at most {most} tokens. Lower --seq-len.")
        text.use_cache = False
        self.seq_len = settings.seq_len or min(_USUAL_SEQ_LEN, most if most > 0 else _USUAL_SEQ_LEN)
        self.config, self.auto_class = config, _auto_class(transformers, config, source)
        self.name = f"{Path(source).resolve().name}-seq{self.seq_len}"
        definition = json.dumps(config.to_diff_dict(), sort_keys=True, default=str)
        self.fields = {
            "model": f"hf:{source}",
            "dataset": "tokens",
            "synthetic_data": True,
            "seq_len": self.seq_len,
            "definition_digest": hashlib.sha256(definition.encode()).hexdigest()[:12],
        }

    def recipe(self, workload: ProfiledWorkload, device: torch.device) -> Recipe:
        builder = getattr(import_module("transformers"), self.auto_class)
        vocabulary = self.config.get_text_config().vocab_size

        def model() -> Any:
            # Weights stay in fp32, whatever the checkpoint's were: --precision is autocast.
            return builder.from_config(self.config, dtype=torch.float32)

        def batches(local_batch: int) -> Iterator[torch.Tensor]:
            shape = local_batch, self.seq_len
            return itertools.repeat(torch.randint(vocabulary, shape, device=device))

        def loss(model: Any, tokens: torch.Tensor) -> Any:
            if self.config.is_encoder_decoder:
                return model(input_ids=tokens, decoder_input_ids=tokens, labels=tokens).loss
            return model(input_ids=tokens, labels=tokens).loss

        return Recipe(
            model=model,
            batches=batches,
            loss=loss,
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE),
            tokens_per_sample=self.seq_len,
        )


def _auto_class(transformers: Any, config: Any, source: str) -> str:
    """The name of the `transformers` class that builds this model with the head that suits it."""
    kind, is_decoder = type(config), getattr(config, "is_decoder", False)
    if config.is_encoder_decoder and kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return "AutoModelForSeq2SeqLM"
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        return "AutoModelForMaskedLM"
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "AutoModelForCausalLM"
    raise InputError(
        f"--model hf:{source} is not a language model. Describe it in a file of your own, "
        "and give --model file.py:factory."
    )
