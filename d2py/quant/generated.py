"""Generated images, which stand in for the photos that calibration lacks."""

import cv2
import numpy as np

SHAPES = 600
SMALLEST = 1 / 100  # a shape's radius, against the image's size


def generate_image(height: int, width: int, seed: int = 0) -> np.ndarray:
    """Overlapping shapes of all sizes, as RGB pixels: uint8, of shape (height, width, 3).

    This is the "dead leaves" model of a photo, which has a photo's edges, flat areas and textures
    at every scale. Some images are tiled into a pattern, bent, or set against a plain background.
    Light, contrast and colour vary with the seed. Taught in :doc:`/doc/quantization/without-data`.
    """
    random = np.random.default_rng(seed)
    image = _distorted(_leaves(height, width, random), random).astype("float32")
    image += 40 * random.random() ** 2 * _texture(height, width, random)
    if random.random() < 0.3:
        outline = np.zeros((height, width), "uint8")
        axes = (random.uniform(0.3, 0.9, 2) * [width, height]).tolist()
        cv2.ellipse(outline, ((width / 2, height / 2), axes, random.uniform(0, 180)), 1, cv2.FILLED)
        image[outline == 0] = random.choice([0, 128, 255]) + random.normal(0, 20, 3)
    if random.random() < 0.5:
        image = cv2.GaussianBlur(image, (0, 0), random.uniform(0.3, 1.0))
    image = (image - 128) * random.uniform(0.6, 1.6) + random.normal(120, 25)
    return image.clip(0, 255).round().astype("uint8")


def _distorted(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The image, perhaps with one patch repeated all over, and perhaps with its lines bent."""
    height, width = image.shape[:2]
    y, x = np.indices((height, width), "float32")
    size = np.sqrt(height * width)
    if random.random() < 0.5:
        periods, zoom = size * 2 ** random.uniform(-5, -1.5, 2), random.uniform(1, 4)
        angle = random.uniform(0, np.pi) * random.integers(2)
        cos, sin = np.cos(angle), np.sin(angle)
        x, y = (x * cos + y * sin) % periods[0] * zoom, (y * cos - x * sin) % periods[1] * zoom
    if random.random() < 0.5:
        knots = int(2 ** random.uniform(1.5, 5))
        coarse = random.normal(0, size / knots * random.uniform(0.1, 0.6), (knots, knots, 2))
        shifts = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
        x, y = x + shifts[..., 0], y + shifts[..., 1]
    places = np.dstack([x, y]).astype("float32")
    return cv2.remap(image, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _leaves(height: int, width: int, random: np.random.Generator) -> np.ndarray:
    """Ellipses, bars and lines, drawn over each other, the larger ones mostly first."""
    saturation, size = random.uniform(0, 1), np.sqrt(height * width)
    greys = random.uniform(0, 255, (SHAPES, 1))
    colours = greys + saturation * (random.uniform(0, 255, (SHAPES, 3)) - greys)
    colours = colours[random.integers(random.choice([4, 12, SHAPES]), size=SHAPES)]
    radii = size * SMALLEST / random.uniform(SMALLEST, 1, SHAPES) ** random.uniform(0.7, 1)
    radii = radii[np.argsort(-radii * random.lognormal(0, 1, SHAPES))]
    count = int(SHAPES ** random.uniform(0.4, 1))
    image = np.full((height, width, 3), colours[0].round(), "uint8")
    for radius, colour in zip(radii[:count], colours.tolist()):
        centre, angle = random.uniform(0, [width, height]).tolist(), random.uniform(0, 180)
        kind = random.integers(3)
        if kind == 0:
            box = centre, (2 * radius, 2 * radius * random.uniform(0.4, 1)), angle
            cv2.ellipse(image, box, colour, cv2.FILLED, cv2.LINE_AA)
            continue
        sides = (2 * radius, radius) if kind == 1 else (6 * radius, random.uniform(0, 3))
        corners = cv2.boxPoints((centre, sides, angle * random.integers(2)))
        cv2.fillConvexPoly(image, corners.round().astype("int32"), colour, cv2.LINE_AA)
    return image


def _texture(height: int, width: int, random: np.random.Generator) -> np.ndarray:
    """Grey noise with equal power in each octave, as a photo's shading and grain have."""
    total, octaves = np.zeros((1, 1), "float32"), int(np.log2(max(height, width)))
    for octave in reversed(range(octaves)):
        rows, columns = max(height >> octave, 1), max(width >> octave, 1)
        grain = random.standard_normal((rows, columns), "float32")
        total = cv2.resize(total, (columns, rows)) + grain
    return total[..., None] / np.sqrt(max(octaves, 1))
