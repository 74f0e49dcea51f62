"""The demo's models."""

import torch
from torch import nn


class DigitClassifier(nn.Module):
    """A small convolutional network from 8x8 images with values 0 to 16 to ten scores."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.layers(images.unsqueeze(1) / 16)
        return scores


class TokenPredictor(nn.Module):
    """A table of scores for the token that follows each token. It returns its loss on a batch."""

    def __init__(self, classes: int = 32) -> None:
        super().__init__()
        self.scores = nn.Embedding(classes, classes)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        rows = rows % self.scores.num_embeddings
        return nn.functional.cross_entropy(self.scores(rows[:, :-1]).mT, rows[:, 1:])
