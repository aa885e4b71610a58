"""The zoo's models, with the settings that each needs beside the usual tiny sizes."""

import functools
import importlib.util
import random

import numpy as np
import torch

from benchmarks.zoo import diffusers_models, plain, research, shrinking, timm_models

ROWS = 6

_STAGES = {"hidden_sizes": [8, 12, 16, 20], "depths": [1, 1, 1, 1]}
_SPEECH = {
    "conv_dim": [8, 8],
    "conv_stride": [4, 3],
    "conv_kernel": [6, 3],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
_BALANCED = {"output_router_logits": True}

_TRANSFORMERS = {
    "decoder": "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj opt bloom "
    "falcon olmo2 starcoder2 cohere granite gpt_neo xglm",
    "recurrent": "mamba mamba2 rwkv recurrent_gemma qwen3_next",
    "experts": "mixtral qwen3_moe deepseek_v3 olmoe gpt_oss",
    "encoder": "bert roberta distilbert albert electra deberta-v2 modernbert mpnet longformer fnet convbert",
    "encoder-decoder": "t5 bart mbart pegasus m2m_100 switch_transformers",
    "vision": "vit beit dinov2 swin convnext resnet mobilenet_v2 poolformer",
    "masked-image": "vit_mae",
    "detection": "yolos",
    "speech-ctc": "wav2vec2 hubert wavlm wav2vec2-conformer",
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
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "mamba2": {"head_dim": 16, "n_groups": 2, "state_size": 4, "chunk_size": 4},
    "rwkv": {"attention_hidden_size": 32},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "qwen3_next": {
        "num_hidden_layers": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "longformer": {"attention_window": 4},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "poolformer": _STAGES,
    "vit_mae": {
        "decoder_hidden_size": 16,
        "decoder_intermediate_size": 44,
        "decoder_num_attention_heads": 2,
        "decoder_num_hidden_layers": 1,
    },
    "yolos": {"image_size": [16, 16], "num_detection_tokens": 5},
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
_SOURCES = {"timm": timm_models, "diffusers": diffusers_models, "research": research}

TASK_OF = {name: task for task, names in _TRANSFORMERS.items() for name in names.split()}
TASK_OF |= dict.fromkeys(_PLAIN, "plain PyTorch")
TASK_OF |= {name: kind for kind, source in _SOURCES.items() for name in source.MODELS}


def is_installed(name):
    """Whether the library that a model comes from is there."""
    library = TASK_OF.get(name)
    return library not in ("timm", "diffusers") or importlib.util.find_spec(library) is not None


def seed_all(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def make(name):
    """A model in training mode, and its batch. One that is not listed goes by `task:model_type`."""
    task, _, name = name.rpartition(":")
    task = task or TASK_OF[name]
    own = {**(_SPEECH if task == "speech-ctc" else {}), **_SETTINGS.get(name, {})}
    own |= {"decoder_start_token_id": 1} if task == "encoder-decoder" else {}
    seed_all(0)
    if task in _SOURCES:
        model, batch = _SOURCES[task].build(name, ROWS)
    else:
        model, batch = _PLAIN.get(name, functools.partial(shrinking.build, task, name, **own))(ROWS)
    with torch.no_grad():  # Zeros and ones hide faults.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model.train(), batch
