"""ResNet-18 in PyTorch, under the names that pretrained state dicts use."""

import torch
from torch import nn


def _conv(before: int, filters: int, size: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(before, filters, size, stride, padding=size // 2, bias=False)


class _BasicBlock(nn.Module):
    def __init__(self, before: int, filters: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(before, filters, 3, stride), nn.BatchNorm2d(filters)
        self.conv2, self.bn2 = _conv(filters, filters, 3, 1), nn.BatchNorm2d(filters)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([_conv(before, filters, 1, stride), nn.BatchNorm2d(filters)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return branch.add_(self.downsample(x)).relu_()


def _stage(before: int, filters: int, stride: int) -> nn.Sequential:
    return nn.Sequential(_BasicBlock(before, filters, stride), _BasicBlock(filters, filters, 1))


class ResNet18(nn.Module):
    """From RGB in [0, 1] of shape `(batch, height, width, 3)` to 1,000 logits, channels-last."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.layer1, self.layer2 = _stage(64, 64, 1), _stage(64, 128, 2)
        self.layer3, self.layer4 = _stage(128, 256, 2), _stage(256, 512, 2)
        self.fc = nn.Linear(512, 1000)
        self.to(memory_format=torch.channels_last)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = (image - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        x = self.bn1(self.conv1(x.permute(0, 3, 1, 2))).relu_()
        x = nn.functional.max_pool2d(x, 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))
