"""The calls that a model is put through. A trial that a model's eager attention cannot run is left out."""

import inspect
from dataclasses import dataclass

import torch

# No padding, then on the left, on the right and in the middle.
PADDING = torch.tensor(
    [[int(bit) for bit in row] for row in ("11111111111", "00001111111", "11111111000", "11100111111")]
)
BATCH, LENGTH = PADDING.shape
PACKED = [4, 7]  # the lengths of the sequences in a row. The second lies across the end of a chunk
FRAMES = 48  # of audio whose frames come before its bins
GENERATION = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "output_logits": True, "disable_compile": True}


@dataclass
class Trial:
    inputs: dict
    generates: bool = False
    real_tokens: torch.Tensor | None = None

    def run(self, model):
        torch.manual_seed(0)
        inputs = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in self.inputs.items()}
        with torch.no_grad():
            if self.generates:
                return model.generate(**inputs, **GENERATION, return_dict_in_generate=True)["logits"]
            return model(**inputs)

    def expected(self, eager):
        return self.run(eager)


class PackedTrial(Trial):
    """Each sequence gets the first output that it gets alone."""

    def run(self, model):
        return super().run(model)[0]

    def expected(self, eager):
        cut = {
            name: self.inputs[name].split(PACKED, 1) for name in ("input_ids", "position_ids") if name in self.inputs
        }
        alone = [Trial({name: cut[name][at] for name in cut}).run(eager)[0] for at in range(len(PACKED))]
        assert [each.shape[:2] for each in alone] == [(BATCH, length) for length in PACKED]
        return torch.cat(alone, dim=1)


def trials(model):
    """The trials by name, each with the first guess at the model's inputs that it accepts."""
    parameters = inspect.signature(model.forward).parameters
    for inputs in _guesses(model.config, parameters):
        try:
            Trial(inputs).run(model)
        except Exception as error:
            failure = error
        else:
            return {"unpadded": Trial(inputs)} | _variations(model, parameters, inputs)
    raise failure


def _variations(model, parameters, inputs):
    found = {}
    is_text = "input_ids" in inputs or "inputs_embeds" in inputs
    padded = {"attention_mask": PADDING} if is_text else {}
    for name in ("input_features", "input_values"):
        if name in inputs:
            shape = inputs[name].shape
            mask_name = next((x for x in ("input_features_mask", "padding_mask") if x in parameters), "attention_mask")
            frames = shape[-1] if name == "input_values" or shape[1] != FRAMES else shape[1]
            padded.setdefault(
                mask_name, (torch.arange(frames) < torch.linspace(frames, frames // 2, BATCH)[:, None]).long()
            )
    if "decoder_input_ids" in inputs:
        padded["decoder_attention_mask"] = PADDING[:, :7]
    if padded:
        found["padded"] = Trial(inputs | padded, real_tokens=PADDING.bool())
    if is_text:
        causal = torch.full((BATCH, 1, LENGTH, LENGTH), torch.finfo(torch.float32).min).triu(1)
        hidden = causal.masked_fill(PADDING[:, None, None] == 0, torch.finfo(torch.float32).min)
        found["4-D mask"] = Trial(inputs | {"attention_mask": hidden})
    if list(inputs) == ["input_ids"]:
        found["packed by bounds"] = PackedTrial(
            inputs | {"cu_seq_lens_q": torch.tensor([0, *PACKED * BATCH]).cumsum(0)}
        )
        if "position_ids" in parameters and "use_cache" in parameters and not hasattr(model.config, "is_decoder"):
            positions = torch.cat([torch.arange(length) for length in PACKED]).expand(BATCH, -1)
            found["packed by positions"] = PackedTrial(inputs | {"position_ids": positions})
    if "logits_to_keep" in parameters:
        found["last logits"] = Trial(inputs | {"logits_to_keep": 3})
        found["padded last logits"] = Trial(inputs | padded | {"logits_to_keep": 3})
    if model.can_generate():
        prompt = {name: x for name, x in (inputs | padded).items() if not name.startswith("decoder_")}
        unpadded = {name: torch.ones_like(x) if name.endswith("mask") else x for name, x in prompt.items()}
        found["decode"] = Trial(unpadded, generates=True)
        found["padded decode"] = Trial(prompt, generates=True)
        found["static decode"] = Trial(unpadded | {"cache_implementation": "static"}, generates=True)
        found["padded static decode"] = Trial(prompt | {"cache_implementation": "static"}, generates=True)
    return found


def _guesses(config, parameters):
    """Inputs that a `forward` with these parameters may accept, the fullest first."""
    torch.manual_seed(0)
    tokens = torch.randint(3, 20, (BATCH, LENGTH))
    text = {"input_ids": tokens} if "input_ids" in parameters else {}
    decoder = {"decoder_input_ids": tokens[:, :7].flip(0)} if "decoder_input_ids" in parameters else {}
    takes_placeholders = text and any(hasattr(config, name) for name in ("image_token_id", "audio_token_id"))
    for media in [] if takes_placeholders else _media(config, parameters):
        yield text | decoder | media
    yield text | decoder
    width = _first(config, "hidden_size", default=64)
    if "query_embeds" in parameters:
        encoded = torch.randn(BATCH, 5, _first(config, "encoder_hidden_size", default=width))
        yield {"query_embeds": torch.randn(BATCH, LENGTH, width), "encoder_hidden_states": encoded}
    for name in ("inputs_embeds", "hidden_states"):
        if name in parameters:
            yield {name: torch.randn(BATCH, LENGTH, width)}


def _media(config, parameters):
    vision = getattr(config, "vision_config", None) or config
    channels = _first(vision, "num_channels", "in_channels", default=3)
    patch = _first(vision, "patch_size", default=16)
    first = next(iter(parameters), None)
    for grid in {"grid_thw", "image_grid_thw"} & set(parameters):
        sizes = torch.tensor([[1, 4, 4], [1, 4, 8]])
        for frames in (_first(vision, "temporal_patch_size", default=1), 1):
            yield {first: torch.randn(48, channels * frames * patch * patch), grid: sizes}
        yield {first: torch.randn(48, channels, patch, patch), grid: sizes}
    if "spatial_shapes" in parameters:
        shapes = torch.tensor([[4, 4], [2, 4]])
        is_patch = (torch.arange(16) < shapes.prod(1, keepdim=True)).long()
        patches = torch.randn(2, 16, channels * patch * patch)
        yield {"pixel_values": patches, "pixel_attention_mask": is_patch, "spatial_shapes": shapes}
    if "pixel_position_ids" in parameters:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(2, 1, 1)
        places[1, 18:] = -1
        yield {"pixel_values": torch.rand(2, 36, channels * patch * patch), "pixel_position_ids": places}
    for name in {"pixel_values", "pixel_values_videos"} & set(parameters):
        side = _first(vision, "image_size", default=64)
        for size in (4 * patch, 64, side):
            yield {name: torch.randn(BATCH, channels, size, size)}
        yield {name: torch.randn(1, _first(vision, "num_frames", default=2), channels, side, side)}
    if "input_features" in parameters:
        audio = getattr(config, "encoder_config", None) or config
        bins = _first(
            audio, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", default=80
        )
        yield {"input_features": torch.randn(BATCH, FRAMES, bins)}
        for shape in ((FRAMES, bins), (FRAMES, 128), (bins, 100)):
            mask = torch.ones(BATCH, shape[0] if shape[0] == FRAMES else shape[1], dtype=torch.bool)
            name = "input_features_mask" if "input_features_mask" in parameters else "attention_mask"
            yield {"input_features": torch.randn(BATCH, *shape), name: mask}
        for frames in (64, 2 * _first(audio, "max_source_positions", default=50)):
            yield {"input_features": torch.randn(BATCH, bins, frames)}
    if "input_values" in parameters:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 8000)}
        yield {"input_values": torch.randn(BATCH, _first(config, "max_length", default=64), 128)}
    if "past_values" in parameters:
        length = _first(config, "context_length", default=64)
        yield {"past_values": torch.randn(BATCH, length, _first(config, "num_input_channels", default=1))}
        yield {"past_values": torch.randn(BATCH, 128)}


def _first(config, *names, default):
    """The first of these keys that the config has, and its last number if it is a list."""
    value = next((value for name in names if (value := getattr(config, name, None))), default)
    return value[-1] if isinstance(value, list | tuple) else value
