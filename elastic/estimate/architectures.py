"""Reading a Transformers config.json into a model's shape, and counting its parameters exactly."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from elastic.common.errors import InputError
from elastic.common.files import StrPath, open_text, parse_json
from elastic.common.records import validated
from elastic.estimate.runs import ModelShape, Norm

_Size = Annotated[int, Field(ge=1, le=10**8)]
_SizeOrZero = Annotated[int, Field(ge=0, le=10**8)]
_HOW_TO_NAME = "Give a config.json, its folder, or hf:NAME."
_MEASURE_IT = "`elastic profile --emulate-gpus` can measure it on one GPU."
# The tensors that an activation keeps for the backward pass, where it is written in Python.
_ACTIVATION_TENSORS = {"gelu_new": 4, "gelu_fast": 7}


@dataclass(frozen=True)
class Family:
    """What is true of every model of one `model_type`, whatever its config.json says."""

    defaults: dict[str, Any] = field(default_factory=dict)
    norm: Norm = "rms"
    norms: int = 2
    qk_norm: bool = False
    gated_mlp: bool = True
    biases: Literal["configured", "none", "qkv", "all"] = "configured"
    """Which of a layer's matrices have a bias."""
    learns_positions: bool = False
    is_encoder: bool = False
    attention_modules: Sequence[str] = ("q_proj", "k_proj", "v_proj", "o_proj")
    """The names by which peft finds the attention's matrices."""


@dataclass(frozen=True)
class Model:
    """A model that was read from its configuration.

    Attributes:
        name: A short name for it, such as that of its folder.
        source: How `elastic profile --model hf:` finds it.
        model_type: Its architecture, as Transformers calls it.
        shape: Its sizes.
        parameters: All of its weights, with a language model's head, as Transformers counts them.
        max_seq_len: The longest sequence that it is configured for.
    """

    name: str
    source: str
    model_type: str
    shape: ModelShape
    parameters: int
    max_seq_len: int

    @property
    def family(self) -> Family:
        return families()[self.model_type]


def _either(*keys: str, **more: Any) -> Any:
    """A field that families spell differently. Of those that a file has, the first counts."""
    return Field(validation_alias=AliasChoices(*keys), **more)


class _Config(BaseModel):
    """The keys of a config.json that matter here."""

    vocab_size: _Size
    hidden_size: _Size = _either("hidden_size", "n_embd")
    layers: int = _either("num_hidden_layers", "n_layer", ge=1, le=10_000)
    heads: _Size = _either("num_attention_heads", "n_head")
    max_positions: _Size = _either("max_position_embeddings", "n_positions")
    ffn: _Size | None = _either(
        "moe_intermediate_size", "intermediate_size", "n_inner", default=None
    )
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    tie_word_embeddings: bool = False
    activation: str = _either("activation_function", "hidden_act", default="")
    dropout: float = _either("resid_pdrop", "hidden_dropout_prob", "hidden_dropout", default=0.0)
    final_logit_softcapping: float | None = None
    type_vocab_size: _SizeOrZero = 0

    attention_bias: bool = False
    mlp_bias: bool = False
    qkv_bias: bool = True

    sliding_window: _SizeOrZero | None = None
    use_sliding_window: bool = True
    max_window_layers: _SizeOrZero = 0
    """The layers, from the first on, that have no window."""
    sliding_window_pattern: _Size | None = None
    """One layer in so many has no window."""
    layer_types: list[str] | None = None

    experts: int = _either("num_local_experts", "num_experts", default=1, ge=1, le=100_000)
    num_experts_per_tok: _Size = 1
    shared_expert_intermediate_size: _SizeOrZero = 0
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    add_cross_attention: bool = False


@cache
def families() -> dict[str, Family]:
    """The architectures that are modelled, by `model_type`."""
    text = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    return {name: Family(**fields) for name, fields in tomllib.loads(text).items()}


def read_model(model: StrPath) -> Model:
    """Read a model's configuration. Only a model on the Hugging Face Hub needs a network.

    Args:
        model: A config.json, its folder, or `hf:NAME`. NAME is a model on the Hub, or an
            architecture such as `llama`, which then has Transformers' default sizes.

    Raises:
        InputError: If it cannot be read, or its architecture is not modelled.
    """
    source = str(model).removeprefix("hf:")
    path = Path(source)
    if source != str(model) and not path.exists():
        if source in families():
            return _model_from({"model_type": source}, str(model), source, source)
        return _model_from(_read_json(_download(source)), str(model), path.name, source)
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise InputError(f"{path}: there is no such file. {_HOW_TO_NAME}")
    if path.name == "config.json":
        return _model_from(
            _read_json(path), str(path), path.absolute().parent.name, str(path.parent)
        )
    return _model_from(_read_json(path), str(path), path.stem, source)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the Hub's client has many of its own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"hf:{name}: its config.json cannot be fetched ({cause}). Check the name, log in with "
            "`hf auth login` if the model is gated, or give the file."
        ) from None


def _read_json(path: Path) -> Any:
    with open_text(path) as stream:
        return parse_json(str(path), stream.read())


def _model_from(content: Any, where: str, name: str, source: str) -> Model:
    model_type = content.get("model_type") if isinstance(content, dict) else None
    if not isinstance(model_type, str):
        raise InputError(
            f"{where} has no model_type, so its architecture is unknown. {_HOW_TO_NAME}"
        )
    if model_type not in families():
        raise InputError(
            f"{where}: the architecture {model_type} is not modelled. Those that are: "
            f"{', '.join(families())}. {_MEASURE_IT}"
        )
    family = families()[model_type]
    config = validated(_Config, family.defaults | content, where, "Correct it.")
    if problem := _problem_with(config):
        raise InputError(f"{where}: {problem}")
    shape = _shape(config, family)
    parameters = _count_parameters(config, family, shape)
    return Model(name, source, model_type, shape, parameters, config.max_positions)


def _problem_with(config: _Config) -> str | None:
    """Why a configuration of a known family cannot be estimated, or None if it can."""
    if config.heads % (config.num_key_value_heads or config.heads):
        return "num_key_value_heads does not divide the attention heads. Correct one."
    if not config.head_dim and config.hidden_size % config.heads:
        return "the attention heads do not divide the hidden size. Correct one, or give head_dim."
    if config.num_experts_per_tok > config.experts:
        return "num_experts_per_tok is more than the experts. Correct one."
    if config.mlp_only_layers or config.decoder_sparse_step != 1:
        return f"dense layers among expert layers are not modelled. {_MEASURE_IT}"
    if config.add_cross_attention:
        return f"cross-attention is not modelled. {_MEASURE_IT}"
    if others := set(config.layer_types or ()) - {"full_attention", "sliding_attention"}:
        return f"layers of the type {min(others)} are not modelled. {_MEASURE_IT}"
    return None


def _shape(config: _Config, family: Family) -> ModelShape:
    ffn = config.ffn or 4 * config.hidden_size
    windowed_layers = _windowed_layers(config) if "sliding_window" in family.defaults else 0
    # A shared expert works like so many more experts, which every token passes through.
    shared_experts = round(config.shared_expert_intermediate_size / ffn)
    return ModelShape(
        layers=config.layers,
        hidden=config.hidden_size,
        heads=config.heads,
        kv_heads=config.num_key_value_heads or config.heads,
        head_dim=config.head_dim or config.hidden_size // config.heads,
        ffn=ffn,
        vocab=config.vocab_size,
        gated_mlp=family.gated_mlp,
        tied_embeddings=config.tie_word_embeddings,
        experts=config.experts + shared_experts,
        active_experts=config.num_experts_per_tok + shared_experts,
        causal=not family.is_encoder,
        sliding_window=(config.sliding_window or 0) if windowed_layers else 0,
        windowed_layers=windowed_layers,
        norm=family.norm,
        norms=family.norms,
        qk_norm=family.qk_norm,
        activation_tensors=_ACTIVATION_TENSORS.get(config.activation, 1),
        dropouts=2 if config.dropout else 0,
        capped_logits=bool(config.final_logit_softcapping),
    )


def _windowed_layers(config: _Config) -> int:
    if not (config.sliding_window and config.use_sliding_window):
        return 0
    if config.layer_types:
        return min(config.layers, config.layer_types.count("sliding_attention"))
    if config.sliding_window_pattern:
        return config.layers - config.layers // config.sliding_window_pattern
    return max(0, config.layers - config.max_window_layers)


def _count_parameters(config: _Config, family: Family, shape: ModelShape) -> int:
    hidden = shape.hidden
    norm = 2 * hidden if family.norm == "layer" else hidden
    layer = shape.attention_weights + config.experts * shape.mlp_weights + family.norms * norm
    layer += _count_biases(config, family, shape)
    if family.qk_norm:
        layer += 2 * shape.head_dim
    if config.experts > 1:  # the router
        layer += hidden * config.experts
    if config.shared_expert_intermediate_size:  # with a gate of its own
        layer += 3 * hidden * config.shared_expert_intermediate_size + hidden

    outside = norm + shape.embedding_weights * (1 if shape.tied_embeddings else 2)
    if family.learns_positions:
        outside += (config.max_positions + config.type_vocab_size) * hidden
    if family.is_encoder:  # the masked head has a dense layer, a norm, and biases
        outside += (
            hidden * hidden + hidden + norm + shape.vocab * (1 if shape.tied_embeddings else 2)
        )
    return shape.layers * layer + outside


def _count_biases(config: _Config, family: Family, shape: ModelShape) -> int:
    attention = sum(outputs for _, outputs in shape.attention_matrices)
    mlp = sum(outputs for _, outputs in shape.mlp_matrices)
    if family.biases == "all":
        return attention + mlp
    if family.biases == "qkv" and config.qkv_bias:
        return attention - shape.hidden
    if family.biases == "configured":
        return (attention if config.attention_bias else 0) + (mlp if config.mlp_bias else 0)
    return 0
