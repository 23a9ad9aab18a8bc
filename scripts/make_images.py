"""Write images, and what Qwen's processor in transformers scales them to.

python scripts/make_images.py server/tests/images
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import Qwen2VLImageProcessorPil

PATCH, MERGE, FRAMES = 16, 2, 2
# Pillow scales down first where the height shrinks far more than the width. None of these shapes is of that kind.
SHAPES = {"small": (30, 50, 3), "large": (101, 173, 3), "transparent": (60, 81, 4)}


def main() -> None:
    folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
    size = {"shortest_edge": 4096, "longest_edge": 8192}
    processor = Qwen2VLImageProcessorPil(size=size, patch_size=PATCH, do_rescale=False, do_normalize=False)
    for name, shape in SHAPES.items():
        image = Image.fromarray(rng.integers(4, size=shape, dtype=np.uint8) * 85)
        image.save(folder / f"{name}.png", optimize=True)
        over_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        result = processor(images=[over_white.convert("RGB")], return_tensors="np")
        _, down, across = result["image_grid_thw"][0]
        patches = result["pixel_values"].reshape(down // MERGE, across // MERGE, MERGE, MERGE, 3, FRAMES, PATCH, PATCH)
        pixels = patches[:, :, :, :, :, 0].transpose(0, 2, 5, 1, 3, 6, 4).reshape(down * PATCH, across * PATCH, 3)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}-scaled.png", optimize=True)


if __name__ == "__main__":
    main()
