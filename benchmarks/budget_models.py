"""The models whose memory is estimated, each built from its configuration with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


@dataclass
class Case:
    model: nn.Module
    batch: Any
    loss: Callable[[Any], torch.Tensor] | None
    step: Callable[[nn.Module, Any], torch.Tensor] | None = None
    loader: DataLoader[Any] | None = None
    """If there is one, memsafe is given that, and `batch` is the one that it yields."""


def _classifier(model: nn.Module, batch: torch.Tensor, classes: int) -> Case:
    labels = torch.randint(classes, (len(batch),))
    return Case(model, batch, lambda output: functional.cross_entropy(output, labels.to(output.device)))


def _hugging_face(kind: str, config: str, batch: dict[str, torch.Tensor], **settings: Any) -> Case:
    import transformers

    model = getattr(transformers, kind)(getattr(transformers, config)(**settings))
    return Case(model, batch, lambda output: output.loss)


def _images(size: int, side: int = 224) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(size, 3, side, side), "labels": torch.randint(2, (size,))}


def _text(size: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, (size, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def mlp(size: int = 512) -> Case:
    layers = nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
    return _classifier(nn.Sequential(*layers), torch.randn(size, 784), 10)


def resnet18(size: int = 16) -> Case:
    shape = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    return _hugging_face("ResNetForImageClassification", "ResNetConfig", _images(size), num_labels=1000, **shape)


def resnet50(size: int = 8) -> Case:
    return _hugging_face("ResNetForImageClassification", "ResNetConfig", _images(size), num_labels=1000)


def vit(size: int = 4) -> Case:
    """ViT-S/16."""
    shape = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    return _hugging_face("ViTForImageClassification", "ViTConfig", _images(size), num_labels=1000, **shape)


def distilbert(size: int = 4) -> Case:
    batch = _text(size, 128) | {"labels": torch.randint(2, (size,))}
    batch["attention_mask"][-1, 100:] = 0
    return _hugging_face("DistilBertForSequenceClassification", "DistilBertConfig", batch)


def gpt2(size: int = 2) -> Case:
    return _hugging_face("GPT2LMHeadModel", "GPT2Config", _text(size, 128))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], width: int, **settings: Any) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10_000, 256)
        self.layers = kind(256, width, 2, batch_first=True, **settings)
        self.head = nn.Linear(width * (1 + self.layers.bidirectional), 10)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(ids))[0][:, -1])


def lstm(size: int = 32) -> Case:
    return _classifier(Recurrent(nn.LSTM, 512), torch.randint(10_000, (size, 100)), 10)


def gru(size: int = 48) -> Case:
    return _classifier(Recurrent(nn.GRU, 192, bidirectional=True), torch.randint(10_000, (size, 40)), 10)


def mobilenet(size: int = 6) -> Case:
    return _hugging_face("MobileNetV2ForImageClassification", "MobileNetV2Config", _images(size, 160))


def convnext(size: int = 5) -> Case:
    return _hugging_face("ConvNextForImageClassification", "ConvNextConfig", _images(size, 128))


def llama(size: int = 3) -> Case:
    shape = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 8}
    return _hugging_face("LlamaForCausalLM", "LlamaConfig", _text(size, 300), vocab_size=4000, **shape)


def encoder(size: int = 12) -> Case:
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(192, 6, 768, batch_first=True), 3)
    return Case(layers, torch.randn(size, 200, 192), lambda output: output.square().mean())


class UNet3d(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(1, 12, 3, padding=1), nn.GroupNorm(3, 12), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(12, 24, 3, padding=1), nn.ConvTranspose3d(24, 12, 2, 2))
        self.head = nn.Conv3d(24, 3, 1)

    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        features = self.down(volumes)
        return self.head(torch.cat([features, self.middle(features)], 1))


def unet3d(size: int = 3) -> Case:
    return Case(UNet3d(), torch.randn(size, 1, 48, 48, 48), lambda output: output.softmax(1)[:, 0].mean())


def _loaded(model: nn.Module, loader: DataLoader[Any], step: Callable[[nn.Module, Any], torch.Tensor]) -> Case:
    return Case(model, next(iter(loader)), None, step, loader)


def faster_rcnn(size: int = 2) -> Case:
    """On a MobileNet, with a list of images of several sizes and a list of targets."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as build

    def sample(number: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        corners = torch.rand(1 + number % 4, 2) * 100
        target = {"boxes": torch.cat([corners, corners + 50], 1), "labels": torch.ones(len(corners), dtype=torch.long)}
        return torch.rand(3, 160, 160 + 16 * (number % 3)), target

    loader = DataLoader(list(map(sample, range(size))), size, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    detector = build(weights=None, weights_backbone=None, num_classes=3)
    return _loaded(detector, loader, lambda model, batch: sum(model(*batch).values()))


def gcn(size: int = 16) -> Case:
    """From PyG, on graphs of 20 to 300 nodes."""
    from torch_geometric import data, loader
    from torch_geometric import nn as graph_nn

    def step(model: nn.Module, batch: Any) -> torch.Tensor:
        pooled = graph_nn.global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
        return functional.cross_entropy(pooled, batch.y)

    graphs = [
        data.Data(torch.randn(nodes, 32), torch.randint(nodes, (2, 6 * nodes)), y=torch.randint(10, (1,)))
        for nodes in torch.randint(20, 300, (size,)).tolist()
    ]
    return _loaded(graph_nn.GCN(32, 128, 3, 10), loader.DataLoader(graphs, size), step)


class TextClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(2000, 64), nn.Linear(64, 10)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256), 2, enable_nested_tensor=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(ids), src_key_padding_mask=ids.t() == 0)[0])


def padded_text(size: int = 8) -> Case:
    """A small transformer, on texts that are padded to the longest, with the samples along the second dimension."""

    def collate(texts: list[torch.Tensor]) -> list[torch.Tensor]:
        return [pad_sequence(texts), torch.zeros(len(texts), dtype=torch.long)]

    texts = [torch.randint(1, 2000, (length,)) for length in torch.randint(10, 120, (size,)).tolist()]
    loader = DataLoader(texts, size, collate_fn=collate)
    return _loaded(TextClassifier(), loader, lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]))


def llama_7b() -> Case:
    with torch.device("meta"):
        return _hugging_face("LlamaForCausalLM", "LlamaConfig", _text(1, 2048))


MAIN = {each.__name__: each for each in (mlp, resnet18, resnet50, vit, distilbert, gpt2, lstm)}
OTHERS = {each.__name__: each for each in (gru, mobilenet, convnext, llama, encoder, unet3d)}
FROM_LOADERS = {each.__name__: each for each in (faster_rcnn, gcn, padded_text)}
