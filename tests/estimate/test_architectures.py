import json
import random

import pytest
from damage import ROUNDS, damaged_json
from made_up_runs import LLAMA_8B

from elastic import InputError
from elastic.estimate import estimate, read_model
from elastic.estimate.architectures import families

ODD_SIZES = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 6, "vocab_size": 501}
SWITCHED = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "num_key_value_heads": 2},
    "mistral": {"head_dim": 24, "num_key_value_heads": 3, "attention_bias": True},
    "mixtral": {"num_local_experts": 3, "num_key_value_heads": 1},
    "qwen2": {"num_key_value_heads": 2},
    "qwen2_moe": {
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 100,
        "qkv_bias": False,
    },
    "qwen3": {"attention_bias": True, "num_key_value_heads": 2},
    "qwen3_moe": {"num_key_value_heads": 2, "num_experts": 9, "head_dim": 10},
    "gemma": {"attention_bias": True, "num_key_value_heads": 1},
    "gemma2": {"num_key_value_heads": 2},
    "gemma3_text": {"num_key_value_heads": 2},
    "gpt2": {"n_inner": 100, "n_positions": 77},
    "gpt_neox": {"attention_bias": False},
    "bert": {"type_vocab_size": 3},
}


def counted_by_transformers(config):
    import torch
    import transformers

    is_encoder = config.model_type == "bert"
    builder = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return builder.from_config(config).num_parameters()


@pytest.mark.parametrize("model_type", families())
def test_parameters_are_counted_as_transformers_counts_them(model_type, write):
    from transformers import AutoConfig

    usual = AutoConfig.for_model(model_type)
    assert read_model(f"hf:{model_type}").parameters == counted_by_transformers(usual)

    given = (
        ODD_SIZES | SWITCHED[model_type] | {"tie_word_embeddings": not usual.tie_word_embeddings}
    )
    changed = AutoConfig.for_model(model_type, **given)
    changed.save_pretrained("saved")
    terse = write("terse.json", json.dumps(given | {"model_type": model_type}))
    expected = counted_by_transformers(changed)
    assert (read_model("saved").parameters, read_model(terse).parameters) == (expected, expected)


def test_a_model_is_named_by_its_file_or_its_folder():
    spellings = [LLAMA_8B, LLAMA_8B / "config.json", f"hf:{LLAMA_8B}"]
    assert {(one.name, one.parameters) for one in map(read_model, spellings)} == {
        ("llama-8b", 8_030_261_248)
    }


def test_a_model_on_the_hub_is_read_from_its_config(monkeypatch):
    def download(name, file):
        if name != "team/model":
            raise OSError("404 Client Error.\nMore lines")
        return LLAMA_8B / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert read_model("hf:team/model").name == "model"
    with pytest.raises(InputError, match=r"hf:team/other: .* \(404 Client Error\.\)"):
        read_model("hf:team/other")


@pytest.mark.parametrize(
    ("config", "windowed_layers"),
    [
        ({"model_type": "mistral"}, 32),
        ({"model_type": "mistral", "sliding_window": None}, 0),
        ({"model_type": "qwen2", "sliding_window": 32768}, 0),
        ({"model_type": "qwen2", "use_sliding_window": True}, 4),
        ({"model_type": "gemma2"}, 13),
        ({"model_type": "gemma3_text"}, 22),
        ({"model_type": "llama", "sliding_window": 512}, 0),
    ],
)
def test_only_the_layers_that_have_a_window_get_one(config, windowed_layers, write):
    assert read_model(write("c.json", json.dumps(config))).shape.windowed_layers == windowed_layers


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"model_type": "mamba", "hidden_size": 768}, "the architecture mamba is not modelled"),
        ({"model_type": "deepseek_v3"}, "deepseek_v3 is not modelled"),
        ({"hidden_size": 768}, "has no model_type"),
        ([], "has no model_type"),
        ({"model_type": "llama", "num_key_value_heads": 5}, "does not divide"),
        ({"model_type": "llama", "hidden_size": -1}, "field hidden_size"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "dense layers among expert layers"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"]}, "linear_attention"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "cross-attention"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(config, phrase, elastic, write):
    write("c.json", json.dumps(config))
    assert elastic("estimate", "c.json", "--gpu", "h100").refused("c.json", phrase)


def test_a_damaged_config_is_estimated_or_refused(write):
    optional = {
        "head_dim": 128,
        "sliding_window": 4096,
        "mlp_bias": False,
        "rope_scaling": {"a": 8},
    }
    text = json.dumps({"model_type": "mixtral", "num_hidden_layers": 2} | optional)
    draw, refused = random.Random(0), 0
    for _ in range(ROUNDS):
        try:
            found = estimate(write("c.json", damaged_json(text, draw)), "h100", gpus=[8])
            json.dumps(found.summary(), allow_nan=False)
        except InputError:
            refused += 1
    assert 0 < refused < ROUNDS
