"""Built-in shapes, as transformers configs. They need no download, and have no weights."""

from typing import Any


def _decoder(
    family: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int, **rest: Any
) -> dict[str, Any]:
    """Returns the config fields of a decoder-only transformer."""
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        **rest,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "tiny-llama": _decoder("llama", 2, 128, 384, 8, 4, 256, bos_token_id=None, eos_token_id=None),
    "llama2-7b": _decoder("llama", 32, 4096, 11008, 32, 32, 32000),
    "llama3-1b": _decoder("llama", 16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True),
    "llama3-3b": _decoder("llama", 28, 3072, 8192, 24, 8, 128256, tie_word_embeddings=True),
    "llama3-8b": _decoder("llama", 32, 4096, 14336, 32, 8, 128256),
    "llama3-70b": _decoder("llama", 80, 8192, 28672, 64, 8, 128256),
    "llama3-405b": _decoder("llama", 126, 16384, 53248, 128, 8, 128256),
    "mistral-7b": _decoder("mistral", 32, 4096, 14336, 32, 8, 32768, sliding_window=None),
    "qwen2.5-7b": _decoder("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "mixtral-8x7b": _decoder(
        "mixtral", 32, 4096, 14336, 32, 8, 32000, num_local_experts=8, num_experts_per_tok=2
    ),
    "deepseek-v3": _decoder(
        "deepseek_v3", 61, 7168, 18432, 128, 128, 129280, moe_intermediate_size=2048, n_routed_experts=256
    ),
    "gpt2-small": {"model_type": "gpt2"},
    "bert-base": {"model_type": "bert"},
    "vit-base": {"model_type": "vit", "num_labels": 1000},
}
