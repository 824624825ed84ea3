"""The estimated peak memory of plain Transformers, against the tensors that small models hold.

No public run is without checkpointing, so this is the check of that case. It needs no GPU.
"""

import argparse
import sys
import tempfile
import weakref
from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from elastic.estimate import read_model
from elastic.estimate.constants import Constants
from elastic.estimate.memory import peak_memory
from elastic.estimate.runs import Runs, Stack
from elastic.profiler.workloads.language import checkpoint_layers
from elastic.profiles.gpu_types import gpu_types
from elastic.profiles.parallel import ParallelConfig

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
GATED = SIZES | {"intermediate_size": 192, "num_key_value_heads": 1, "head_dim": 32}
# On CPU, dropout in attention makes PyTorch hold every score. FlashAttention does not.
MODELS = {
    "llama": GATED,
    "qwen3": GATED,
    "gemma3_text": GATED,
    "mixtral": GATED | {"num_local_experts": 4},
    "gpt2": SIZES | {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "gpt_neox": SIZES | {"intermediate_size": 256},
    "bert": SIZES
    | {"intermediate_size": 256, "attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
}


@dataclass(frozen=True)
class Case:
    stack: Stack
    checkpointing: str = "none"
    vocab: int = 500
    batch: int = 4
    seq_len: int = 128
    passes: int = 1


CASES = {
    "bf16": Case(Stack()),
    "pure-bf16": Case(Stack(precision="pure-bf16")),
    "wide vocabulary": Case(Stack(), vocab=4000, batch=2),
    "small batch, two passes": Case(Stack(), batch=1, seq_len=64, passes=2),
    "LoRA": Case(Stack(lora_rank=2)),
    "checkpointing": Case(Stack(), checkpointing="full"),
}


class LiveTensors(TorchDispatchMode):
    """Follows the bytes of every storage that an operation returns, until it is freed."""

    def __init__(self):
        super().__init__()
        self.sizes, self.held_bytes, self.peak_bytes = {}, 0, 0

    def follow(self, tensors):
        for storage in (one.untyped_storage() for one in tensors if torch.is_tensor(one)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.held_bytes += storage.nbytes()
                weakref.finalize(storage, self.forget, id(storage))
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)

    def forget(self, key):
        self.held_bytes -= self.sizes.pop(key)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.follow(tree_leaves(result))
        return result


def held_bytes(config, case, device):
    """The peak of two steps, in the second of which the optimizer has its state."""
    has_masters = case.stack.precision == "bf16"
    dtype = torch.float32 if has_masters and not case.stack.lora_rank else torch.bfloat16
    is_encoder = config.model_type == "bert"
    builder = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    model = builder.from_config(config, dtype=dtype).to(device).train()
    if case.checkpointing == "full":
        checkpoint_layers(model, is_selective=False)
    if case.stack.lora_rank:
        names = r".*(attn|attention)\.(self\.|output\.)?(._proj|c_attn|query.*|key|value|dense)"
        lora = LoraConfig(
            r=case.stack.lora_rank, target_modules=names, fan_in_fan_out=config.model_type == "gpt2"
        )
        model = get_peft_model(model, lora)
    optimizer = torch.optim.AdamW(
        [one for one in model.parameters() if one.requires_grad], foreach=True
    )
    tokens = torch.randint(case.vocab, (case.batch, case.seq_len), device=device)
    with LiveTensors() as live:
        live.follow(model.parameters())
        for _ in range(2):
            for _ in range(case.passes):
                with torch.autocast(device, torch.bfloat16, enabled=has_masters):
                    loss = model(input_ids=tokens, labels=tokens).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return live.peak_bytes


def estimated_bytes(config, case):
    """The estimate, less the workspaces of a GPU's libraries, which are not tensors."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        shape = read_model(folder).shape
    one = np.ones(1)
    layout = ParallelConfig(one, one, case.batch * one, case.passes * one, one, one)
    layout = replace(layout, checkpointing=case.checkpointing)
    runs = Runs(shape, case.stack, gpu_types()["h100-80gb"], layout, case.seq_len * one)
    parts = peak_memory(runs, Constants())
    return float((parts.total_bytes - parts.workspace)[0])


def ratio(model_type, case, device="cpu"):
    """Estimated over held."""
    sizes = MODELS[model_type] | {"vocab_size": case.vocab, "max_position_embeddings": case.seq_len}
    sizes["use_cache"] = False
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    return estimated_bytes(config, case) / held_bytes(config, case, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--at-most", type=float, default=np.inf, help="Fail above this mean error.")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print("| Estimated over held |", " | ".join(CASES), "|")
    print("|---" * (1 + len(CASES)) + "|")
    errors = []
    for model_type in options.models:
        ratios = [ratio(model_type, case, options.device) for case in CASES.values()]
        print(f"| {model_type} |", " | ".join(f"{one:.3f}" for one in ratios), "|", flush=True)
        errors += [abs(one - 1) for one in ratios]
    print(f"Mean error {np.mean(errors):.1%}, worst {max(errors):.1%}")
    return int(np.mean(errors) > options.at_most)


if __name__ == "__main__":
    sys.exit(main())
