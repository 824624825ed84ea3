"""An estimated layout as settings for a training framework, and as a command that confirms it.

The names are those of Transformers 4.56 to 5.27 with Accelerate 1.16, of torchtitan 0.4, and of
Megatron-LM in August 2026.
"""

import shlex
from typing import NamedTuple

from elastic.estimate import Layout, Model
from elastic.estimate.search import Framework, end_layers

FRAMEWORK_NAMES: dict[Framework, str] = {
    "transformers": "Transformers",
    "torchtitan": "torchtitan",
    "megatron": "Megatron",
}
_SCRIPTS: dict[Framework, str] = {
    "transformers": "train.py --per_device_train_batch_size {batch}",
    "torchtitan": "YOUR_SCRIPT.py {batch}",
    "megatron": "pretrain_gpt.py --micro-batch-size {batch}",
}


class Snippet(NamedTuple):
    """Lines to copy, under a sentence that says where they go."""

    title: str
    lines: list[str]


def settings_for(model: Model, layout: Layout) -> list[Snippet]:
    """What makes the layout's framework run it."""
    if layout.framework == "transformers":
        trainer = [*_loading_lines(model, layout), *_training_arguments(layout)]
        return [Snippet("Settings for Transformers' Trainer:", trainer), _accelerate_launch(layout)]
    return [_for_torchtitan(layout) if layout.framework == "torchtitan" else _for_megatron(layout)]


def _half_precision(layout: Layout) -> str:
    return "bf16" if layout.gpu.has_bf16 else "fp16"


def _needs_flash_attention(layout: Layout) -> bool:
    """Whether PyTorch's own attention will not do: it has no cap on scores, and no window."""
    shape = layout.run.shape
    return shape.capped_logits or 0 < shape.sliding_window < int(layout.run.seq_len[0])


def _loading_lines(model: Model, layout: Layout) -> list[str]:
    stack, lines = layout.run.stack, []
    dtype = "torch.bfloat16" if layout.gpu.has_bf16 else "torch.float16"
    is_in_fp32 = stack.precision == "bf16" and not stack.lora_rank
    options = [f"dtype={'torch.float32' if is_in_fp32 else dtype}"]
    if stack.base_bits < 16:
        types = f"bnb_4bit_compute_dtype={dtype}, bnb_4bit_quant_storage={dtype}"
        four_bits = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", {types}'
        bits = four_bits if stack.base_bits == 4 else "load_in_8bit=True"
        lines.append(f"quantization = BitsAndBytesConfig({bits})")
        options.append("quantization_config=quantization")
    if _needs_flash_attention(layout):
        options.append('attn_implementation="flash_attention_2"')
    auto_class = "AutoModelForMaskedLM" if model.family.is_encoder else "AutoModelForCausalLM"
    lines.append(f"model = {auto_class}.from_pretrained(MODEL, {', '.join(options)})")
    lines.append("model.config.use_cache = False")
    if stack.lora_rank:
        targets = (
            "all-linear" if stack.lora_targets == "all" else list(model.family.attention_modules)
        )
        lora = f"LoraConfig(r={stack.lora_rank}, target_modules={targets!r})"
        lines.append(f"model = get_peft_model(model, {lora})")
    return lines


def _training_arguments(layout: Layout) -> list[str]:
    config, stack = layout.config, layout.run.stack
    arguments: dict[str, object] = {
        "per_device_train_batch_size": config.local_batch,
        "gradient_accumulation_steps": config.accumulation,
        _half_precision(layout): stack.precision == "bf16",
        "gradient_checkpointing": config.checkpointing == "full",
        "optim": "adamw_torch_fused",
    }
    if stack.fused_loss:
        arguments["use_liger_kernel"] = True
    if config.syncs_every_pass and config.accumulation > 1:  # or each GPU holds whole gradients
        arguments["accelerator_config"] = {
            "gradient_accumulation_kwargs": {"sync_each_batch": True}
        }
    return ["args = TrainingArguments(", *(f"    {k}={v!r}," for k, v in arguments.items()), ")"]


def _accelerate_launch(layout: Layout) -> Snippet:
    config = layout.config
    lines = [f"accelerate launch --num_machines {config.nodes} --num_processes {config.gpus}"]
    if config.nodes > 1:
        lines.append(
            "--machine_rank $NODE_RANK --main_process_ip $MASTER_ADDR --main_process_port 29500"
        )
    if config.sharding != "none":
        lines.append("--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP")
        lines.append(f"--fsdp_reshard_after_forward {str(config.sharding == 'fsdp').lower()}")
    elif config.gpus > 1:
        lines[0] += " --multi_gpu"
    precision = _half_precision(layout) if layout.run.stack.precision == "bf16" else "no"
    lines[-1] += f" --mixed_precision {precision} train.py"
    return Snippet("Start it on each node:" if config.nodes > 1 else "Start it:", _continued(lines))


def _continued(lines: list[str]) -> list[str]:
    """Lines that a shell takes as one."""
    return [*(f"{line} \\" for line in lines[:-1]), lines[-1]]


def _for_torchtitan(layout: Layout) -> Snippet:
    config, seq_len = layout.config, int(layout.run.seq_len[0])
    remat = {
        "none": "None",
        "selective": "DefaultActivationRematConfig()",
        "full": "FullActivationRematConfig()",
    }
    fields: dict[str, object] = {
        "training.max_context_length": seq_len,
        "training.num_tokens_per_microbatch_per_dp_rank": config.local_batch * seq_len,
        "training.num_tokens_per_train_step": config.global_batch * seq_len,
        "training.dtype": "float32" if layout.run.stack.precision == "bf16" else "bfloat16",
        "parallelism.data_parallel_shard_degree": config.replicas,
        "parallelism.fsdp_reshard_after_forward": "never"
        if config.sharding == "zero2"
        else "default",
        "parallelism.tensor_parallel_degree": config.tp,
        "parallelism.pipeline_parallel_degree": config.pp,
    }
    if config.pp > 1:
        fields["parallelism.num_pp_microbatches"] = config.accumulation
    lines = [f"config.{name} = {value!r}" for name, value in fields.items()]
    lines.append(f"config.activation_remat = {remat[config.checkpointing]}")
    return Snippet("Settings for torchtitan 0.4, in a recipe that builds this model:", lines)


def _for_megatron(layout: Layout) -> Snippet:
    config = layout.config
    lines = [
        f"--seq-length {int(layout.run.seq_len[0])} --{_half_precision(layout)}",
        f"--micro-batch-size {config.local_batch} --global-batch-size {config.global_batch}",
        f"--tensor-model-parallel-size {config.tp} --pipeline-model-parallel-size {config.pp}",
    ]
    layers = layout.run.shape.layers
    if layers % config.pp and (ends := end_layers(layers, int(config.pp))):
        first, last = ends
        lines.append(
            f"--decoder-first-pipeline-num-layers {first} --decoder-last-pipeline-num-layers {last}"
        )
    if config.tp > 1:
        lines.append("--sequence-parallel")
    if layout.run.has_grouped_experts:
        lines.append("--moe-grouped-gemm")
    if config.replicas > 1:
        lines.append("--overlap-grad-reduce")
    if config.sharding == "zero1":
        lines.append("--use-distributed-optimizer")
    if config.checkpointing == "full":
        lines.append(
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
        )
    return Snippet("Options for Megatron-LM, beside the model's own:", _continued(lines))


def confirming_command(model: Model, layout: Layout) -> Snippet:
    """The `elastic profile` command that measures the layout on one GPU, or else on all of them."""
    config, stack = layout.config, layout.run.stack
    words = ["elastic", "profile", "--batch-sizes", config.local_batch]
    if config.pp > 1:  # which cannot be emulated
        words += ["--gpus", config.gpus, "--nodes", config.nodes]
        title = "To confirm it, on the GPUs that will run it:"
    else:
        words += ["--emulate-gpus" if config.gpus > 1 else "--gpus", config.gpus]
        words += ["--gpus-per-node", layout.gpu.gpus_per_node] if config.nodes > 1 else []
        title = f"To confirm it, on one {layout.gpu.name}:"

    has_recipe = config.pp == 1 and config.sharding in ("none", "fsdp") and stack.kernels == "eager"
    has_extras = stack.fused_loss or stack.base_bits < 16
    if not has_recipe or has_extras or _needs_flash_attention(layout):
        script = _SCRIPTS[layout.framework]
        return Snippet(title, [f"{shlex.join(map(str, words))} -- {script}"])
    precision: str = stack.precision
    if not layout.gpu.has_bf16:
        precision = "fp16"
    elif stack.lora_rank:  # only then are the recipe's frozen weights in 16 bits
        precision = "pure-bf16"
    words += ["--model", f"hf:{model.source}", "--seq-len", int(layout.run.seq_len[0])]
    words += ["--precision", precision]
    options = {
        "--strategy": config.sharding == "fsdp" and config.replicas > 1 and "fsdp",
        "--tp": config.tp > 1 and config.tp,
        "--checkpointing": config.checkpointing != "none" and config.checkpointing,
        "--lora": stack.lora_rank,
        "--lora-targets": stack.lora_rank and stack.lora_targets,
    }
    words += [word for option, value in options.items() if value for word in (option, value)]
    return Snippet(title, [shlex.join(map(str, words))])
