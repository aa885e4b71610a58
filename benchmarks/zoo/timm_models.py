"""Image classifiers of timm at tiny sizes, with stochastic depth."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.zoo.shrinking import LABELS

PIXELS = 32
_PATCHES = {"img_size": PIXELS, "patch_size": 8, "embed_dim": 32}
_TRANSFORMER = {**_PATCHES, "depth": 2, "num_heads": 4}
# The name of a model in timm, and its sizes. Those named `test_` are timm's own small ones.
MODELS = {
    "efficientnet": ("test_efficientnet_evos", {}),
    "nfnet": ("test_nfnet", {}),
    "byobnet": ("test_byobnet", {}),
    "mambaout": ("test_mambaout", {}),
    "densenet": ("densenet121", {"growth_rate": 4, "block_config": (2, 2)}),
    "convit": ("convit_tiny", {**_TRANSFORMER, "embed_dim": 8, "local_up_to_layer": 1}),
    "pvt-v2": ("pvt_v2_b0", {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 20, 32)}),
    "eva02": ("eva02_tiny_patch14_224", _TRANSFORMER),
    "cait": ("cait_xxs24_224", _TRANSFORMER),
    "xcit": ("xcit_nano_12_p8_224", _TRANSFORMER),
    "davit": ("davit_tiny", {"depths": (1, 1), "embed_dims": (16, 32), "num_heads": (2, 4)}),
}


class Classifier(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, labels):
        return F.cross_entropy(self.network(images), labels, label_smoothing=0.1)


def build(name, rows):
    import timm

    variant, sizes = MODELS[name]
    depth = {} if name == "densenet" else {"drop_path_rate": 0.1}  # It has no residuals to drop.
    model = Classifier(timm.create_model(variant, num_classes=LABELS, **sizes, **depth))
    return model, {"images": torch.randn(rows, 3, PIXELS, PIXELS), "labels": torch.randint(LABELS, (rows,))}
