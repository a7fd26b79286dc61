"""Folders of small pictures, whose class is their colour."""

import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 60, 220), "green": (40, 200, 50), "red": (210, 40, 30)}


def write_colours(folder, count=6, seed=0, sizes=((8, 8),), suffixes=(".png",)):
    """Write `count` noisy pictures of each colour. Returns their paths, in the order of names."""
    rng, files = np.random.default_rng(seed), []
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for k in range(count):
            pixels = rng.normal(colour, 25, (*sizes[k % len(sizes)], 3)).clip(0, 255)
            files.append(folder / name / f"{k:02}{suffixes[k % len(suffixes)]}")
            Image.fromarray(pixels.astype(np.uint8)).save(files[-1])
    return files


def pixels_of(files):
    """As (samples, channels, height, width)."""
    return np.stack([np.asarray(Image.open(file)) for file in files]).transpose(0, 3, 1, 2)
