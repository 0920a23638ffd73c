"""Builds the benchmark's networks with seeded random weights, and exports them.

`architectures.py NAME FOLDER [EXPORTER]` writes `model.onnx`, a few random `items.npy`, and
`expected.npy`, which holds PyTorch's float32 outputs for those items.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

IMAGE = (3, 224, 224)
# A batch repeats this many different items, so that every row of it has a cheap reference. The
# number is odd, so a kernel that confuses rows a power of two apart gives wrong values.
DISTINCT_ITEMS = 7


def conv_layer(inputs: int, outputs: int, activation: nn.Module) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), activation]


class UNet(nn.Module):
    """Segments an image at four scales, with SiLU and bilinear upsampling."""

    def __init__(self) -> None:
        super().__init__()
        widths = [16, 32, 64, 128]
        self.encoder = nn.ModuleList(self.stage(*pair) for pair in pairwise([3, *widths]))
        self.decoder = nn.ModuleList(
            self.stage(coarse + fine, fine) for coarse, fine in pairwise(reversed(widths))
        )
        self.classes = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def stage(inputs: int, width: int) -> nn.Module:
        first, second = conv_layer(inputs, width, nn.SiLU()), conv_layer(width, width, nn.SiLU())
        return nn.Sequential(*first, *second)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        scales: list[torch.Tensor] = []
        for stage in self.encoder:
            scales.append(stage(functional.max_pool2d(scales[-1], 2) if scales else image))
        features = scales.pop()
        for stage in self.decoder:
            enlarged = functional.interpolate(features, scale_factor=2.0, mode="bilinear")
            features = stage(torch.cat([enlarged, scales.pop()], dim=1))
        return self.classes(features)


class GatedCausalLayer(nn.Module):
    """A residual layer of a temporal convolutional network, as in WaveNet."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.history = 2 * dilation
        self.dilated = nn.Conv1d(channels, 2 * channels, 3, dilation=dilation)
        self.pointwise = nn.Conv1d(channels, channels, 1)

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        value, gate = self.dilated(functional.pad(signal, (self.history, 0))).chunk(2, dim=1)
        return signal + self.pointwise(torch.tanh(value) * torch.sigmoid(gate))


class TextRecogniser(nn.Module):
    """A CRNN: convolutions reduce a line of text to one row, which a bidirectional LSTM reads."""

    def __init__(self) -> None:
        super().__init__()
        self.features, inputs = nn.Sequential(), 1
        for width, pool in [(64, 2), (128, 2), (256, None), (256, (2, 1)), (512, (4, 1))]:
            self.features.extend(conv_layer(inputs, width, nn.ReLU()))
            if pool:
                self.features.append(nn.MaxPool2d(pool))
            inputs = width
        self.lstm = nn.LSTM(inputs, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.characters = nn.Linear(2 * 256, 96)

    def forward(self, line: torch.Tensor) -> torch.Tensor:
        columns = self.features(line).squeeze(2).transpose(1, 2)
        states, _ = self.lstm(columns)
        return self.characters(states)


class SpeechRecogniser(nn.Module):
    """A strided convolution over a spectrogram, and three bidirectional GRU layers."""

    def __init__(self) -> None:
        super().__init__()
        self.subsample = nn.Conv1d(80, 512, 11, stride=2, padding=5)
        self.gru = nn.GRU(512, 512, num_layers=3, bidirectional=True, batch_first=True)
        self.characters = nn.Linear(2 * 512, 32)

    def forward(self, spectrogram: torch.Tensor) -> torch.Tensor:
        states, _ = self.gru(torch.relu(self.subsample(spectrogram)).transpose(1, 2))
        return self.characters(states)


class StreamingGru(nn.Module):
    """Turns a few audio frames into gains, as a noise suppressor does."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(64, 256)
        self.gru = nn.GRU(256, 256, num_layers=2, batch_first=True)
        self.gains = nn.Linear(256, 32)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        states, _ = self.gru(torch.tanh(self.embed(frames)))
        return torch.sigmoid(self.gains(states))


def temporal_convolutions() -> nn.Module:
    return nn.Sequential(*(GatedCausalLayer(64, dilation) for dilation in [1, 2, 4, 8, 16] * 2))


# timm and torchvision take seconds to import, so only the networks that need them do that.
def transformer_encoder() -> nn.Module:
    from timm.models.vision_transformer import Block

    return nn.Sequential(*(Block(dim=384, num_heads=12, qkv_bias=True) for _ in range(6)))


def vision_transformer() -> nn.Module:
    from timm import create_model

    return create_model("vit_tiny_patch16_224", pretrained=False)


def classifier(name: str) -> nn.Module:
    from torchvision.models import get_model

    if name == "googlenet":
        return get_model(name, aux_logits=False, init_weights=False)
    return get_model(name)


# Each network's constructor and the shape of one item. Any other name is one of torchvision's.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "unet": (UNet, (3, 128, 128)),
    "tcn": (temporal_convolutions, (64, 512)),
    "encoder": (transformer_encoder, (128, 384)),
    "vit_tiny": (vision_transformer, IMAGE),
    "crnn": (TextRecogniser, (1, 32, 256)),
    "speech": (SpeechRecogniser, (80, 200)),
    "gru_stream": (StreamingGru, (4, 64)),
}


@torch.no_grad()
def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    """Returns a network and its random items. Every process gets the same ones."""
    constructor, shape = NETWORKS.get(name, (lambda: classifier(name), IMAGE))
    torch.manual_seed(0)
    model = constructor().eval()
    items = torch.randn(DISTINCT_ITEMS, *shape)

    # ConvNeXt scales each block by 1e-6 at first, which would hide the blocks from the check.
    for path, parameter in model.named_parameters():
        if path.endswith("layer_scale"):
            parameter.uniform_(0.25, 0.75)
    # With their initial statistics, batch norms let activations vanish or overflow float16. One
    # pass in training mode gives them the statistics of real activations.
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.uniform_(0.5, 1.0)
        norm.bias.uniform_(0.0, 1.0)
        norm.momentum = None
        norm.train()
    if norms:
        model(items)
    return model.eval(), items


@torch.no_grad()
def export(name: str, folder: Path, exporter: str = "torchscript") -> None:
    model, items = build(name)
    folder.mkdir(parents=True, exist_ok=True)
    settings: dict[str, Any]
    if exporter == "dynamo":
        # This exporter would take a batch of one for a constant.
        example = items[:2]
        settings = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},), "external_data": False}
    else:
        example = items[:1]
        settings = {"dynamic_axes": {"x": {0: "batch"}, "y": {0: "batch"}}}
        if exporter == "fixed-batch":
            settings = {}
        settings["opset_version"] = 13 if exporter == "opset-13" else 20
    if exporter == "opset-13":
        # PyTorch cannot export its fused attention before opset 14, but timm can spell it out.
        for layer in model.modules():
            if hasattr(layer, "fused_attn"):
                layer.fused_attn = False
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (example,),
            folder / "model.onnx",
            input_names=["x"],
            output_names=["y"],
            dynamo=exporter == "dynamo",
            **settings,
        )
    np.save(folder / "items.npy", items.numpy())
    # This file comes last, because it tells a later run that the folder is complete.
    np.save(folder / "expected.npy", model(items).numpy())


if __name__ == "__main__":
    torch.set_num_threads(1)
    export(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
