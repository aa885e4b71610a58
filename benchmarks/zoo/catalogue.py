"""The zoo's models, with the settings that each needs beside the usual tiny sizes."""

import functools

import torch

from benchmarks.zoo import plain, shrinking

ROWS = 6

_STAGES = {"hidden_sizes": [8, 12, 16, 20], "depths": [1, 1, 1, 1]}
# LayerDrop branches on chance, and SpecAugment draws with NumPy. Both are refused, so both are off.
_SPEECH = {
    "conv_dim": [8, 8],
    "conv_stride": [4, 3],
    "conv_kernel": [6, 3],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.0,
    "mask_time_prob": 0.0,
}
_BALANCED = {"output_router_logits": True}

_TRANSFORMERS = {
    "decoder": "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj opt bloom "
    "falcon olmo2 starcoder2 cohere granite",
    "experts": "mixtral qwen3_moe deepseek_v3 olmoe",
    "encoder": "bert roberta distilbert albert electra deberta-v2 modernbert mpnet",
    "encoder-decoder": "t5 bart mbart pegasus",
    "vision": "vit beit dinov2 swin convnext resnet mobilenet_v2",
    "speech-ctc": "wav2vec2 hubert",
    "speech-to-text": "whisper",
    "audio": "audio-spectrogram-transformer",
    "contrastive": "clip siglip",
    "captioning": "blip",
    "vision-language": "llava paligemma gemma3 qwen2_vl",
}
_SETTINGS = {
    "mixtral": _BALANCED,
    "qwen3_moe": _BALANCED,
    "olmoe": _BALANCED,
    "swin": {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2, "patch_size": 2},
    "convnext": {**_STAGES, "image_size": 32},
    "resnet": {**_STAGES, "embedding_size": 8, "layer_type": "basic"},
    "mobilenet_v2": {"depth_multiplier": 0.1, "image_size": 64, "finegrained_output": False},
    "whisper": {"num_mel_bins": 6, "max_source_positions": 10, "begin_suppress_tokens": None},
    "audio-spectrogram-transformer": {
        "num_mel_bins": 8,
        "max_length": 12,
        "frequency_stride": 4,
        "time_stride": 4,
    },
    "gemma3": {"mm_tokens_per_image": 4, "make_batch": shrinking.typed_prompts},
    "qwen2_vl": {
        "text_config": {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}},
        "make_batch": shrinking.gridded_prompts,
    },
    "paligemma": {"vision_config": {"projection_dim": 32}},
}
_PLAIN = {"unet": plain.unet, "recommender": plain.recommender}

TASK_OF = {name: task for task, names in _TRANSFORMERS.items() for name in names.split()}
TASK_OF |= dict.fromkeys(_PLAIN, "plain PyTorch")


def make(name):
    """A model in training mode, and its batch. One that is not listed goes by `task:model_type`."""
    task, _, name = name.rpartition(":")
    task = task or TASK_OF[name]
    own = {**(_SPEECH if task == "speech-ctc" else {}), **_SETTINGS.get(name, {})}
    own |= {"decoder_start_token_id": 1} if task == "encoder-decoder" else {}
    torch.manual_seed(0)
    model, batch = _PLAIN.get(name, functools.partial(shrinking.build, task, name, **own))(ROWS)
    with torch.no_grad():  # Zeros and ones hide faults.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model.train(), batch
