"""Hugging Face language models, built from their configuration alone."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.nn import Linear, Module
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from elastic.common.errors import InputError
from elastic.common.plugins import import_extra
from elastic.profiler.recipe import Recipe
from elastic.profiler.settings import Settings
from elastic.profiler.workloads import WorkloadFactory, refuse_options, tensor_parallel
from elastic.profiles.measurements import LoraTargets, ProfiledWorkload

_USUAL_SEQ_LEN = 512
_LEARNING_RATE = 1e-5


class LanguageModel(WorkloadFactory):
    """A language model that trains with AdamW on random tokens.

    `source` is a model on the Hub, a folder with a config.json, or an architecture such as `llama`.
    """

    packages: tuple[str, ...] = ("transformers",)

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
        self._plan = tensor_parallel.plan_for(text, settings.tp, source) if settings.tp > 1 else {}
        if settings.lora_rank:
            import_extra("hf", "peft", "--lora")
            self.packages = (*self.packages, "peft")
        variants = (
            settings.lora_rank and f"-lora{settings.lora_rank}",
            settings.checkpointing != "none" and f"-{settings.checkpointing}-checkpointing",
            settings.tp > 1 and f"-tp{settings.tp}",
        )
        self.name = f"{Path(source).resolve().name}-seq{self.seq_len}"
        self.name += "".join(str(variant) for variant in variants if variant)
        definition = json.dumps(config.to_diff_dict(), sort_keys=True, default=str)
        self.fields = {
            "model": f"hf:{source}",
            "dataset": "tokens",
            "synthetic_data": True,
            "seq_len": self.seq_len,
            "definition_digest": hashlib.sha256(definition.encode()).hexdigest()[:12],
            "tp": settings.tp,
            "checkpointing": settings.checkpointing,
            "lora_rank": settings.lora_rank,
            "lora_targets": settings.lora_targets if settings.lora_rank else None,
        }

    def recipe(self, workload: ProfiledWorkload, device: torch.device) -> Recipe:
        builder = getattr(import_module("transformers"), self.auto_class)
        vocabulary = self.config.get_text_config().vocab_size

        def model() -> Any:
            # Whatever the checkpoint's were, weights are in fp32 under autocast.
            dtype = torch.bfloat16 if workload.precision == "pure-bf16" else torch.float32
            built = builder.from_config(self.config, dtype=dtype)
            if workload.checkpointing != "none":
                checkpoint_layers(built, is_selective=workload.checkpointing == "selective")
            if workload.lora_rank:
                _add_lora(built, workload.lora_rank, workload.lora_targets)
                for weight in built.parameters():  # peft makes its adapters in fp32
                    if weight.requires_grad:
                        weight.data = weight.data.to(dtype)
            return built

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
            optimizer=_adamw,
            tokens_per_sample=self.seq_len,
        )

    def split_layers(self, model: Module, mesh: Any) -> None:
        tensor_parallel.split_layers(model, self._plan, mesh)


def _adamw(model: Module) -> torch.optim.AdamW:
    """AdamW with a group for each device mesh, since its batched kernels cannot mix them."""
    by_mesh = defaultdict(list)
    for weight in model.parameters():
        if weight.requires_grad:
            by_mesh[getattr(weight, "device_mesh", None)].append(weight)
    groups = [{"params": group} for group in by_mesh.values()]
    is_on_gpu = next(model.parameters()).is_cuda  # where the Trainer and torchtitan fuse it too
    return torch.optim.AdamW(groups, lr=_LEARNING_RATE, fused=is_on_gpu or None)


def checkpoint_layers(model: Any, *, is_selective: bool) -> None:
    """Make a Transformers model compute its layers again in the backward pass."""
    options: dict[str, Any] = {"use_reentrant": False}
    if is_selective:
        kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)
    # Transformers has renamed it.
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)(options)


def _add_lora(model: Any, rank: int, targets: LoraTargets | None) -> None:
    """Freeze the model, and give adapters to its linear layers or to those of its attention."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    modules = dict(model.named_modules())
    attention = tuple(
        f"{name}." for name, one in modules.items() if "Attention" in type(one).__name__
    )
    layers = {
        name: layer
        for name, layer in modules.items()
        if isinstance(layer, Linear | Conv1D)
        and layer is not model.get_output_embeddings()
        and (targets == "all" or name.startswith(attention))
    }
    is_transposed = any(isinstance(layer, Conv1D) for layer in layers.values())  # as in GPT-2
    config = LoraConfig(r=rank, target_modules=list(layers), fan_in_fan_out=is_transposed)
    inject_adapter_in_model(config, model)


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
