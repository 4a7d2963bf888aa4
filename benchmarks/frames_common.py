"""The data sets and baselines of the segmentation benchmarks."""

from pathlib import Path

import numpy as np
import torch
from common import get_data_directory
from forest import compute_color_features, fit_forest
from PIL import Image
from torch import nn

import plantppl as pp

CLASSES = {
    "grape-bunches": ["background", "bunch"],
    "peanut-weed": ["background", "crop", "weed"],
    "soybean-roots": ["background", "root"],
    "wheat-ews": ["background", "plant"],
    "komatsuna": ["background", "plant"],
    "coffee-leaf": ["background", "leaf", "lesion"],
}


def load_splits(name):
    """Return the training and test frames of the data set `name`."""
    frames = pp.read_frames(get_data_directory(f"frames/{name}") / "measurements.csv")
    return [frames.isel(frame=(frames["split"] == split).values) for split in ("train", "test")]


def load_true_masks(name, frames):
    """Return the true masks of `frames`, for scoring and for supervised baselines."""
    mask_directory = get_data_directory(f"frames/{name}") / "masks"
    return np.stack(
        [np.array(Image.open(mask_directory / f"{Path(file).stem}.png")) for file in frames["file"].values]
    )


def create_fraction_model(name, **settings):
    """Return the default model, which measures the fraction of each class except the background."""
    measures = {f"{label}_fraction": pp.measures.Fraction(label) for label in CLASSES[name][1:]}
    return pp.Segmentation(CLASSES[name], measures, **settings)


def fit_forest_segmenter(images, masks, tree_count):
    """Fit a random forest to the true masks, and return a function from an image to its mask."""
    forest = fit_forest(images, masks, tree_count, torch.get_num_threads())
    return lambda image: forest.predict(compute_color_features(image)).reshape(image.shape[1:])


class UNet(nn.Module):
    """Three levels of 8, 16 and 32 channels. Every pixel starts at the mean class fractions."""

    def __init__(self, fractions):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(outputs, outputs, 3, padding=1),
                nn.ReLU(),
            )
            for inputs, outputs in ((3, 8), (8, 16), (16, 32), (48, 16), (24, 8))
        )
        self.output_layer = nn.Conv2d(8, len(fractions), 1)
        for layer in (block[index] for block in self.blocks for index in (0, 2)):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        nn.init.zeros_(self.output_layer.weight)
        self.output_layer.bias.data = fractions.log()

    def forward(self, images):
        maps, skip_connections = (images - 0.5) / 0.25, []
        for block in self.blocks[:2]:
            skip_connections.append(block(maps))
            maps = nn.functional.max_pool2d(skip_connections[-1], 2)
        maps = self.blocks[2](maps)
        for block in self.blocks[3:]:
            maps = block(
                torch.cat([nn.functional.interpolate(maps, scale_factor=2), skip_connections.pop()], 1)
            )
        return self.output_layer(maps)


def iter_unet_training(images, fractions, scale_factor=4):
    """Train a U-Net on the class areas of a Gumbel-softmax mask. `fractions` is (image, class).

    After each step, yield a function from images to masks. Images are downsampled by `scale_factor`, because
    at full size too few steps fit in the time limit. The loss is on square roots, which upweights rare classes.
    """

    def downsample(images):
        pooled = nn.functional.avg_pool2d(torch.tensor(images), scale_factor)
        return pooled.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def predict_masks(images):
        logits = nn.functional.interpolate(
            network(downsample(images)), scale_factor=scale_factor, mode="bilinear"
        )
        return logits.max(1)[1].numpy()

    torch.manual_seed(0)
    inputs = downsample(images)
    fractions = torch.tensor(fractions).float()
    network = UNet(fractions.mean(0)).to(memory_format=torch.channels_last)
    targets = (fractions + 1e-3).sqrt()
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    while True:
        indices = torch.randint(len(inputs), (8,))
        mask = nn.functional.gumbel_softmax(network(inputs[indices]).contiguous(), 0.5, dim=1)
        optimizer.zero_grad()
        residuals = ((mask.mean((2, 3)) + 1e-3).sqrt() - targets[indices]) / targets.std(0)
        (residuals**2).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        yield predict_masks
