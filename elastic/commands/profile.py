from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from elastic.commands import options
from elastic.common.defaults import NODE_TIMEOUT_S


def profile(
    context: Context,
    script: Annotated[
        list[str] | None,
        Argument(
            metavar="[-- SCRIPT ARGUMENT...]",
            show_default=False,
            help="Your own training script, or -m MODULE, in place of --model. In its arguments, "
            "{batch} is each GPU's batch. There are also {global_batch}, {gpus}, {gpus_per_node} "
            "and {nodes}.",
        ),
    ] = None,
    model: Annotated[
        str,
        Option(
            metavar="NAME",
            help="A torchvision classifier, as resnet50; timm:NAME; hf:NAME; or your own, as "
            "file.py:factory or module:factory.",
            show_default=False,
        ),
    ] = "",
    dataset: Annotated[
        str | None, Option(metavar="NAME", help="food101, cifar100, or an ImageFolder directory.")
    ] = None,
    seq_len: Annotated[
        int | None, Option(metavar="TOKENS", show_default="512", help="For a language model.")
    ] = None,
    strategy: Annotated[
        Literal["ddp", "fsdp"], Option(help="fsdp shards the model over the GPUs.")
    ] = "ddp",
    tp: Annotated[int, Option(help="For hf:NAME: the GPUs that share each layer.")] = 1,
    lora: Annotated[
        int | None, Option(metavar="RANK", help="For hf:NAME: train LoRA adapters only.")
    ] = None,
    lora_targets: options.LoraTargets = "attention",
    checkpointing: Annotated[
        Literal["none", "selective", "full"],
        Option(help="For hf:NAME: compute activations again, in place of keeping them."),
    ] = "none",
    name: Annotated[
        str | None, Option(show_default="MODEL-DATASET", help="The name to save under.")
    ] = None,
    profiles: options.Profiles = options.PROFILES,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Start again in place of resuming.")
    ] = False,
    as_json: options.AsJson = False,
    gpus: Annotated[str | None, Option(metavar="1,2,4", help="GPU counts, or CPU workers.")] = None,
    emulate_gpus: Annotated[
        str | None,
        Option(metavar="8,64", help="GPU counts of which only one rank runs, on one device."),
    ] = None,
    network: Annotated[
        list[str] | None,
        Option(metavar="LOG", help="For --emulate-gpus: a link, as in `elastic fit`. Repeatable."),
    ] = None,
    nodes: Annotated[
        str | None, Option(metavar="1,2,4", help="Node counts, under torchrun or Slurm.")
    ] = None,
    gpus_per_node: Annotated[
        int | None,
        Option(show_default="the launcher's tasks a node, or all; 8 if emulated", help="To use."),
    ] = None,
    node_timeout: options.NodeTimeout = NODE_TIMEOUT_S,
    batch_sizes: Annotated[
        str | None, Option(metavar="8,16", help="Local batches, all to be measured.")
    ] = None,
    full_grid: Annotated[
        bool, Option("--full-grid", help="Measure every default batch, not only the informative.")
    ] = False,
    device: Annotated[
        Literal["auto", "cuda", "cpu"], Option(help="auto takes the GPUs if there are any.")
    ] = "auto",
    budget: Annotated[
        float | None,
        options.time_option(show_default="600, or 180 on CPU", help="About how long to run."),
    ] = None,
    find_largest_batch: Annotated[
        bool | None,
        Option(
            "--find-largest-batch/--no-find-largest-batch",
            show_default="on a GPU, unless --batch-sizes is given",
            help="Search for the largest batch that fits.",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        options.time_option(
            show_default="120; 300 for a script; 900 with --compile",
            help="So long with no progress is a hang.",
        ),
    ] = None,
    precision: Annotated[
        Literal["default", "fp32", "tf32", "bf16", "pure-bf16", "fp16"] | None,
        Option(
            show_default="default, or as a resumed run had it",
            help="default is PyTorch's own: TF32 for convolutions alone. fp32 uses no TF32, and "
            "bf16 and fp16 use autocast. pure-bf16 keeps the weights of hf:NAME in bf16.",
        ),
    ] = None,
    channels_last: Annotated[
        bool | None,
        Option(
            "--channels-last/--no-channels-last",
            show_default="on a GPU, with tf32, bf16 or fp16",
            help="The NHWC memory layout.",
        ),
    ] = None,
    compiled: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
    threads: Annotated[int, Option(help="CPU threads for each worker.")] = 1,
    memory_limit: Annotated[
        float | None, Option(metavar="GB", help="Memory for each worker.")
    ] = None,
    data_root: Annotated[
        Path | None, Option(metavar="DIR", show_default="data", help="Where the dataset is.")
    ] = None,
    download: Annotated[bool, Option("--download", help="Fetch food101 or cifar100.")] = False,
    image_size: Annotated[
        int | None, Option(metavar="PIXELS", help="The side of each image.")
    ] = None,
    loader_workers: Annotated[int | None, Option(help="Loader processes for each worker.")] = None,
    restart_cost: Annotated[bool, Option(help="Time a checkpoint, a start and a load.")] = True,
    checkpoint_dir: Annotated[
        Path | None, Option(metavar="DIR", show_default="--profiles", help="Where to time it.")
    ] = None,
    allow_writes: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="A folder that the script may really change. Repeatable."),
    ] = None,
    allow_subprocesses: Annotated[
        bool,
        Option(
            "--allow-subprocesses",
            help="Let the script start programs that cannot be kept from changing files.",
        ),
    ] = False,
) -> None:
    """Time real training over GPU counts and batch sizes."""
    from elastic import profiler
    from elastic.commands.slurm import relaunch_with_srun
    from elastic.report import terminal
    from elastic.report.measurements import ProgressDisplay, print_measurements

    settings = profiler.Settings(
        model=model,
        script=script,
        dataset=dataset,
        name=name,
        gpus=options.parse_counts("--gpus", gpus),
        batch_sizes=options.parse_counts("--batch-sizes", batch_sizes),
        full_grid=full_grid,
        device=device,
        budget_s=budget,
        precision=precision,
        channels_last=channels_last,
        compile=compiled,
        data_root=data_root,
        download=download,
        image_size=image_size,
        threads=threads,
        loader_workers=loader_workers,
        memory_limit_gb=memory_limit,
        find_largest_batch=find_largest_batch,
        timeout_s=timeout,
        overwrite=overwrite,
        strategy=strategy,
        seq_len=seq_len,
        nodes=options.parse_counts("--nodes", nodes),
        gpus_per_node=gpus_per_node,
        node_timeout_s=node_timeout,
        restart_cost=restart_cost,
        checkpoint_dir=checkpoint_dir,
        allow_writes=allow_writes or (),
        allow_subprocesses=allow_subprocesses,
        lora_rank=lora,
        lora_targets=lora_targets,
        checkpointing=checkpointing,
        tp=tp,
        emulate_gpus=options.parse_counts("--emulate-gpus", emulate_gpus) or (),
        networks=network or (),
    )
    if settings.nodes != [1] and settings.has_real_runs:
        relaunch_with_srun(context)
    display = ProgressDisplay()
    try:
        with display.live:
            run = profiler.profile(settings, profiles, display)
    except KeyboardInterrupt:
        terminal.tell("Stopped. Every finished point is saved, and a rerun resumes.")
        raise
    except profiler.UserCodeError as error:
        terminal.tell(*error.traceback.splitlines())
        raise
    if not run.is_writer:
        return
    if as_json:
        terminal.print_json(run.measurements.model_dump(mode="json"))
    else:
        print_measurements(run.measurements)
    if run.script_output:
        terminal.tell(f"What the script printed and wrote is in {run.script_output}, run by run.")
    terminal.tell(f"Saved {run.path}. Next: elastic fit")
