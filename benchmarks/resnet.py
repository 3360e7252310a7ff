"""ResNet-50 (He et al., CVPR 2016), so that the benchmarks need no torchvision."""

from torch import nn


def resnet50(classes=1000):
    layers = [_normalized(3, 64, 7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    )


class _Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.residual = nn.Sequential(
            _normalized(channels, width, 1),
            nn.ReLU(inplace=True),
            _normalized(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _normalized(width, 4 * width, 1),
        )
        is_same = channels == 4 * width
        self.shortcut = nn.Identity() if is_same else _normalized(channels, 4 * width, 1, stride)

    def forward(self, x):
        return (self.residual(x) + self.shortcut(x)).relu_()


def _normalized(incoming, width, size, stride=1):
    convolution = nn.Conv2d(incoming, width, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width))
