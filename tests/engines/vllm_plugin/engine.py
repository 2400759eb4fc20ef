"""python -m engines.vllm_plugin.engine OPTIONS RESULT: one vLLM engine's answers to fixed prompts, as JSON."""

import json
import random
import sys
from pathlib import Path

from engines.vllm_plugin.models import VOCABULARY


def prompts():
    """The long ones take several chunks, share a prefix, and repeat themselves, so that n-grams are proposed."""
    story = random.Random(0).choices(range(5, VOCABULARY), k=300)
    return [{"prompt_token_ids": ids} for ids in ([5, 6, 7], story[:40] * 3, [*story, 9], [*story, *story[:200]])]


def rollouts():
    """Two documents behind one system prompt, and 24 questions on each."""
    dice = random.Random(0)
    system, *documents = (dice.choices(range(5, VOCABULARY), k=length) for length in (300, 500, 420))
    return [{"prompt_token_ids": [*system, *document, 5 + i]} for i in range(24) for document in documents]


def watch_plans():
    """Each plan for shared prefixes, if the engine runs in this process."""
    from opreg_cuda.variants import plans

    made, make = [], plans.Plans
    plans.Plans = lambda *fields: made.append(fields[0]) or make(*fields)
    return made


def served(worker):
    import opreg

    opreg.check_writes()  # no run of vLLM's, a dummy or a padded one, sent a slot beyond the cache
    return sorted({f"{why.op} {why.backend}" for why in opreg.registry.report()})


def answer(result):
    output = result.outputs[0]
    logprobs = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
    return {"tokens": list(output.token_ids), "logprobs": logprobs, "cached": result.num_cached_tokens}


if __name__ == "__main__":
    import vllm

    options = json.loads(sys.argv[1])
    plans, requests = (watch_plans(), rollouts()) if options.pop("rollouts", False) else ([], prompts())
    engine = vllm.LLM(**options, max_logprobs=VOCABULARY)
    if options.get("runner") == "pooling":
        answers = [each.outputs.embedding for each in engine.embed(requests, use_tqdm=False)]
    else:
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=24, logprobs=VOCABULARY, ignore_eos=True, detokenize=False
        )
        answers = [answer(each) for _ in range(2) for each in engine.generate(requests, greedy, use_tqdm=False)]
    facts = {"served": engine.collective_rpc(served)[0], "shared": any(x is not None and bool(x[0]) for x in plans)}
    Path(sys.argv[2]).write_text(json.dumps({"answers": answers} | facts))
