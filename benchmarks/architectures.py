"""The attention layers of real models."""

from dataclasses import replace

from benchmarks.rows import GEMMA_9B, GEMMA_27B, LLAMA, Model

_GPT_OSS = Model(64, 8, 64, has_sinks=True)

MODELS = {
    "llama2-7b": Model(32, 32),
    "llama3-8b": LLAMA,
    "llama3-70b": Model(64, 8),
    "llama3.2-1b": Model(32, 8, 64),
    "llama3.2-3b": Model(24, 8),
    "qwen2.5-7b": Model(28, 4),
    "qwen3-14b": Model(40, 8),
    "qwen3-235b": Model(64, 4),
    "qwen3-next": Model(16, 2, 256),
    "gemma2-9b": GEMMA_9B,
    "gemma2-27b": GEMMA_27B,
    "gemma3-27b local": Model(32, 16, window=1024),
    "gpt-oss full": _GPT_OSS,
    "gpt-oss window": replace(_GPT_OSS, window=128),
    "glm-4.5": Model(96, 8),
    "phi3-mini": Model(32, 32, 96),
}
