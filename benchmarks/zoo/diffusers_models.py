"""Denoisers and autoencoders of diffusers at tiny sizes, each with its usual loss."""

import torch
import torch.nn.functional as F
from torch import nn

_CONVOLUTIONS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_AUTOENCODER = {
    **_CONVOLUTIONS,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_TRANSFORMER = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4}
_JOINT = {**_TRANSFORMER, "joint_attention_dim": 12, "pooled_projection_dim": 10}


class Denoiser(nn.Module):
    """Predicts the noise that it has mixed into a sample."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, clean, conditions):
        noise = torch.randn_like(clean)
        return F.mse_loss(self.network(0.8 * clean + 0.6 * noise, **conditions).sample, noise)


class Autoencoder(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        if hasattr(self.network, "quantize"):
            decoded = self.network(images)
            return F.mse_loss(decoded.sample, images) + decoded.commit_loss.mean()
        posterior = self.network.encode(images).latent_dist
        return (
            F.mse_loss(self.network.decode(posterior.sample()).sample, images) + posterior.kl().mean() / 100
        )


def _denoiser(network, rows, shape, **conditions):
    conditions = {"timestep": torch.randint(1000, (rows,)), **conditions}
    return Denoiser(network), {"clean": torch.randn(rows, *shape), "conditions": conditions}


def _prompts(rows):
    return {"encoder_hidden_states": torch.randn(rows, 5, 12)}


def _ddpm(diffusers, rows):
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return _denoiser(diffusers.UNet2DModel(**_CONVOLUTIONS, **blocks), rows, (3, 8, 8))


def _stable_diffusion(diffusers, rows):
    network = diffusers.UNet2DConditionModel(
        **_CONVOLUTIONS,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    return _denoiser(network, rows, (4, 8, 8), **_prompts(rows))


def _dit(diffusers, rows):
    network = diffusers.DiTTransformer2DModel(**_TRANSFORMER, sample_size=8)
    return _denoiser(network, rows, (4, 8, 8), class_labels=torch.randint(1000, (rows,)))


def _sd3(diffusers, rows):
    network = diffusers.SD3Transformer2DModel(
        **_JOINT, sample_size=8, caption_projection_dim=24, out_channels=4
    )
    return _denoiser(network, rows, (4, 8, 8), **_prompts(rows), pooled_projections=torch.randn(rows, 10))


def _flux(diffusers, rows):
    network = diffusers.FluxTransformer2DModel(**_JOINT, num_single_layers=1, axes_dims_rope=(4, 4, 4))
    places = {
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1.0, 3.0, 3.0))),
        "txt_ids": torch.zeros(5, 3),
    }
    conditions = {**_prompts(rows), **places, "pooled_projections": torch.randn(rows, 10)}
    return _denoiser(network, rows, (9, 4), **conditions, timestep=torch.rand(rows))


def _wan(diffusers, rows):
    network = diffusers.WanTransformer3DModel(**_TRANSFORMER, out_channels=4, text_dim=12, ffn_dim=44)
    return _denoiser(network, rows, (4, 2, 4, 4), **_prompts(rows))


def _autoencoder_kl(diffusers, rows):
    return Autoencoder(diffusers.AutoencoderKL(**_AUTOENCODER)), {"images": torch.randn(rows, 3, 8, 8)}


def _vqgan(diffusers, rows):
    return Autoencoder(diffusers.VQModel(**_AUTOENCODER)), {"images": torch.randn(rows, 3, 8, 8)}


MODELS = {
    "ddpm": _ddpm,
    "stable-diffusion": _stable_diffusion,
    "dit": _dit,
    "sd3": _sd3,
    "flux": _flux,
    "wan": _wan,
    "autoencoder-kl": _autoencoder_kl,
    "vqgan": _vqgan,
}


def build(name, rows):
    import diffusers

    return MODELS[name](diffusers, rows)
