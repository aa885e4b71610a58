"""Configs, models and tokenizers from transformers, which is optional."""

import contextlib
import copy
import enum
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from meshwright.checkpoint.huggingface.revisions import HubModel, explained
from meshwright.cli.output import note
from meshwright.errors import DataError

Home: TypeAlias = str | HubModel  # A file or a folder, or a model on the hub.

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_DEPTH_FIELDS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


class HubTask(enum.Enum):
    """By transformers' auto class and table of models, in the order in which a bare config tries them."""

    SEQ2SEQ = "AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"
    MASKED = "AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"
    CAUSAL = "AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING"
    IMAGES = "AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING"


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise DataError(
            "This needs transformers, which is not installed. Run: pip install 'meshwright[hf]'. "
            "Without it, `plan` and `verify` take a model as file.py:function."
        ) from None
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def _reporting(action: str) -> Iterator[Any]:
    """transformers, the hub's client and safetensors raise many kinds of error for a bad file."""
    transformers = _transformers()
    try:
        yield transformers
    except Exception as error:
        cause = " ".join(str(error).strip().split("\n\n")[0].split()).rstrip(".")
        cause = explained(error) if isinstance(error, OSError) else cause
        raise DataError(f"Cannot {action}: {cause}.") from error


def _from_pretrained(kind: Any, home: Home, **settings: Any) -> Any:
    pin = {"revision": home.commit} if isinstance(home, HubModel) else {}
    return kind.from_pretrained(str(home), **pin, **settings)


def make_config(fields: dict[str, Any]) -> Any:
    return _transformers().AutoConfig.for_model(**fields)


def read_config(place: Home) -> Any:
    with _reporting(f"read the config of {place}") as transformers:
        return _from_pretrained(transformers.AutoConfig, place, trust_remote_code=False)


def with_layers(config: Any, layers: int) -> Any:
    fields = [field for field in _DEPTH_FIELDS if hasattr(config, field)]
    if not fields:
        raise DataError(f"A {config.model_type} config has no number of layers to change. Drop --layers.")
    config = copy.deepcopy(config)
    if kinds := vars(config).get("layer_types"):
        config.layer_types = [kinds[index % len(kinds)] for index in range(layers)]
    config.update(dict.fromkeys(fields, layers))
    return config


def task_of(config: Any, class_names: list[str]) -> HubTask | None:
    """The task of one of these classes, if they are classes for this config."""
    return next((task for task, names in _classes(config).items() if names & set(class_names)), None)


def _classes(config: Any) -> dict[HubTask, set[str]]:
    tables = _transformers().models.auto.modeling_auto
    found = {task: getattr(tables, f"{task.value[1]}_NAMES").get(config.model_type) for task in HubTask}
    return {task: {names} if isinstance(names, str) else set(names) for task, names in found.items() if names}


def build(config: Any, dtype: torch.dtype, weights: Home | None) -> nn.Module:
    """In training mode, with random weights where there are none to load."""
    named = config.architectures or []
    task = task_of(config, named) or next(iter(_classes(config)), None)
    if task is None:
        raise DataError(
            f"A {config.model_type} model is neither a language model nor an image classifier. "
            "Give it as file.py:function, with a function that returns the model and an example batch."
        )
    config = copy.deepcopy(config)
    with _reporting(f"load the weights of {weights}" if weights else "build the model") as transformers:
        auto = getattr(transformers, task.value[0])
        if weights:
            return _from_pretrained(
                auto, weights, config=config, dtype=dtype, trust_remote_code=False
            ).train()
        model = auto.from_config(config, dtype=dtype, trust_remote_code=False).train()
    if named and task_of(config, named) is None:
        note(f"The config names {named[0]}. Using {type(model).__name__}, for which a batch can be made.")
    return model


def load_tokenizer(home: Home | None) -> Any:
    """None if there is none: transformers would make up an empty one."""
    with _reporting(f"load the tokenizer of {home}") as transformers:
        if home and _holds_any(home, _TOKENIZER_FILES):
            return _from_pretrained(transformers.AutoTokenizer, home, trust_remote_code=False)
    return None


def has_safetensors(place: Home) -> bool:
    if not isinstance(place, HubModel):
        return any(Path(place).glob("*.safetensors"))
    with _reporting(f"fetch the weights of {place}"):
        return _holds_any(place, ("model.safetensors", "model.safetensors.index.json"), is_optional=True)


def add_generation_config(model: Any, home: Home | None) -> None:
    """As `from_pretrained` would, so that an export still knows the tokens that end a turn."""
    with _reporting(f"read the generation config of {home}") as transformers:
        if home and _holds_any(home, ("generation_config.json",), is_optional=True):
            model.generation_config = _from_pretrained(transformers.GenerationConfig, home)


def _holds_any(home: Home, names: Sequence[str], is_optional: bool = False) -> bool:
    """False only where the files are known to be absent. A hub that refuses or does not answer is an error.

    Under HF_HUB_OFFLINE, optional files that are not in the cache count as absent.
    """
    if not isinstance(home, HubModel):
        return any((Path(home) / name).is_file() for name in names)
    import huggingface_hub as client

    unanswered = None
    for name in names:
        # The cache also notes which files a commit lacks.
        if (cached := client.try_to_load_from_cache(home.repo, name, revision=home.commit)) is not None:
            if isinstance(cached, str):
                return True
            continue
        try:
            return bool(client.hf_hub_download(home.repo, name, revision=home.commit))
        except client.errors.LocalEntryNotFoundError as error:
            unanswered = error  # A later name may be in the cache.
        except client.errors.EntryNotFoundError:
            continue
    if unanswered and not (is_optional and client.is_offline_mode()):
        raise unanswered
    return False


def byte_tokenizer() -> Any:
    """Each UTF-8 byte is the token of that number. It saves and loads like any other tokenizer."""
    transformers = _transformers()
    import tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    # GPT-2's spelling of bytes, since AutoTokenizer assumes it for some families, whatever was saved.
    vocabulary = {character: value for value, character in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
