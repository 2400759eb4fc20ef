"""A prefill in transformers, on opreg's attention and on eager, the only one of its own that keeps the soft cap."""

from functools import partial

import torch
import transformers

import opreg.transformers
from benchmarks.record import Record
from opreg.tuning.timing import device_time

TOKENS, LAYERS = 8192, 4
GEMMA_2_9B = {"hidden_size": 3584, "intermediate_size": 14336, "num_attention_heads": 16, "num_key_value_heads": 8}


@torch.inference_mode()
def main() -> None:
    config = transformers.AutoConfig.for_model("gemma2", num_hidden_layers=LAYERS, **GEMMA_2_9B)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager")
        tokens = torch.randint(config.vocab_size, (1, TOKENS))
    prefill, logits = partial(model.eval(), tokens, logits_to_keep=1), {}
    times, peaks = {}, []
    for name in ("eager", "opreg"):
        if name == "opreg":
            opreg.transformers.apply(model)
        torch.cuda.reset_peak_memory_stats()
        weights = torch.cuda.memory_allocated()
        logits[name] = prefill().logits.float()
        times[name] = device_time([prefill], "cuda", capture=False).median / 1e3
        peaks.append(f"{name} {(torch.cuda.max_memory_allocated() - weights) / 1e9:.2f} GB")
    record = Record("model", "cuda", "ms")
    record.add(f"prefill of {TOKENS}", times, ["eager"], remark=f"peak above the weights: {', '.join(peaks)}")
    record.show()
    print(f"the last logits differ by {(logits['opreg'] - logits['eager']).norm() / logits['eager'].norm():.1e}")


if __name__ == "__main__":
    main()
