"""The refusals that the sweep expects, by cause. Any other is a failure."""

REFUSED = {
    # A relative position bias, as an argument of its own.
    "position_bias": """
        inkling_text inkling2 inkling2_text inkling2_loop inkling2_loop_text layoutlmv3 longt5 mt5 neucodec
        pix2struct pop2piano switch_transformers t5 udop umt5 wav2vec2-bert wav2vec2-conformer xcodec2
    """,
    # The same, added to the mask.
    "mask for each head": """
        canary cohere_asr doge parakeet_ctc parakeet_encoder parakeet_rnnt parakeet_tdt sam3 sam3_lite_text sam3_video
    """,
    # Sparse attention over the keys that an indexer chooses.
    "indices": """
        axk2 deepseek_v32 dots3_note_text glm5_next glm5_next_text glm_moe_dsa hy_v4 hy_v4_vl hy_v4_vl_text
        mistral_large4 mistral_large4_text qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text
    """,
    # Two ranges of keys for a query: its own past, and compressed keys or the encoder's.
    "arbitrary mask": "deepseek_v4 t5gemma2",
    # A convolution, a recurrence or an indexer along the text, or positions that the caller cannot give.
    "packing": """
        axk2 bailing_hybrid bamba deepseek_v32 deepseek_v4 dots3_note_text falcon_h1 falcon_mamba fnet glm5_next
        glm5_next_text glm_moe_dsa granitemoehybrid hy_v4 hy_v4_vl hy_v4_vl_text inkling2 inkling2_loop
        inkling2_loop_text inkling2_text inkling_text jamba kolibri1_1 lara_mini lfm2_moe lfm3 lfm3_vl mamba mamba2
        minicpm_ocr minicpmv4_6 minicpmv4_7 minimax mistral_large4 mistral_large4_text mobilebert musicgen
        musicgen_melody nemo_speechlm nemotron_h nemotron_h_omni olmo_hybrid qwen4 qwen4_exp qwen4_exp_text qwen4_moe
        qwen4_moe_text qwen4_text recurrent_gemma sam3_lite_text_text_model unlimited_ocr zamba zamba2 zaya
    """,
}


def is_expected(model_type, cause):
    """Which models have no AttentionInterface is for transformers to say."""
    return cause == "AttentionInterface" or model_type in REFUSED.get(cause, "").split()
