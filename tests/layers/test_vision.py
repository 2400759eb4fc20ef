"""The positions of a prompt with images and videos, and the RoPE of the vision tower, against transformers'."""

import sys
from contextlib import nullcontext

import pytest
import torch

from opreg import ConfigError, InvalidInputError, RotaryEmbedding, get_rope, mrope_positions
from opreg.layers.configs.transformers_config import is_older_than
from opreg.layers.configs.vision import FAMILIES

transformers = pytest.importorskip("transformers")
from family_checks import build, without_transformers  # noqa: E402

IMAGE, VIDEO = 151655, 151656
QWEN2, QWEN2_5, QWEN3 = ({"model_type": name} for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"))


@pytest.fixture(params=FAMILIES)
def family(request):
    if request.param not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    return transformers.CONFIG_MAPPING[request.param]


def code_of(config):
    """The family's model class, and its module."""
    model = transformers.MODEL_MAPPING[type(config)]
    return model, sys.modules[model.__module__]


def rope_index(config, tokens, **grids):
    model = object.__new__(code_of(config)[0])  # the rule reads only the config
    vars(model)["config"] = config
    kinds = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
    positions, delta = model.get_rope_index(tokens[None], kinds[None], **grids)
    return positions[:, 0].tolist(), delta.item()


def random_prompt(config, kinds):
    """Tokens with these kinds of media in turn, as the family's processor lays them out, and their grids."""
    merge, tokens, grids = config.vision_config.spatial_merge_size, [], {}
    for kind in kinds:
        frames, rows, columns = torch.randint(1, 7, (3,)).tolist()
        frames = 1 if kind == "image" else 2 * frames
        grids.setdefault(f"{kind}_grid_thw", []).append([frames, rows * merge, columns * merge])
        frame = [getattr(config, f"{kind}_token_id")] * (rows * columns)
        is_split = not config.model_type.startswith("qwen2")
        tokens += ([*frame, 1, 2] * frames if is_split else frame * frames) + [3] * rows
    grids = {name: torch.tensor(each) for name, each in grids.items()}
    if config.model_type == "qwen2_5_vl" and "video" in kinds:
        grids["second_per_grid_ts"] = 3 * torch.rand(kinds.count("video"))
    return torch.tensor(tokens), grids


def positions_of(*arguments, **options):
    positions, delta = mrope_positions(*arguments, **options)
    return positions.tolist(), delta


@pytest.mark.parametrize("kinds", [["image"] * 3, ["video", "image", "video"]], ids=["images", "videos"])
def test_positions_equal_transformers_from_every_form_of_config(family, kinds, tmp_path):
    if "video" in kinds and family.model_type.startswith("qwen2") and is_older_than("5.27"):
        pytest.skip("this transformers lets the text after a video overlap it")
    usual, edited = family(), family(image_token_id=11, video_token_id=12, vision_config={"spatial_merge_size": 3})
    edited.vision_config.tokens_per_second = 25
    edited.save_pretrained(tmp_path)
    forms = [usual, {"model_type": usual.model_type}], [edited, edited.to_dict(), tmp_path, f"{tmp_path}/config.json"]
    for config, *others in forms:
        for form in (config, *others):
            tokens, grids = random_prompt(config, kinds)
            expected = rope_index(config, tokens, **grids)
            with nullcontext() if form is config else without_transformers():
                assert positions_of(form, tokens, **grids) == expected


@pytest.mark.skipif(is_older_than("5.27"), reason="this transformers drops the fraction of a second")
@pytest.mark.parametrize("form", [list, torch.tensor], ids=["list", "tensor"])
def test_time_is_rounded_down_as_in_transformers(form):
    config = transformers.Qwen2_5_VLConfig(vision_config={"tokens_per_second": 25})
    tokens, grid = torch.tensor([VIDEO] * 200), torch.tensor([[200, 2, 2]])
    for fps in range(1, 61):
        video = {"video_grid_thw": grid, "second_per_grid_ts": form([2 / fps])}
        assert positions_of(config, tokens, **video) == rope_index(config, tokens, **video)


def test_text_follows_the_last_frame_of_a_video():
    positions, delta = positions_of(QWEN2_5, [5, *[VIDEO] * 4, 6], None, [[2, 2, 4]], second_per_grid_ts=[1.5])
    assert positions == [[0, 1, 1, 7, 7, 8], [0, 1, 1, 1, 1, 8], [0, 1, 2, 1, 2, 8]]
    assert delta == 3


@pytest.mark.parametrize("length", [0, 5])
def test_text_alone_counts_up_on_the_tokens_device(length, device):
    positions, delta = mrope_positions(QWEN3, torch.zeros(length, dtype=torch.int32, device=device))
    torch.testing.assert_close(positions, torch.arange(length, device=device).expand(3, -1))
    assert delta == 0


@pytest.mark.parametrize(
    ("config", "arguments", "words"),
    [
        (QWEN2, ([1, IMAGE, 2], [[1, 4, 4]]), r"1 image placeholders from index 1 on, but .*\[1, 4, 4\] needs .* 4"),
        (QWEN2, ([IMAGE],), "image_grid_thw has no grid left"),
        (QWEN2, ([VIDEO], [[1, 2, 2]]), "video_grid_thw has no grid left"),
        (QWEN2, ([IMAGE], [[1, 2, 2]] * 2), r"no placeholders left for image_grid_thw\[1\]"),
        (QWEN2, ([IMAGE], [[2**40, 2**40, 2**40]]), "needs a run of"),
        (QWEN3, ([VIDEO] * 2, None, [[2, 2, 2]]), r"frame 0 of video_grid_thw\[0\] .* needs a run of 1"),
        (QWEN3, ([VIDEO], None, [[2**40, 2, 2]]), "more frames than"),
        (QWEN2, ([IMAGE], [[1, 3, 2]]), "multiples of 2"),
        (QWEN2, ([IMAGE], [[1, -2, -2]]), "must be positive"),
        (QWEN2, ([IMAGE], [1, 2, 2]), r"image_grid_thw must be integers \[N, 3\]"),
        (QWEN2, ([[1, 2]],), "one sequence"),
        (QWEN2, ([1.5],), "must be integers"),
        (QWEN2, ("text",), "input_ids must be a tensor or a list"),
    ],
)
def test_grids_and_tokens_that_disagree_are_refused(config, arguments, words):
    with pytest.raises(InvalidInputError, match=words):
        mrope_positions(config, *arguments)


@pytest.mark.parametrize(
    ("config", "seconds"), [(QWEN2, [1]), (QWEN2_5, [1, 1]), (QWEN2_5, [-1]), (QWEN2_5, [torch.nan]), (QWEN2_5, 1)]
)
def test_durations_that_cannot_be_used_are_refused(config, seconds):
    with pytest.raises(InvalidInputError, match="second_per_grid_ts"):
        mrope_positions(config, [VIDEO], None, [[1, 2, 2]], second_per_grid_ts=seconds)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "glm4v"}, "does not know the images of model_type 'glm4v'"),
        ({"model_type": "qwen2_5_omni"}, "'qwen2_5_omni'"),
        ({"model_type": "qwen2_vl_text"}, "pass the whole model's config"),
        (QWEN2 | {"vision_config": 3}, "vision_config is 3"),
    ],
)
def test_another_family_is_refused_by_name(config, words):
    with pytest.raises(ConfigError, match=words):
        mrope_positions(config, [1])
    with pytest.raises(ConfigError, match=words):
        build(config, layer_type="vision")


@pytest.mark.parametrize("seconds", [[1.0], torch.tensor([1])])
def test_a_videos_times_do_not_depend_on_the_default_dtype(seconds):
    torch.set_default_dtype(torch.bfloat16)
    try:
        positions, _ = mrope_positions(QWEN2_5, [VIDEO] * 300, None, [[300, 2, 2]], second_per_grid_ts=seconds)
    finally:
        torch.set_default_dtype(torch.float32)
    assert positions[0].tolist() == list(range(0, 1200, 4))


def test_a_video_too_long_for_a_position_is_refused():
    with pytest.raises(InvalidInputError, match="second_per_grid_ts puts the last frame"):
        mrope_positions(QWEN2_5, [VIDEO] * 2, None, [[2, 2, 2]], second_per_grid_ts=[1e30])


def tower_rotation(config):
    """Positions [2, T], a query and a key, and what the family's vision code makes of those."""
    source, tower = code_of(config)[1], config.vision_config
    (rotary,) = (kind for name, kind in vars(source).items() if name.endswith("VisionRotaryEmbedding"))
    positions = torch.randint(300, (9, 2))
    cos, sin = rotary(tower)(torch.empty(0), positions)
    heads = torch.randn(2, 9, 3, cos.shape[-1]).unbind()
    return positions.T, heads, source.apply_rotary_pos_emb_vision(*heads, cos, sin)


@pytest.mark.parametrize(
    "keys",
    [{}, {"num_heads": 4, "rope_parameters": {"rope_theta": 70.0}}, {"num_attention_heads": 8}],
    ids=["usual", "edited", "another name"],
)
def test_a_towers_rope_equals_transformers_from_every_form_of_config(family, keys, device, tmp_path):
    config = family(vision_config=keys)
    config.save_pretrained(tmp_path)
    positions, heads, expected = tower_rotation(config)
    released = {"model_type": config.model_type, "depth": 2} | keys
    with without_transformers():
        layers = [build(form, layer_type="vision") for form in (tmp_path, {**released, "vision_config": keys})]
    layers += [build(config, layer_type="vision"), build(config.vision_config), build(released)]
    for layer in layers:
        ours = layer.to(device)(positions.to(device), *(each.to(device) for each in heads))
        torch.testing.assert_close(ours, expected, check_device=False)


def test_a_towers_layer_compiles_and_takes_only_rows_and_columns():
    layer = RotaryEmbedding.from_config(QWEN2, layer_type="vision")
    positions, heads, expected = tower_rotation(transformers.Qwen2VLConfig())
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(positions, *heads), expected)
    with pytest.raises(InvalidInputError, match=r"\[2, T\].*got \[9, 2\]"):
        layer(positions.T, *heads)


def test_a_tower_with_another_layout_or_rule_is_refused():
    with pytest.raises(ConfigError, match="vision tower 'pixtral' is not supported"):
        build(transformers.PixtralVisionConfig(), max_position=64)
    with pytest.raises(ConfigError, match="must be 'axial'"):
        build(QWEN3 | {"vision_config": {"rope_scaling": {"type": "linear", "factor": 2}}}, layer_type="vision")
    with pytest.raises(ConfigError, match="multiple of 4"):
        get_rope(6, rotary_dim=6, max_position=8, base=100, rope_scaling={"rope_type": "axial"})
