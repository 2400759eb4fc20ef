"""One architecture on opreg against its eager attention."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from unittest.mock import Mock, patch

import torch
import transformers
from transformers import AttentionInterface

import opreg
from engines.sweep import models
from engines.sweep.refusals import is_expected
from engines.sweep.trials import trials
from opreg.engines.transformers.attention import attend
from opreg.engines.transformers.padding import is_plain_decoder

TOLERANCE = 1e-3  # of a tensor's largest value


def compare(model_type):
    """{trial: `equal`, `unused`, `unpackable`, `refused: ...`, `unbuilt: ...` or `FAILED: ...`}"""
    try:
        model_class = getattr(transformers, models.model_classes()[model_type])
        modeling = sys.modules[model_class.__module__]  # not there if the class stands in for one that needs a package
    except Exception as error:
        return {"build": f"unbuilt: {_summary(error)}"}
    # Kolibri rounds its keys to four bits, which can turn a difference in the last bit into a large one.
    with patch.object(modeling, "nvfp4_fake_quantize", torch.clone, create=True):
        return _compare(model_type, model_class)


def _compare(model_type, model_class):
    try:
        model, expected = _eager_results(model_class)
    except Exception as error:
        return {"build": f"unbuilt: {_summary(error)}"}
    try:
        opreg.transformers.apply(model)
    except Exception as error:
        return {"apply": _outcome_of(error, model_type)}

    outcomes = {}
    for (tower, name), (trial, wanted) in expected.items():
        outcome = _run(model_type, model, tower, trial, wanted)
        if outcome.startswith("refused"):
            left_to_eager = _run(model_type, opreg.transformers.apply(model, fallback=True), tower, trial, wanted)
            opreg.transformers.apply(model)
            if left_to_eager.startswith("FAILED"):
                outcome = f"{left_to_eager}, with fallback"
            elif left_to_eager.startswith("refused"):
                outcome = f"{left_to_eager}, with fallback too"
        outcomes[f"{tower} {name}".strip()] = outcome
    return outcomes


def _run(model_type, model, tower, trial, wanted):
    # Only a plain decoder may skip its padding. All of any other result is compared.
    real_tokens = trial.real_tokens if not tower and is_plain_decoder(model) else None
    counted = Mock(wraps=attend)
    try:
        with patch.dict(AttentionInterface._global_mapping, opreg=counted), opreg.registry.use(prefer="torch"):
            _check(_tensors(trial.run(model.get_submodule(tower))), wanted, real_tokens)
    except Exception as error:
        return _outcome_of(error, model_type)
    return "equal" if counted.called else "unused"


def _eager_results(model_class):
    """The model at the first width at which it runs whole, or else its most towers do, and {(tower, trial): result}."""
    best, failure = None, None
    for width in models.WIDTHS:
        try:
            model = models.build(model_class, width)
        except Exception as error:
            failure = failure or error
            continue
        results = {}
        for tower in models.towers(model):
            part = model.get_submodule(tower)
            try:
                found = trials(part)
            except Exception as error:
                failure = failure or error
                continue
            for name, trial in found.items():
                if tower and name not in ("unpadded", "padded"):
                    continue
                with suppress(Exception):
                    tensors = _tensors(trial.expected(part))
                    if tensors and not any(x.isnan().any() for x in tensors):
                        results[tower, name] = trial, tensors
        if len(results) > (len(best[1]) if best else 0):
            best = model, results
        if ("", "unpadded") in results:
            break
    if best is None:
        raise failure or ValueError("eager gives no finite result")
    return best


def _tensors(result):
    if isinstance(result, torch.Tensor):
        return [result] if result.is_floating_point() and result.numel() else []
    if isinstance(result, Mapping):  # BridgeTower returns attention weights unasked, which only eager has
        result = [part for name, part in result.items() if name != "attentions"]
    return [tensor for part in result for tensor in _tensors(part)] if isinstance(result, list | tuple) else []


def _check(actual, expected, real_tokens):
    assert len(actual) == len(expected), f"{len(actual)} tensors, where eager gives {len(expected)}"
    for ours, theirs in zip(actual, expected, strict=True):
        if real_tokens is not None and theirs.shape[:2] == real_tokens.shape:
            ours, theirs = ours[real_tokens], theirs[real_tokens]
        largest = theirs.where(theirs.abs() < 1e30, 0).abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE * largest)


def _outcome_of(error, model_type):
    if not isinstance(error, opreg.OpregError):
        return f"FAILED: {_summary(error)}"
    if "cannot keep apart" in str(error) and is_expected(model_type, "packing"):
        return "unpackable"
    cause = re.search(r"has no (mask for each head|\w+(?: mask)?)|(AttentionInterface)", str(error))
    if cause and is_expected(model_type, cause[cause.lastindex]):
        return f"refused: {cause[cause.lastindex]}"
    return f"FAILED: unexpected refusal: {_summary(error)}"


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
