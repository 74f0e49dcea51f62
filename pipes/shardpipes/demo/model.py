"""The demo's classifier for 8x8 digits."""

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
