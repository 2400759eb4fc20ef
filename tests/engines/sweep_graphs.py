"""More models under torch.compile and torch.export, against uncompiled eager. `make test-graphs` runs these."""

import copy

import pytest
import torch
from torch.testing import assert_close

import opreg
from engines.graphs import CAUSAL, CLOSE, calls, real_logits, recording_backend
from engines.tiny import PACKINGS, TOKENS, alone, assert_same, batch, pair, transformers
from opreg import InvalidInputError

needs_torch_2_10 = pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch 2.10's compiler")


def test_one_graph_serves_any_padding_and_a_second_any_length():
    compiler = recording_backend()
    models = pair("gemma2")
    models[1].compile(fullgraph=True, backend=compiler)
    for padding, length in [(None, 11), ("left", 11), ("middle", 11), ("right", 11), ("middle", 9), ("left", 10)]:
        inputs = {name: x[:, :length].contiguous() for name, x in batch(padding).items()} | {"use_cache": False}
        assert_same(models, lambda model, inputs=inputs: real_logits(model, inputs))
    assert len(compiler.graphs) == 2


@pytest.mark.parametrize("whole", [False, True], ids=["decode", "prefill too"])
@pytest.mark.parametrize(("model_type", "padding"), [("llama", None), ("llama", "left"), ("mistral", "middle")])
def test_a_static_cache_takes_no_more_graphs_than_sdpa(model_type, padding, whole):
    compiler = recording_backend()
    eager, model = pair(model_type, num_hidden_layers=1)
    sdpa = copy.deepcopy(eager)
    sdpa.set_attn_implementation("sdpa")
    options = batch(padding) | {"max_new_tokens": 9, "do_sample": False, "cache_implementation": "static"}
    expected, graphs = eager.generate(**options), []
    for each in (sdpa, model):
        torch.compiler.reset()
        compiler.graphs.clear()
        config = transformers.CompileConfig(fullgraph=True, backend=compiler, mode=None)
        config._compile_all_devices = True
        if whole:
            each.forward = torch.compile(each.forward, fullgraph=True, backend=compiler)
        assert torch.equal(each.generate(**options, compile_config=None if whole else config), expected)
        graphs.append(len(compiler.graphs))
    assert 0 < graphs[1] <= graphs[0]
    assert not calls(compiler.graphs[-1], "argmax")  # it reads no mask


@pytest.mark.parametrize("padding", [None, "middle"])
def test_layers_compiled_one_by_one_take_the_models_mask(padding):
    compiler = recording_backend()
    models, inputs = pair("llama"), batch(padding) | {"use_cache": False}
    for layer in models[1].model.layers:
        layer.compile(fullgraph=True, backend=compiler)
    for length in (11, 10):
        cut = inputs | {name: inputs[name][:, :length] for name in ("input_ids", "attention_mask")}
        assert_same(models, lambda model, cut=cut: real_logits(model, cut))


@needs_torch_2_10
@pytest.mark.parametrize("checkpoints", [False, True])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)  # transformers' layers need it
def test_compiled_training_on_packed_sequences_gives_eagers_gradients(checkpoints):
    compiler = recording_backend()
    tokens, positions = batch(None)["input_ids"][:1], (torch.arange(11) % 7)[None]
    models, found = pair("llama"), []
    models[1].compile(fullgraph=True, backend=compiler)
    for model in models:
        if checkpoints:
            model.train().gradient_checkpointing_enable()
        bounds = {"cu_seq_lens_q": torch.tensor([0, 7, 11])}
        model(tokens, position_ids=positions, use_cache=False, **bounds).logits.square().mean().backward()
        found.append([weight.grad for weight in model.model.layers[0].self_attn.parameters()])
    assert_close(found[1], found[0], **CLOSE)


def test_an_exported_model_refuses_a_mask_that_it_cannot_express():
    model, inputs = pair("llama")[1], {"input_ids": batch(None)["input_ids"], "use_cache": False}
    program = torch.export.export(model, (), inputs | {"attention_mask": CAUSAL}).run_decompositions()
    with pytest.raises(InvalidInputError, match="no bias"):
        program.module()(**inputs, attention_mask=CAUSAL + 1)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_a_compiled_loss_that_reads_left_padding_gives_eagers_gradients(model_type):
    models, inputs, found = pair(model_type), batch("left"), []
    models[1].compile(fullgraph=True, backend=recording_backend())
    for model in models:
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        found.append([loss, *torch.autograd.grad(loss, list(model.model.layers[0].self_attn.parameters()))])
    assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_inductor_gives_eagers_logits(model_type):
    torch.compiler.reset()
    models = pair(model_type)
    models[1].compile(fullgraph=True)
    for inputs in map(batch, (None, "left", "middle")):
        assert_same(models, lambda model, inputs=inputs: real_logits(model, inputs))
    for inputs, kept in ((batch("right"), 1), (batch("left"), 5)):
        assert_same(models, lambda model, inputs=inputs, kept=kept: model(**inputs, logits_to_keep=kept).logits)


def test_a_graph_leaves_dropout_to_eager_if_asked_and_reports_that(scratch_registry):
    models, tokens = pair("llama", attention_dropout=0.5, num_hidden_layers=1), batch(None)["input_ids"]
    opreg.transformers.apply(models[1], fallback=True).compile(fullgraph=True, backend=recording_backend())
    assert_same(models, lambda model: torch.manual_seed(0) and model.train()(tokens).logits)
    assert [why.backend for why in scratch_registry.report()] == ["eager LlamaAttention"]


@needs_torch_2_10
def test_a_strict_export_serves_other_padding():
    eager, model = pair("gemma2")
    program = torch.export.export(model, (), batch(None) | {"use_cache": False}, strict=True)
    inputs = batch("middle") | {"use_cache": False}
    assert_same([eager, program.module()], lambda model: real_logits(model, inputs))


def traced(model, way, keywords):
    torch.compiler.reset()
    if way == "export":
        return torch.export.export(model, (TOKENS,), keywords).run_decompositions().module()
    if way == "graph break":
        model.model.layers[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    return torch.compile(
        model, fullgraph=way != "graph break", backend="inductor" if way == "inductor" else "aot_eager"
    )


@pytest.mark.parametrize(
    ("packing", "way"),
    [("both", "fullgraph"), ("positions", "fullgraph"), ("bounds", "graph break"), ("positions", "export")],
)
@pytest.mark.parametrize("model_type", ["stablelm", "llama4_text"])
def test_a_graph_keeps_packed_sequences_apart(model_type, packing, way):
    eager, model = pair(model_type)
    keywords = PACKINGS[packing] | {"use_cache": way != "export"}
    with torch.no_grad():
        assert_close(traced(model, way, keywords)(TOKENS, **keywords).logits, alone(eager), **CLOSE)


@pytest.mark.parametrize("way", ["fullgraph", "graph break", "export", "inductor"])
def test_a_graph_with_a_convolution_refuses_the_runs_that_are_packed(way):
    eager, model = pair("lfm2")
    keywords = {"position_ids": torch.arange(9)[None], "cu_seq_lens_q": torch.tensor([0, 9, 9]), "use_cache": False}
    with torch.no_grad():
        graph = traced(model, way, keywords)
        assert_close(graph(TOKENS, **keywords).logits, eager(TOKENS).logits, **CLOSE)
        for packing in ("bounds", "positions"):
            with pytest.raises(InvalidInputError, match="cu_seq_lens_q"):
                graph(TOKENS, **keywords | PACKINGS[packing])


@pytest.mark.parametrize("packing", ["bounds", "positions"])
def test_inductor_and_layers_compiled_one_by_one_keep_packed_sequences_apart(packing):
    eager, model = pair("stablelm")
    keywords = PACKINGS[packing] | {"use_cache": False}
    with torch.no_grad():
        assert_close(traced(model, "inductor", keywords)(TOKENS, **keywords).logits, alone(eager), **CLOSE)
        for layer in model.model.layers:
            layer.compile(fullgraph=True, backend="aot_eager")
        assert_close(model(TOKENS, **keywords).logits, alone(eager), **CLOSE)


def test_a_model_exported_on_unpacked_rows_serves_packed_ones_of_other_sizes():
    eager, model = pair("stablelm")
    inputs = batch("left") | {"position_ids": torch.arange(11).repeat(3, 1)}
    rows_and_tokens = {0: torch.export.Dim("rows", min=2, max=8), 1: torch.export.Dim("tokens", min=2, max=64)}
    sizes = dict.fromkeys(inputs, rows_and_tokens) | {"use_cache": None}
    program = torch.export.export(model, (), inputs | {"use_cache": False}, dynamic_shapes=sizes).module()
    tokens, positions = TOKENS.repeat(2, 1), PACKINGS["positions"]["position_ids"].repeat(2, 1)
    actual = program(input_ids=tokens, attention_mask=torch.ones_like(tokens), position_ids=positions, use_cache=False)
    assert_close(actual.logits, alone(eager, tokens), **CLOSE)
