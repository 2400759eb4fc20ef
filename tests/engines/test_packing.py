"""Sequences that are packed into a row, against eager on each of them alone."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import opreg
from engines.graphs import CLOSE
from engines.tiny import PACKINGS, TINY, TOKENS, alone, assert_same, batch, gemma3_pair, pair, transformers
from opreg import InvalidInputError

BOUNDS = PACKINGS["bounds"]


@pytest.mark.parametrize(
    "said_by",
    [
        {"position_ids", "use_cache"},
        {"position_ids", "cu_seq_lens_q"},
        {"cu_seq_lens_q"},
        {"position_ids"},
        {"position_ids", "cu_seq_lens_q", "use_cache"},
        {"attention_mask", "cu_seq_lens_q"},
    ],
    ids=lambda names: "+".join(sorted(names)),
)
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_packed_sequences_and_their_gradients_equal_eagers_on_each_alone(model_type, said_by):
    eager, model = pair(model_type)
    tokens, lengths = torch.randint(2, 90, (2, 11)), [8, 3, 2, 9]
    causal = torch.full((2, 1, 11, 11), -torch.inf).triu(1)
    layers = {"full_attention": causal, "sliding_attention": causal + torch.full((11, 11), -torch.inf).tril(-6)}
    keywords = {
        "position_ids": torch.cat([torch.arange(length) for length in lengths]).view(2, 11),
        "cu_seq_lens_q": torch.tensor([0, 8, 11, 13, 22], dtype=torch.int32),
        "attention_mask": causal if model_type == "llama" else layers,
        "use_cache": False,
    }
    expected = torch.cat([eager(alone[None]).logits[0] for alone in tokens.flatten().split(lengths)])
    actual = model(tokens, **{name: keywords[name] for name in said_by}).logits.flatten(0, 1)
    found = [
        (logits, torch.autograd.grad(logits.square().mean(), list(each.model.layers[0].parameters())))
        for logits, each in ((actual, model), (expected, eager))
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_bounds_that_cannot_be_those_of_the_pass_are_refused():
    model, bounds = pair("llama")[1], torch.tensor([0, 4, 9])
    with pytest.raises(InvalidInputError, match="as with a filled cache"):
        model(TOKENS, None, None, model(TOKENS).past_key_values, cu_seq_lens_q=bounds)
    with pytest.raises(InvalidInputError, match="rise from 0 within the pass"):
        model(**batch("left"), cu_seq_lens_q=bounds * 4)


@pytest.mark.parametrize(("rows", "bounds", "lengths"), [(2, [0, 5, 22], [5, 6, 11]), (1, [0, 9], [9])])
def test_as_many_sequences_as_rows_need_not_be_the_rows(rows, bounds, lengths):
    eager, model = pair("llama")
    tokens = torch.randint(2, 90, (rows, 11))
    expected = torch.cat([eager(alone[None]).logits[0] for alone in tokens.flatten()[: bounds[-1]].split(lengths)])
    actual = model(tokens, cu_seq_lens_q=torch.tensor(bounds)).logits.flatten(0, 1)
    torch.testing.assert_close(actual[: bounds[-1]], expected, rtol=1e-3, atol=1e-3)


def test_one_sequence_a_row_is_not_refused_whatever_the_tokens_parameter_is_called():
    class Renamed(transformers.StableLmModel):
        def forward(self, tokens, **keywords):
            return super().forward(tokens, **keywords).last_hidden_state

    eager = Renamed(transformers.StableLmConfig(**TINY, attn_implementation="eager")).eval()
    tokens, models = torch.randint(2, 90, (1, 5)), [eager, opreg.transformers.apply(copy.deepcopy(eager))]
    assert_same(models, lambda model: model(tokens, cu_seq_lens_q=torch.tensor([0, 5])))


def test_bounds_of_one_sequence_a_row_change_nothing():
    inputs = batch("left") | {"cu_seq_lens_q": torch.tensor([0, 11, 18, 20]), "logits_to_keep": 2}
    assert_same(pair("llama"), lambda model: model(**inputs).logits)
    step = {"cu_seq_lens_q": torch.tensor([0, 1])}
    assert_same(pair("llama"), lambda model: model(TOKENS[:, :1], None, None, model(TOKENS).past_key_values, **step)[0])


@pytest.mark.parametrize("mask", [None, torch.full((2, 1, 11, 11), -torch.inf).triu(1)], ids=["no mask", "4-D mask"])
def test_a_packed_sequence_ends_with_its_row_and_padding_may_follow_the_last(mask):
    eager, model = pair("llama")
    tokens = torch.randint(2, 90, (2, 11))
    expected = torch.cat([eager(alone[None]).logits[0] for alone in tokens.flatten()[:20].split([4, 7, 2, 7])])
    actual = model(tokens, attention_mask=mask, cu_seq_lens_q=torch.tensor([0, 4, 13, 20])).logits.flatten(0, 1)
    torch.testing.assert_close(actual[:20], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("model_type", ["stablelm", "gpt2", "llama4_text"])
def test_dropped_keywords_learned_positions_and_chunks_do_not_matter(model_type, packing, device):
    eager, model = pair(model_type, device)
    tokens, keywords = TOKENS.to(device), PACKINGS[packing]
    keywords = {name: x.to(device) if torch.is_tensor(x) else x for name, x in keywords.items()}
    assert_close(model(tokens, **keywords).logits, alone(eager, tokens), **CLOSE)


def patched_before_apply(model):
    """As accelerate does for a device_map."""
    model.model.forward = partial(type(model.model).forward, model.model)
    return opreg.transformers.apply(model).model


CALLS = {
    "backbone": lambda model: opreg.transformers.apply(model).model,
    "forward": lambda model: opreg.transformers.apply(model).model.forward,
    "wrapped": lambda model: opreg.transformers.apply(torch.nn.ModuleList([model]))[0].model,
    "deep copy": lambda model: copy.deepcopy(opreg.transformers.apply(model).model),
    "pickle": lambda model: pickle.loads(pickle.dumps(opreg.transformers.apply(model))).model,
    "patched": patched_before_apply,
}


@pytest.mark.parametrize("way", CALLS)
def test_every_way_to_call_a_model_separates_the_sequences_or_refuses_them(way):
    eager = pair("stablelm")[0]
    assert_close(CALLS[way](copy.deepcopy(eager))(TOKENS, **BOUNDS)[0], alone(eager.model), **CLOSE)
    with pytest.raises(InvalidInputError, match=r"Lfm2Model cannot keep apart .* cu_seq_lens_q"):
        CALLS[way](pair("lfm2")[0])(TOKENS, **BOUNDS)


def renamed(eager, _):
    model = copy.deepcopy(eager)
    model.set_attn_implementation("opreg")
    return model


def loaded(eager, folder):
    eager.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="opreg")


def built_from_a_switched_config(eager, _):
    model = transformers.AutoModelForCausalLM.from_config(opreg.transformers.apply(copy.deepcopy(eager)).config)
    model.load_state_dict(eager.state_dict())
    return model.eval()


@pytest.mark.parametrize("way", [renamed, loaded, built_from_a_switched_config])
def test_a_model_that_gets_opregs_attention_without_apply_separates_or_refuses_too(way, tmp_path):
    for model_type in ("stablelm", "gpt2"):
        eager = pair(model_type)[0]
        assert_close(way(eager, tmp_path / model_type)(TOKENS, **BOUNDS).logits, alone(eager), **CLOSE)
    with pytest.raises(InvalidInputError, match="its conv layers"):
        way(pair("lfm2")[0], tmp_path / "lfm2")(TOKENS, **BOUNDS)


@pytest.mark.parametrize("packing", ["bounds", "positions"])
def test_a_cache_that_a_packed_call_filled_goes_on_only_under_a_4d_mask(packing):
    eager, model = pair("llama")
    cache, token = model(TOKENS, **PACKINGS[packing]).past_key_values, torch.tensor([[4]])
    with pytest.raises(InvalidInputError, match="this cache holds sequences that were packed"):
        model(token, None, torch.tensor([[6]]), cache)
    sees_the_second = (torch.arange(10) >= 3).view(1, 1, 1, 10)
    expected = eager(torch.cat([TOKENS[:, 3:], token], dim=1)).logits[:, -1:]
    assert_close(model(token, sees_the_second, torch.tensor([[6]]), cache).logits, expected, **CLOSE)


def test_a_packed_cache_serves_again_once_it_is_emptied():
    eager, model = pair("llama")
    cache = transformers.StaticCache(model.config, 32)
    with torch.no_grad():
        model(TOKENS, None, None, cache, **BOUNDS)
        cache.reset()
        model(TOKENS[:, :8], None, None, cache)
        assert_close(model(TOKENS[:, 8:], None, None, cache).logits, eager(TOKENS).logits[:, 8:], **CLOSE)


def test_a_layer_takes_a_deep_copy_of_the_arguments_that_it_was_called_with():
    """As quantisers keep them for calibration."""
    eager, model = pair("stablelm")
    layer, calls = model.model.layers[0], []
    layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with torch.no_grad():
        model(TOKENS, **BOUNDS, use_cache=False)
        args, keywords = copy.deepcopy(calls[0])
    expected = eager(TOKENS[:, 3:], output_hidden_states=True).hidden_states[1]
    assert_close(layer(*args, **keywords)[:, 3:], expected, **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["stablelm", "llama4_text"])
def test_a_checkpoint_recomputes_the_sequences_apart(model_type, reentrant):
    eager, model = pair(model_type)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(TOKENS, **BOUNDS).logits.square().mean().backward()
    alone(eager).square().mean().backward()
    assert_close(*([weight.grad for weight in each.model.layers.parameters()] for each in (model, eager)), **CLOSE)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_convolution_is_refused_before_the_cache_is_written(packing):
    model = pair("lfm2")[1]
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(InvalidInputError, match="cu_seq_lens_q or position_ids: its conv layers"):
        model(
            TOKENS,
            None,
            PACKINGS[packing].get("position_ids"),
            cache,
            cu_seq_lens_q=PACKINGS[packing].get("cu_seq_lens_q"),
        )
    assert cache.get_seq_length() == 0


def test_a_convolution_that_was_added_later_is_found():
    model = pair("llama")[1]
    model.model.layers[0].mlp.shift = torch.nn.Conv1d(4, 4, 2)
    with pytest.raises(InvalidInputError, match="its Conv1d could carry"):
        model(TOKENS, **BOUNDS)


@pytest.mark.parametrize("padding", [None, "left", "middle", "right"])
def test_a_convolution_takes_rows_of_one_sequence_each(padding):
    inputs = batch(padding)
    mask = inputs["attention_mask"]
    lengths = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    inputs |= {"position_ids": (mask.cumsum(1) - 1) * mask, "cu_seq_lens_q": lengths}
    assert_same(pair("lfm2"), lambda model: model(**inputs).logits)


@pytest.mark.parametrize("own_mask", [False, True])
def test_a_tower_does_not_take_the_texts_bounds(own_mask):
    tower = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**TINY),
        vision_config=transformers.CLIPVisionConfig(
            **tower, image_size=4, patch_size=2, vocab_size=9, initializer_factor=9.0
        ),
        image_token_index=99,
    )
    eager = transformers.LlavaModel._from_config(config, attn_implementation="eager").eval()
    model, pixels = opreg.transformers.apply(copy.deepcopy(eager)), torch.randn(1, 3, 4, 4)
    tokens = torch.tensor([[7, 99, 99, 99, 99]])  # as many as the tower has
    mask = torch.full((1, 1, 5, 5), -torch.inf).triu(1) if own_mask else None
    actual = model(tokens, pixels, mask, cu_seq_lens_q=torch.tensor([0, 1, 5]))[0]
    assert_close(actual[:, 1:], eager(tokens[:, 1:], pixels)[0], **CLOSE)


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_tokens_of_a_packed_image_see_each_other(packing):
    eager, model = gemma3_pair()
    tokens, pixels = torch.tensor([[5, 6, 7, 99, 99, 99, 99, 3, 4]]), torch.randn(1, 3, 8, 8)
    is_image = (tokens == 99).long()
    actual = model(tokens, pixels, token_type_ids=is_image, **PACKINGS[packing]).logits
    assert_close(actual[:, 3:], eager(tokens[:, 3:], pixels, token_type_ids=is_image[:, 3:]).logits, **CLOSE)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_gap_in_the_positions_means_what_it_does_to_eager(use_cache):
    positions = torch.tensor([[2, 3, 4, 9, 10, 11, 12, 13, 14]])
    assert_same(pair("llama"), lambda model: model(TOKENS, position_ids=positions, use_cache=use_cache).logits)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_an_encoder_is_packed_by_bounds_but_not_by_positions(model_type):
    config = transformers.AutoConfig.for_model(model_type, **TINY)
    eager = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    model = opreg.transformers.apply(copy.deepcopy(eager))
    assert_close(model(TOKENS, **BOUNDS)[0], alone(eager), **CLOSE)
    assert_same([eager, model], lambda model: model(TOKENS, **PACKINGS["positions"])[0])


@pytest.mark.parametrize("mask", [None, TOKENS != 21])
def test_cross_attention_sees_all_of_the_encoder(mask):
    eager, model = pair("gpt2", add_cross_attention=True)
    encoded = {"encoder_hidden_states": torch.randn(1, 9, 128), "encoder_attention_mask": mask}
    assert_close(model(TOKENS, **BOUNDS, **encoded).logits, alone(partial(eager, **encoded)), **CLOSE)


def test_an_encoder_decoder_and_a_model_without_position_ids_are_refused():
    config = transformers.BartConfig(vocab_size=100, d_model=32, encoder_layers=1, decoder_layers=1)
    with pytest.raises(InvalidInputError, match="cu_seq_lens_q or position_ids: its cross attention"):
        opreg.transformers.apply(transformers.BartModel(config))(TOKENS, **BOUNDS)
    with pytest.raises(InvalidInputError, match="cu_seq_lens_q or position_ids: it takes no position_ids"):
        opreg.transformers.apply(transformers.BartForCausalLM(config))(TOKENS, **BOUNDS)


def test_a_model_that_drops_the_bounds_is_refused_under_a_mask_of_the_callers():
    with pytest.raises(InvalidInputError, match="does not hand cu_seq_lens_q to its attention"):
        pair("stablelm")[1](TOKENS, torch.full((1, 1, 9, 9), -torch.inf).triu(1), **BOUNDS)


def test_a_wrapper_with_its_own_config_hands_the_sequences_to_the_call_that_has_its_tokens():
    class Twice(transformers.PreTrainedModel):
        _can_set_attn_implementation = classmethod(lambda cls: True)

        def forward(self, input_ids, **keywords):
            return self.text(input_ids)[0], self.text(input_ids.flip(1))[0]

    eager, model = pair("stablelm")[0], Twice(transformers.PreTrainedConfig())
    model.text = copy.deepcopy(eager)
    actual = opreg.transformers.apply(model)(TOKENS, **BOUNDS)
    assert_close(actual, (alone(eager), eager(TOKENS.flip(1))[0]), **CLOSE)


@pytest.mark.parametrize(
    "mask", [torch.ones(2, 11), torch.full((2, 1, 11, 11), -torch.inf).triu(1)], ids=["2-D", "4-D"]
)
def test_as_many_sequences_as_rows_are_separated_under_a_mask(mask):
    eager, model = pair("llama")
    tokens = torch.randint(2, 90, (2, 11))
    actual = model(tokens, mask, cu_seq_lens_q=torch.tensor([0, 5, 22])).logits
    assert_close(actual[:1, 5:], eager(tokens[:1, 5:11]).logits, **CLOSE)


@pytest.mark.parametrize("model_type", ["mistral", "llama4_text"])
def test_positions_pack_a_padded_row(model_type):
    eager, model = pair(model_type)
    padded = partial(torch.nn.functional.pad, pad=(2, 1))
    if model_type == "llama4_text":  # its temperature counts padding too
        for layer in (*eager.model.layers, *model.model.layers):
            layer.self_attn.attn_temperature_tuning = False
    actual = model(padded(TOKENS), padded(TOKENS) != 0, padded(PACKINGS["positions"]["position_ids"])).logits
    assert_close(actual[:, 2:-1], alone(eager), **CLOSE)


def test_an_empty_static_cache_may_be_packed_but_no_filled_cache():
    eager, model = pair("llama")
    cache, positions = transformers.StaticCache(model.config, 32), PACKINGS["positions"]["position_ids"]
    with torch.no_grad():
        assert_close(model(TOKENS, None, None, cache, **BOUNDS).logits, alone(eager), **CLOSE)
        cache.reset()
        model(TOKENS, None, None, cache)
        with pytest.raises(InvalidInputError, match="as with a filled cache"):
            model(TOKENS, None, positions, cache)


def test_bounds_that_miss_a_soft_prompt_are_refused():
    with pytest.raises(InvalidInputError, match="cu_seq_lens_q ends before inputs_embeds"):
        pair("llama")[1](inputs_embeds=torch.randn(1, 4 + 9, 128), **BOUNDS)


@pytest.mark.parametrize("bounds", [[0.0, 3.0, 9.0], [[0, 3, 9]], [9]])
def test_bounds_of_another_type_or_shape_are_refused(bounds):
    with pytest.raises(InvalidInputError, match="must be integers"):
        pair("llama")[1](TOKENS, cu_seq_lens_q=torch.tensor(bounds))


def test_dropout_falls_back_to_eager_with_the_sequences_apart():
    eager, model = pair("llama", attention_dropout=1e-9)
    assert_close(opreg.transformers.apply(model, fallback=True).train()(TOKENS, **BOUNDS).logits, alone(eager), **CLOSE)


def test_a_layer_on_its_own_reads_the_bounds_in_each_call():
    eager, model = pair("llama")
    hidden, mask = torch.randn(1, 9, 128), torch.full((1, 1, 9, 9), -torch.inf).triu(1)
    angles, bounds = model.model.rotary_emb(hidden, torch.arange(9)[None]), torch.tensor([0, 3, 9])
    for cut in (3, 5):
        bounds.numpy()[1] = cut
        apart = mask.clone()
        apart[..., cut:, :cut] = -torch.inf
        actual = model.model.layers[0](hidden, mask, position_embeddings=angles, cu_seq_lens_q=bounds)
        assert_close(actual, eager.model.layers[0](hidden, apart, position_embeddings=angles), **CLOSE)
