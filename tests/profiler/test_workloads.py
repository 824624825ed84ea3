"""Building and training each kind of workload, on one rank in this process."""

import copy
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

from elastic import InputError
from elastic.profiler import Recipe, Settings
from elastic.profiler.launch.failures import user_traceback
from elastic.profiler.preflight import resolve
from elastic.profiler.timing.survey import StepSurvey
from elastic.profiler.timing.weights import time_checkpoint
from elastic.profiler.worker.strategies import Fsdp
from elastic.profiler.worker.trainer import Trainer, map_tensors

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")

CPU = torch.device("cpu")
SMALL = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "gpt2": SMALL,
    "llama": SMALL | {"intermediate_size": 32, "num_key_value_heads": 2, "dtype": "bfloat16"},
    "bert": SMALL | {"intermediate_size": 32},
    "t5": {"vocab_size": 50, "num_layers": 2, "num_heads": 2, "d_model": 16, "d_ff": 32, "d_kv": 8},
}


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _imports_are_undone(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    yield
    sys.modules.pop("tiny", None)


def trained(**settings):
    resolved = resolve(Settings(device="cpu", **settings))
    workload = resolved.setup.workload
    recipe = resolved.factory.recipe(workload, CPU)
    trainer = Trainer(recipe, workload, CPU, resolved.factory.split_layers)
    trainer.begin_point(compiled=False)
    batches = trainer.stream(recipe.batches, 2)
    before = copy.deepcopy(trainer.checkpoint())
    for _ in range(4):
        trainer.run_pass(batches.take())
        trainer.update()
    after = trainer.checkpoint()
    assert all(tensor.isfinite().all() for tensor in after)
    assert not all(map(torch.equal, before, after))
    return resolved, trainer


@pytest.mark.parametrize(("strategy", "precision"), [("ddp", "fp32"), ("fsdp", "bf16")])
@pytest.mark.parametrize("kind", CONFIGS)
def test_language_models_train_from_a_configuration_alone(kind, strategy, precision):
    transformers.AutoConfig.for_model(kind, **CONFIGS[kind]).save_pretrained("mine")
    resolved, trainer = trained(model="hf:mine", seq_len=8, strategy=strategy, precision=precision)
    facts = trainer.model_facts()
    assert (resolved.factory.name, facts.tokens_per_sample) == ("mine-seq8", 8)
    assert facts.gradient_bytes == 4 * facts.parameters
    if strategy == "fsdp":
        # Gathered in bf16, once or twice, and reduced in fp32.
        assert 0.75 < facts.sharding.traffic_bytes / facts.gradient_bytes < 1


LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# In a layer: q and o, then k and v, then the MLP's three.
LAYER_WEIGHTS = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48


@pytest.mark.parametrize(
    ("targets", "sides"), [("attention", 2 * 64 + 2 * 48), ("all", 2 * 64 + 2 * 48 + 3 * 80)]
)
def test_lora_has_gradients_for_its_adapters_alone_and_gathers_every_weight(targets, sides):
    transformers.LlamaConfig(**LLAMA).save_pretrained("mine")
    options = {"lora_rank": 2, "lora_targets": targets, "precision": "pure-bf16"}
    resolved, trainer = trained(model="hf:mine", seq_len=8, strategy="fsdp", **options)
    facts, adapters = trainer.model_facts(), 2 * 2 * sides
    frozen = 2 * LAYER_WEIGHTS + 2 * 50 * 32 + 5 * 32
    assert (facts.parameters, facts.trainable_parameters) == (frozen + adapters, adapters)
    assert (facts.gradient_bytes, resolved.factory.name) == (2 * adapters, "mine-seq8-lora2")
    assert facts.sharding.gathered_bytes == 2 * (frozen + adapters)


@pytest.mark.parametrize("checkpointing", ["none", "selective", "full"])
def test_model_flops_are_palms_whatever_is_computed_again(checkpointing):
    transformers.LlamaConfig(**LLAMA).save_pretrained("mine")
    _, trainer = trained(model="hf:mine", seq_len=8, checkpointing=checkpointing)
    layer, runs = trainer.strategy.model.model.layers[0].mlp, []
    layer.register_forward_pre_hook(lambda *_: runs.append(1))
    with StepSurvey(lambda: False).watching() as survey:
        trainer.run_pass(torch.ones(3, 8, dtype=torch.long))
    a_token = 6 * (2 * LAYER_WEIGHTS + 50 * 32) + 12 * 2 * 32 * 8
    assert survey.flops == pytest.approx(3 * 8 * a_token, rel=1e-3)
    assert len(runs) == (1 if checkpointing == "none" else 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet18", "lora_rank": 4}, "--lora is for --model hf:NAME"),
        ({"model": "hf:gpt2", "tp": 2}, "no plan for tensor parallelism"),
        ({"model": "hf:llama", "tp": 3}, "does not divide the num_attention_heads"),
        ({"model": "hf:llama", "tp": 4, "emulate_gpus": [6]}, "6 is not a multiple of --tp 4"),
        ({"model": "hf:llama", "emulate_gpus": [10**6]}, "from 2 to 16,384"),
        ({"model": "hf:llama", "emulate_gpus": [8], "networks": ["nvlink"]}, "neither a file"),
    ],
)
def test_a_recipe_that_cannot_exist_is_refused_before_any_worker_starts(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(Settings(device="cpu", **settings))


def test_an_architecture_needs_no_download(monkeypatch):
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", None)
    assert resolve(Settings(model="hf:gpt2", device="cpu")).setup.workload.seq_len == 512
    for settings, message in [
        ({"model": "hf:gpt2", "seq_len": 5000}, "at most 1024"),
        ({"model": "hf:vit"}, "not a language model"),
        ({"model": "hf:./gone"}, "configuration cannot be read"),
    ]:
        with pytest.raises(InputError, match=message):
            resolve(Settings(device="cpu", **settings))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("model", ["timm:test_vit.r160_in1k", "timm:test_resnet", "resnet18"])
def test_classifiers_train(model, strategy):
    resolved, _ = trained(model=model, dataset="cifar100", image_size=32, strategy=strategy)
    assert resolved.factory.name == model.partition(".")[0].replace(":", "-") + "-cifar100"


@pytest.mark.parametrize(
    ("model", "module"), [("hf:gpt2", "transformers"), ("timm:resnet18", "timm")]
)
def test_a_missing_extra_is_named(monkeypatch, model, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"needs the {model.partition(':')[0]} extra"):
        resolve(Settings(model=model, device="cpu"))


def test_own_code_gets_the_options_that_it_takes(tiny):
    tiny.write_text(tiny.read_text() + "def sized(seq_len): return build(width=seq_len, layers=1)")
    resolved, trainer = trained(model="tiny.py:sized", seq_len=5, dataset="wiki")
    assert (resolved.factory.name, trainer.model_facts().parameters) == ("tiny-sized-wiki", 30)


@pytest.mark.parametrize(
    ("code", "last_line", "has_frames"),
    [
        ("def f(:", "SyntaxError", True),
        ("import absent_module", "ModuleNotFoundError", True),
        ("def f(): return 3", "must return an elastic.profiler.Recipe, not a int", False),
        ("", "has no function f", False),
        ("def f(): return Recipe(model=print, batches=[], loss=print)", "must be a function", True),
        ("def f(): return Recipe(**vars(build()) | {'batches': lambda n: []})", "gave none", False),
        (
            "def f(): return Recipe(**vars(build()) | {'optimizer': lambda m: "
            "torch.optim.SGD([torch.ones(1)])})",
            "holds none",
            False,
        ),
        ("def f(): return Recipe(**vars(build()) | {'loss': lambda *_: 1.0})", "a float", False),
    ],
)
def test_mistakes_in_a_recipe_are_told_without_our_frames(tiny, code, last_line, has_frames):
    tiny.write_text(tiny.read_text() + code)
    with pytest.raises((SyntaxError, ImportError, TypeError, ValueError)) as raised:
        trained(model="tiny.py:f")
    raised.value.__traceback__ = raised.tb.tb_next.tb_next  # less this file's own frames
    told = user_traceback(raised.value)
    assert last_line in told.splitlines()[-1]
    assert ('tiny.py", line' in told) == has_frames
    assert "workloads" not in told


def test_batches_keep_their_types_as_their_tensors_move():
    @dataclass(frozen=True)
    class Batch:
        parts: object

    original = Batch([transformers.BatchEncoding({"x": torch.ones(1)}), "text"])
    moved = map_tensors(original, lambda tensor: tensor + 1)
    assert (moved.parts[0].x, moved.parts[1], original.parts[0].x) == (2, "text", 1)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4, bias=False) for _ in range(3))
        self.layers[2].weight = self.layers[0].weight
        self.register_buffer("order", torch.tensor([3, 2, 1, 0]))

    def forward(self, x):
        return self.layers[2](self.layers[1](self.layers[0](x)))[:, self.order]


def test_fsdp_keeps_buffers_and_ties_and_counts_its_traffic(tiny):
    workload = resolve(Settings(model="tiny.py:build", device="cpu")).setup.workload
    recipe = Recipe(model=Tied, batches=print, loss=print)
    sharded = Fsdp(recipe, workload, CPU, None)
    sharded.wrapped(torch.ones(1, 4)).sum().backward()
    assert sharded.model.order.tolist() == [3, 2, 1, 0]
    assert len(list(sharded.model.parameters())) == 2
    # The tied weight is gathered once and the middle one twice; both are reduced. Each is 64 B.
    assert sharded.traffic_bytes == (3 + 2) * 64 / 2
    assert Fsdp(replace(recipe, blocks=()), workload, CPU, None).traffic_bytes == 2 * 64


def test_a_checkpoint_comes_back_whole_and_leaves_no_file():
    tensors = [torch.arange(250_000.0)]
    save_s, load_s, size_bytes = time_checkpoint(tensors, Path(), lambda _: tensors[0].add_(1))
    assert torch.equal(tensors[0], torch.arange(250_000.0) + 1)
    assert min(save_s, load_s) > 0
    assert size_bytes == pytest.approx(1e6, rel=0.01)
    assert list(Path().iterdir()) == []
