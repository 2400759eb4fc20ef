"""Every text model of transformers that has a RoPE is equal to ours, or refused. `make test-families`."""

import pytest
import transformers

import transformers_models as models
from family_checks import (
    TABLE_LENGTH,
    assert_repeats,
    build,
    config_of,
    parsed,
    rotations_of,
    softmax_multipliers,
    with_rule,
    without_transformers,
)
from opreg import ConfigError
from opreg.layers.configs.families import _tables, family_of
from opreg.layers.configs.model_config import ModelConfig
from opreg.layers.configs.transformers_config import is_older_than

LISTED = {name for table in ("pairing", "refused") for names in _tables()[table].values() for name in names.split()}
INSTALLED = {*models.text_models(), *(LISTED & {*transformers.CONFIG_MAPPING.keys()})}
KNOWN = sorted(name for name in INSTALLED if family_of(name).pairing)
# Without transformers, opreg follows the newest.
CHANGED_SINCE = ["hy_v4"] if is_older_than("5.25") else []
# A key at the top counts, although these families' classes pass it over.
READ_DESPITE_TRANSFORMERS = {
    "older names": ["gpt_neox", "gpt_neox_japanese", "modernbert", "modernbert-decoder", "olmo3"],
    "a share of the head": ["gpt_neox", "gpt_neox_japanese", "mellum", "mimo_v2_flash", "step3p5"],
}
# Their classes have other names, or their configs have other heads' sizes, so `from_config` asks.
NOT_SETTLED_BY_CLASS = [
    "evolla",
    "paddleocr_vl_text",
    "qwen2_5_omni_text",
    "qwen3_omni_moe_text",
    "step3p5",
    "ultrabert",
    "zamba2",
]

ROPE_KEYS = ("rope_parameters", "rope_theta", "partial_rotary_factor", "layer_rope_theta")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# name: (the keys to leave out of a family's default config, those to add)
EDITS = {
    "omitted keys": ((*ROPE_KEYS, "head_dim", "qk_rope_head_dim", "per_layer_config"), {}),
    "older names": (ROPE_KEYS, {"rope_theta": 7e4, "rope_scaling": YARN | {"attn_factor": 0.9, "alpha": 3.0}}),
    "a share of the head": (ROPE_KEYS, {"partial_rotary_factor": 0.5}),
    "other families' keys": (
        (),
        {"rope_interleave": False, "rope_local_base_freq": 3e3, "global_head_dim": 32, "alibi": True},
    ),
}


def test_every_listed_family_is_swept():
    assert LISTED <= INSTALLED or is_older_than("5.27")


@pytest.mark.parametrize("model_type", KNOWN)
def test_a_known_family_equals_transformers_from_its_object_and_its_file(model_type, tmp_path):
    config = config_of(model_type)
    config.save_pretrained(tmp_path)
    seen = rotations_of(config)
    assert_repeats(*seen, config)
    assert_repeats(*seen, tmp_path)
    for layer_type in set(getattr(config, "layer_types", None) or ()) - {each.layer_type for each in seen[1]}:
        with pytest.raises(ConfigError, match="no RoPE"):
            build(config, layer_type=layer_type)
    if "needs_transformers" not in family_of(model_type).traits and model_type not in CHANGED_SINCE:
        with without_transformers():
            assert_repeats(*seen, tmp_path)


@pytest.mark.parametrize("model_type", KNOWN)
def test_a_file_without_a_model_type_is_known_by_its_class(model_type):
    config, name = config_of(model_type), models.model_of(model_type).__name__
    keys = config.to_dict() | {"model_type": None, "architectures": [name]}
    options = {"layer_type": next(iter(ModelConfig.of(config.to_dict()).tables()))}
    try:
        assert repr(build(keys, **options)) == repr(build(config, **options))
    except ConfigError:
        assert model_type in NOT_SETTLED_BY_CLASS


@pytest.mark.parametrize("model_type", sorted(INSTALLED - set(KNOWN)))
def test_any_other_family_is_refused(model_type):
    with pytest.raises(ConfigError):
        build(config_of(model_type))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("model_type", KNOWN)
def test_an_edited_file_equals_transformers_and_is_not_misread_without_it(model_type, edit):
    omitted, added = EDITS[edit]
    keys = {key: value for key, value in config_of(model_type).to_dict().items() if key not in omitted} | added
    given = keys
    if model_type in READ_DESPITE_TRANSFORMERS.get(edit, ()):
        layer = build(keys, layer_type="full_attention")
        assert "base=70000," in repr(layer) if edit == "older names" else 2 * layer.rotary_dim == layer.head_size
        return
    if model_type.startswith("gemma4") and edit == "a share of the head":
        with pytest.raises(ConfigError, match="unstated type of layer"):
            build(keys, layer_type="full_attention")
        return
    if model_type == "cohere2_moe" and "rope_scaling" in added:  # its class keeps that key, but never applies it
        given = keys | {"rope_parameters": dict(added["rope_scaling"])}
    try:
        seen = rotations_of(parsed(given))
    except Exception as error:
        pytest.skip(f"transformers cannot run it: {type(error).__name__}")
    if (model_type, edit) == ("glm4_moe", "omitted keys"):  # its default sizes rotate 21 channels of 42
        with pytest.raises(ConfigError, match="must be even"):
            build(keys)
        return
    assert_repeats(*seen, keys, max_position=TABLE_LENGTH)
    if model_type in CHANGED_SINCE:
        return
    with without_transformers():
        try:
            assert_repeats(*seen, keys, max_position=TABLE_LENGTH)
        except ConfigError:
            assert family_of(model_type).traits & {"needs_transformers", "needs_rope_parameters"}


@pytest.mark.parametrize("model_type", KNOWN)
def test_the_softmax_multiplier_is_that_of_the_familys_attention(model_type):
    keys = config_of(model_type).to_dict()
    rule = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
    try:
        multipliers = softmax_multipliers(keys, rule)
    except Exception as error:
        assert "scales_softmax" not in family_of(model_type).traits
        pytest.skip(f"transformers cannot run it with YaRN: {type(error).__name__}")
    for layer_type, expected in multipliers.items():
        layer = build(with_rule(keys, rule), layer_type=layer_type)
        assert layer.softmax_multiplier == pytest.approx(expected)
