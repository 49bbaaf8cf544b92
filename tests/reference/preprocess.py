#!/usr/bin/env python3
"""Write seeded images of every kind, each beside the RGB bytes that Pillow and K3's published steps make of it.

preprocess.py DIR      prints the images' names
"""

import math
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def shown(image: Image.Image) -> np.ndarray:
    width, height = image.size
    scale = min(1, math.sqrt(65536 / (max(1, width // 14) * max(1, height // 14))), 7168 / width, 7168 / height)
    width, height = (min(max(1, int(side * scale)), 7168) for side in image.size)
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    if image.mode != "RGB" and image.has_transparency_data:
        levels = np.asarray(image.convert("RGBA"), np.float32)
        rows, columns = np.indices((height, width))
        board = np.where((columns // 8 + rows // 8) % 2 == 0, 255, 180).astype(np.float32)[..., None]
        alpha = levels[..., 3:] / 255
        pixels = (alpha * levels[..., :3] + (1 - alpha) * board).astype(np.uint8)
    else:
        pixels = np.asarray(image.convert("RGB"))
    return np.pad(pixels, ((0, -height % 28), (0, -width % 28), (0, 0)))


def main() -> None:
    folder, random = Path(sys.argv[1]), np.random.default_rng(1)
    for size, (width, height) in {"small": (61, 45), "wide": (9001, 53), "large": (3900, 3700)}.items():
        noise = Image.fromarray(random.integers(0, 256, (height, width, 4), np.uint8))
        kinds: dict[str, tuple[Image.Image, dict[str, object]]] = {"rgb.png": (noise.convert("RGB"), {})}
        if size != "large":
            palette = noise.convert("RGB").quantize(40)
            kinds |= {f"{mode}.png": (noise.convert(mode), {}) for mode in ("RGBA", "L", "LA", "1")}
            kinds |= {
                "keyed.png": (noise.convert("RGB"), {"transparency": noise.convert("RGB").getpixel((0, 0))}),
                "palette.png": (palette, {"transparency": bytes(range(0, 240, 6))}),
                "palette.gif": (palette, {"transparency": 3}),
                "lossless.webp": (noise, {"lossless": True}),
                "rgb.jpeg": (noise.convert("RGB"), {"subsampling": 0}),
            }
        for kind, (image, options) in kinds.items():
            path = folder / f"{size}-{kind}"
            image.save(path, None, compress_level=1, **options)
            shown(Image.open(path)).tofile(f"{path}.rgb")
            print(path.name)


if __name__ == "__main__":
    main()
