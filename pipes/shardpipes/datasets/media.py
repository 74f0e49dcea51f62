"""The published image and audio data sets.

Images are uint8 tensors of channels x height x width, and clips float32 of channels x frames.
"""

from torch import Tensor

from shardpipes.datasets.factory import Factory, factory

MNIST: Factory[tuple[Tensor, int]] = factory("MNIST")
FashionMNIST: Factory[tuple[Tensor, int]] = factory("FashionMNIST")
CIFAR10: Factory[tuple[Tensor, int]] = factory("CIFAR10")
CIFAR100: Factory[tuple[Tensor, int]] = factory("CIFAR100")
SpeechCommands: Factory[tuple[Tensor, int, int, str, int]] = factory("SpeechCommands")
LibriSpeech: Factory[tuple[Tensor, str, int, int, int, int]] = factory("LibriSpeech")
