"""Models of transformers on opreg's attention, against its eager attention."""

import copy
import inspect
import pickle

import pytest
import torch

import opreg
from engines.tiny import MODELS, TINY, TOKENS, assert_same, batch, gemma3_pair, pair, transformers
from opreg import ConfigError, InvalidInputError


@pytest.mark.parametrize("padding", [None, "left", "middle", "right"])
@pytest.mark.parametrize("model_type", MODELS)
def test_logits_equal_eagers(model_type, padding, device):
    inputs = batch(padding, device)
    with torch.no_grad():
        expected, actual = (
            model(**inputs).logits[inputs["attention_mask"].bool()] for model in pair(model_type, device)
        )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("model_type", MODELS)
def test_greedy_tokens_equal_eagers(model_type, padding, cache, device):
    options = batch(padding, device) | {
        "max_new_tokens": 9,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    expected, actual = (model.generate(**options) for model in pair(model_type, device))
    assert torch.equal(actual, expected)


def test_an_image_passes_through_both_towers():
    tokens = torch.tensor([[5, 98, 99, 99, 99, 99, 7, 8]])
    inputs = {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == 99).int(),
        "pixel_values": torch.randn(16, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    with torch.no_grad():
        expected, actual = (model(**inputs).logits for model in pair("qwen2_vl"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_the_tokens_of_an_image_see_each_other_among_causal_text():
    tokens = torch.tensor([[5, 6, 99, 99, 99, 99, 7, 8, 9], [0, 0, 0, 4, 99, 99, 99, 99, 3]])
    inputs = {
        "attention_mask": tokens != 0,
        "token_type_ids": (tokens == 99).long(),
        "pixel_values": torch.randn(2, 3, 8, 8),
    }
    assert_same(gemma3_pair(), lambda model: model(tokens, **inputs).logits)


@pytest.mark.parametrize(("model_type", "padding", "kept"), [("gemma2", "right", 1), ("llama", "left", 5)])
def test_kept_logits_of_padding_that_sees_no_key_are_eagers(model_type, padding, kept):
    inputs = batch(padding)
    assert_same(pair(model_type, num_hidden_layers=4), lambda model: model(**inputs, logits_to_keep=kept).logits)


def test_labels_given_by_position_read_eagers_padding():
    tokens, mask = batch("left").values()
    assert_same(pair("llama"), lambda model: model(tokens, mask, None, None, None, tokens).loss)


def test_a_subclass_with_its_own_forward_reads_eagers_padding():
    class Pooled(transformers.LlamaModel):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask).last_hidden_state.mean(dim=1)

    eager, inputs = Pooled(transformers.LlamaConfig(**TINY, attn_implementation="eager")).eval(), batch("right")
    assert_same([eager, opreg.transformers.apply(copy.deepcopy(eager))], lambda model: model(**inputs))


def test_a_second_chat_turn_with_padding_in_the_middle_of_a_window_gives_eagers_tokens():
    def chat(model):
        options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True}
        first = model.generate(**turns[0], **options)
        tokens = torch.cat([first.sequences, turns[1]["input_ids"]], dim=1)
        mask = torch.cat([turns[0]["attention_mask"], torch.ones(3, 4).long(), turns[1]["attention_mask"]], dim=1)
        return model.generate(tokens, attention_mask=mask, past_key_values=first.past_key_values, **options).sequences

    turns = batch("left"), batch("left")
    assert_same(pair("gemma2"), chat)


def test_llama_4_generates_eagers_tokens_past_its_first_chunk():
    keys = {"attention_chunk_size": 4, "intermediate_size_mlp": 8, "num_local_experts": 2, "head_dim": 32}
    eager = transformers.Llama4ForCausalLM._from_config(
        transformers.Llama4TextConfig(**TINY, **keys), attn_implementation="eager"
    ).eval()
    options = batch("left") | {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "dynamic"}
    assert_same([eager, opreg.transformers.apply(copy.deepcopy(eager))], lambda model: model.generate(**options))


def test_pixtrals_images_of_different_sizes_do_not_see_each_other():
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.PixtralVisionConfig(**sizes, image_size=16, patch_size=4, initializer_range=0.2)
    eager = transformers.PixtralVisionModel._from_config(config, attn_implementation="eager").eval()
    inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "image_sizes": torch.tensor([[16, 8], [12, 16]])}
    assert_same([eager, opreg.transformers.apply(copy.deepcopy(eager))], lambda model: model(**inputs)[0])


def test_gradients_equal_eagers():
    inputs, found = batch("right"), []
    for model in pair("gpt_oss"):
        model(**inputs, labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)).loss.backward()
        found.append({name: weight.grad for name, weight in model.model.layers[0].self_attn.named_parameters()})
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)


def test_a_real_model_writes_the_same_text(smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32, attn_implementation="eager")
    inputs = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    assert torch.equal(opreg.transformers.apply(model).generate(**inputs, max_new_tokens=8, do_sample=False), expected)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_loss_that_reads_padding_and_its_gradients_equal_eagers(model_type):
    inputs, found = batch("left"), []
    for model in pair(model_type):
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        found.append([loss, *(weight.grad for weight in model.model.layers[0].self_attn.parameters())])
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_eagers_gradients(reentrant):
    config = transformers.GPT2Config(vocab_size=100, n_embd=128, n_head=2, n_layer=2, attn_pdrop=0.0)
    eager = transformers.GPT2LMHeadModel._from_config(config, attn_implementation="eager")
    inputs, found = batch("right"), []
    for model in (eager, opreg.transformers.apply(copy.deepcopy(eager))):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()].square().mean().backward()
        found.append([weight.grad for weight in model.transformer.h[0].attn.parameters()])
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("padding", ["left", "middle", "right"])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_plain_decoders_padding_has_an_attention_output_of_zero(model_type, padding):
    model, inputs, outputs = pair(model_type)[1], batch(padding), []
    model.get_decoder().layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, args: outputs.extend(args))
    model(**inputs)
    assert torch.equal(outputs[0].any(dim=-1), inputs["attention_mask"].bool())


def test_padding_equals_eagers_where_a_head_may_read_it():
    config = transformers.LlamaConfig(**TINY | {"pad_token_id": 50})  # so the head takes the last position
    eager = transformers.LlamaForSequenceClassification._from_config(config, attn_implementation="eager").eval()
    inputs = batch("right")
    assert_same([eager, opreg.transformers.apply(copy.deepcopy(eager))], lambda model: model(**inputs).logits)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_assisted_generation_gives_eagers_tokens(model_type):
    options = {"max_new_tokens": 8, "do_sample": False}
    assert_same(pair(model_type), lambda model: model.generate(TOKENS, prompt_lookup_num_tokens=3, **options))
    assistant = pair("llama")[1]
    assert_same(pair(model_type), lambda model: model.generate(TOKENS, assistant_model=assistant, **options))


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_prompt_in_several_chunks_equals_eagers(model_type, is_static):
    def run(model):
        kind, size = (transformers.StaticCache, {"max_cache_len": 16}) if is_static else (transformers.DynamicCache, {})
        cache = kind(config=model.config, **size)
        return [model(chunk, None, None, cache).logits for chunk in TOKENS.split([4, 3, 2], dim=1)]

    assert_same(pair(model_type), run)


@pytest.mark.parametrize(
    "keywords",
    [{"softcap": 0.5}, {"s_aux": torch.ones(4)}, {"sliding_window": 2}, {"is_causal": False}],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_for_the_attention_does_what_it_does_in_eager(keywords):
    assert_same(pair("llama"), lambda model: model(TOKENS, **keywords).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_compiled_model_gives_eagers_tokens(cache):
    models, inputs = pair("llama", num_hidden_layers=1), batch("left")
    models[1].compile(backend="aot_eager")
    options = {"max_new_tokens": 2, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    assert_same(models, lambda model: model.generate(**inputs, **options))


def test_autocast_is_as_near_to_float32_as_eagers():
    models, inputs = pair("llama"), batch("left")
    real = inputs["attention_mask"].bool()
    exact = models[0](**inputs).logits[real]
    with torch.autocast("cpu", torch.bfloat16):
        theirs, ours = ((model(**inputs).logits[real] - exact).norm() for model in models)
    assert ours < 1.5 * theirs


def test_a_model_can_be_pickled_and_switched_back():
    eager, model = pair("llama")
    model = pickle.loads(pickle.dumps(opreg.transformers.apply(model)))
    assert_same([eager, model], lambda model: model(TOKENS).logits)
    model.set_attn_implementation("eager")
    assert_same([eager, model], lambda model: model(TOKENS, output_attentions=True).attentions)


def test_a_layer_with_its_own_copy_of_the_config_follows_the_model():
    model = pair("llama")[0]
    eager = copy.deepcopy(model)
    attention = model.model.layers[1].self_attn
    attention.config = copy.deepcopy(attention.config)
    opreg.transformers.apply(model)
    assert attention.config._attn_implementation == "opreg"
    model.set_attn_implementation("sdpa")  # whose mask is None where it is causal
    assert_same([eager, model], lambda model: model(TOKENS).logits)


@pytest.mark.parametrize("name", ["model.layers.1", "model"])
def test_a_part_that_was_copied_after_apply_follows_the_model(name, scratch_registry):
    eager, model = pair("llama")
    model.set_submodule(name, copy.deepcopy(model.get_submodule(name)))
    model.set_attn_implementation("sdpa")
    assert_same([eager, model], lambda model: model(TOKENS).logits)
    assert not scratch_registry.report()


def test_a_model_keeps_its_name_and_signature_and_saves_as_before(tmp_path):
    eager, model = pair("llama")
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_same([eager, loaded], lambda model: model(TOKENS).logits)
    assert_same([eager, model], lambda model: model(TOKENS, output_hidden_states=True).hidden_states)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformers.BloomConfig(vocab_size=9, n_layer=1), "BloomModel does not take its attention from"),
        (transformers.LlamaConfig(**TINY, output_attentions=True), "no output_attentions"),
    ],
    ids=["its own attention", "attention weights"],
)
def test_a_refused_model_is_left_as_it_was(config, cause):
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    with pytest.raises(ConfigError, match=cause):
        opreg.transformers.apply(model)
    assert model.config._attn_implementation == "eager"
    assert type(model) is getattr(transformers, type(model).__name__)


def test_what_is_no_model_is_refused():
    with pytest.raises(ConfigError, match="not Linear"):
        opreg.transformers.apply(torch.nn.Linear(1, 1))


def test_dropout_is_refused():
    with pytest.raises(InvalidInputError, match="no dropout"):
        pair("llama", attention_dropout=0.1)[1].train()(TOKENS)


def test_attention_weights_are_refused():
    with pytest.raises(InvalidInputError, match="no output_attentions"):
        pair("llama")[1].model.forward(TOKENS, output_attentions=True)
