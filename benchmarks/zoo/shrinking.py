"""Any architecture of transformers at a tiny size, and a batch for it."""

import inspect

import torch
import transformers as hf

VOCABULARY, IMAGE_TOKEN, PIXELS, LABELS = 61, 60, 16, 7

# Each size goes by many names. All other settings keep their defaults, dropout included.
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size encoder_vocab_size src_vocab_size tgt_vocab_size",
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "pooler_hidden_size cross_attention_hidden_size encoder_hidden_size projection_dim",
    44: "intermediate_size d_ff ffn_dim n_inner hidden_dim d_inner dff encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp",
    12: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts patch_size rotary_dim "
    "qk_rope_head_dim qk_nope_head_dim sliding_window",
    8: "head_dim d_kv d_head v_head_dim kv_channels",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    64: "max_position_embeddings n_positions max_target_positions",
    PIXELS: "image_size",
    IMAGE_TOKEN: "image_token_id image_token_index",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
SMALL |= {"pad_token_id": 0, "eos_token_id": 2}
_ALWAYS_SET = ("pad_token_id", "vocab_size", "num_experts_per_tok")


def settings(config_class, own):
    """The arguments of a tiny config. `own` has those that this architecture needs beside the usual."""
    default, chosen = config_class(), {}
    for name, parameter in inspect.signature(config_class.__init__).parameters.items():
        now = getattr(default, name, parameter.default)
        if isinstance(now, hf.PreTrainedConfig):
            chosen[name] = {"model_type": now.model_type, **settings(type(now), own.get(name, {}))}
        elif name in SMALL and (type(now) is int or (now is None and name in _ALWAYS_SET)):
            # A size that follows from others is left to do so.
            chosen[name] = None if parameter.default is None and name == "head_dim" else SMALL[name]
    if "num_key_value_heads" in chosen and "kv_lora_rank" in chosen:
        chosen["num_key_value_heads"] = chosen["num_attention_heads"]
    return {**own, **chosen, **{name: value for name, value in own.items() if not isinstance(value, dict)}}


def text(config, rows, length=9):
    """Rows of unequal lengths."""
    ids = torch.randint(3, VOCABULARY - 5, (rows, length))
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 3
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def translation(config, rows):
    return {**text(config, rows), "labels": text(config, rows, 7)["labels"]}


def images(config, rows):
    side = getattr(config, "image_size", None) or 2 * PIXELS
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(LABELS, (rows,))}


def unlabelled_images(config, rows):
    return {"pixel_values": images(config, rows)["pixel_values"]}


def scenes(config, rows):
    """Images with unequal numbers of objects, which the loss matches to its guesses in SciPy."""
    counts = [1 + row % 3 for row in range(rows)]
    labels = [
        {"class_labels": torch.randint(LABELS, (n,)), "boxes": 0.2 + torch.rand(n, 4) / 3} for n in counts
    ]
    return {"pixel_values": torch.randn(rows, 3, PIXELS, PIXELS), "labels": labels}


def waveforms(config, rows):
    mask = torch.arange(200) < 200 - 10 * (torch.arange(rows)[:, None] % 3)
    labels = text(config, rows, 4)["labels"]
    return {"input_values": torch.randn(rows, 200), "attention_mask": mask.long(), "labels": labels}


def spectrograms(config, rows):
    if hasattr(config, "max_length"):
        sounds = torch.randn(rows, config.max_length, config.num_mel_bins)
        return {"input_values": sounds, "labels": torch.randint(LABELS, (rows,))}
    sounds = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": sounds, "labels": text(config, rows, 7)["labels"]}


def captions(config, rows):
    """For a contrastive loss."""
    words = {name: x for name, x in text(config, rows).items() if name != "labels"}
    words["input_ids"][:, 6] = 2
    return {**words, "pixel_values": torch.randn(rows, 3, PIXELS, PIXELS), "return_loss": True}


def prompts(config, rows, image_tokens=16):
    """Text in which some tokens stand for the patches of an image, at a place that differs by row."""
    batch = text(config, rows, image_tokens + 9)
    for row in range(rows):
        batch["input_ids"][row, row % 3 :][:image_tokens] = IMAGE_TOKEN
    batch["labels"][batch["input_ids"] == IMAGE_TOKEN] = -100
    return {**batch, "pixel_values": torch.randn(rows, 3, PIXELS, PIXELS)}


def typed_prompts(config, rows):
    batch = prompts(config, rows, image_tokens=4)
    return {**batch, "token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).long()}


def gridded_prompts(config, rows):
    """The patches of all images in one list, with each image's grid."""
    batch = prompts(config, rows, image_tokens=4)
    return batch | {
        "pixel_values": torch.randn(rows * 16, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * rows),
        "mm_token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).long(),
    }


def described_images(config, rows):
    return {**text(config, rows), "pixel_values": torch.randn(rows, 3, PIXELS, PIXELS)}


# For each task, the class that picks the model, and the batch.
TASKS = {
    "decoder": (hf.AutoModelForCausalLM, text),
    "recurrent": (hf.AutoModelForCausalLM, text),
    "experts": (hf.AutoModelForCausalLM, text),
    "encoder": (hf.AutoModelForMaskedLM, text),
    "encoder-decoder": (hf.AutoModelForSeq2SeqLM, translation),
    "vision": (hf.AutoModelForImageClassification, images),
    "masked-image": (hf.AutoModelForPreTraining, unlabelled_images),
    "detection": (hf.AutoModelForObjectDetection, scenes),
    "speech-ctc": (hf.AutoModelForCTC, waveforms),
    "speech-to-text": (hf.AutoModelForSpeechSeq2Seq, spectrograms),
    "audio": (hf.AutoModelForAudioClassification, spectrograms),
    "contrastive": (hf.AutoModel, captions),
    "captioning": (hf.AutoModelForImageTextToText, described_images),
    "vision-language": (hf.AutoModelForImageTextToText, prompts),
}


def build(task, name, rows, make_batch=None, **own):
    chooser, usual_batch = TASKS[task]
    config_class = hf.CONFIG_MAPPING[name]
    config = config_class(**settings(config_class, own))
    if task in ("vision", "audio", "detection"):
        config.num_labels = LABELS
    with torch.device("meta"):
        count = chooser.from_config(config).num_parameters()
    if count > 3e7:
        raise ValueError(f"{name} keeps {count:,} parameters. Give it sizes of its own.")
    return chooser.from_config(config), (make_batch or usual_batch)(config, rows)
