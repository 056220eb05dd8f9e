"""The PyTorch baseline for training. It prints the throughput of the same architecture, in images per second.

    python benchmarks/pytorch.py MODEL_NAME IMAGE_SIZE BATCH_SIZE PRECISION

The comparison favors PyTorch: it runs without augmentation, and in the faster of its two memory formats.
"""

import sys
import time
from statistics import median

import torch
from torch import nn

EPOCH_COUNT = 4  # the first is a warm-up
STEPS_PER_EPOCH = 4


def build_small_cnn() -> nn.Module:
    """Build the architecture of the `small-cnn` study."""
    blocks: list[nn.Module] = []
    for in_channels, out_channels, dropout_rate in [(3, 32, 0.2), (32, 64, 0.2), (64, 128, 0.3), (128, 256, 0.4)]:
        blocks += [
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Dropout(dropout_rate),
        ]
    head = [nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 1)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


def build_conv_batch_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
    """Build a convolution followed by batch normalization."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """ResNet's basic block, which halves the resolution when it doubles the channels."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = build_conv_batch_norm(in_channels, out_channels, 3, stride)
        self.conv2 = build_conv_batch_norm(out_channels, out_channels, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else build_conv_batch_norm(in_channels, out_channels, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the block."""
        residual = self.conv2(self.conv1(x).relu_())
        return (residual + self.shortcut(x)).relu_()


def build_robust_cnn() -> nn.Module:
    """Build the architecture of the `robust-cnn` study: the first three stages of ResNet-18."""
    stem = [build_conv_batch_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    blocks = map(ResidualBlock, [64, 64, 64, 128, 128, 256], [64, 64, 128, 128, 256, 256])
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 1))


def measure_throughput(
    model_name: str, image_size: int, batch_size: int, precision: str, memory_format: torch.memory_format
) -> float:
    """Return training images per second. As in `run.py`, each epoch validates on a quarter as many images."""
    build_model = {"small-cnn": build_small_cnn, "robust-cnn": build_robust_cnn}[model_name]
    model = build_model().to(memory_format=memory_format)
    optimizer = torch.optim.Adam(model.parameters())
    images = torch.rand(batch_size, 3, image_size, image_size).to(memory_format=memory_format)
    labels = torch.rand(batch_size, 1).round()
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16")
    epoch_seconds = []
    for _ in range(EPOCH_COUNT):
        start_time = time.perf_counter()
        for _ in range(STEPS_PER_EPOCH):
            with autocast:
                loss = nn.functional.binary_cross_entropy_with_logits(model.train()(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad(), autocast:
            model.eval()(images)
        epoch_seconds.append(time.perf_counter() - start_time)
    return STEPS_PER_EPOCH * batch_size / median(epoch_seconds[1:])


def main() -> None:
    """Print the throughput in the faster memory format."""
    model_name, image_size, batch_size, precision = sys.argv[1:]
    throughputs = [
        measure_throughput(model_name, int(image_size), int(batch_size), precision, memory_format)
        for memory_format in (torch.contiguous_format, torch.channels_last)
    ]
    print(max(throughputs))


if __name__ == "__main__":
    main()
