"""A classifier's folder, as Hugging Face's `save_pretrained` writes it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fmx.core.card import Preprocessing
from fmx.core.errors import FmxError, first_line
from fmx.core.progress import silenced
from fmx.data.labels import names_in_json
from fmx.data.preprocess import prepare, to_tensor
from fmx.data.tables import read_text
from fmx.models.builders import Built

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_LEVIT_CROP = 224 / 256
_CLOSE_ENOUGH = 0.006  # of the pixels' range, on average: two libraries' resizes differ by a grey level or so


def is_timm_folder(folder: Path) -> bool:
    if not (folder / "config.json").is_file():
        raise FmxError(f"{folder} has no config.json, so it is no Hugging Face model; name a checkpoint file")
    try:
        config = json.loads(read_text(folder / "config.json"))
        return "pretrained_cfg" in config and config.get("model_type") != "timm_wrapper"
    except ValueError as error:
        raise FmxError(f"{folder / 'config.json'} is not valid JSON: {error}") from error


def from_hugging_face(folder: Path) -> Built:
    import transformers

    local: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    try:
        with silenced():  # PyTorch cannot export the fused attention of Swin or BEiT
            module, report = transformers.AutoModelForImageClassification.from_pretrained(
                folder, output_loading_info=True, attn_implementation="eager", **local
            )
            has_processor = any((folder / f"{name}_config.json").is_file() for name in ("preprocessor", "processor"))
            processor = transformers.AutoImageProcessor.from_pretrained(folder, **local) if has_processor else None
    except Exception as error:
        raise FmxError(f"transformers cannot load {folder} as an image classifier: {first_line(error)}") from error
    if report["missing_keys"]:
        raise FmxError(
            f"{folder} has no weights for {min(report['missing_keys'])}; is it a backbone with no classifier?"
        )
    config = module.config
    is_multi_label = config.problem_type == "multi_label_classification"
    is_binary = config.num_labels == 1 and not is_multi_label
    return Built(
        module,
        known={"channels": getattr(config, "num_channels", 3)} | (_recipe(processor) if processor else {}),
        names=None if is_binary else names_in_json(config.id2label, f"id2label in {folder}"),
        task="multi-label" if is_multi_label else None,
    )


def _recipe(processor: Any) -> dict[str, Any]:
    """Find the recipe that gives what the processor does, by trying it. Without one, the user's flags must say."""

    def process(image: Image.Image) -> np.ndarray:
        return processor(image, return_tensors="pt")["pixel_values"][0].numpy()

    black, white, red = (process(Image.new("RGB", (64, 48), colour)) for colour in ("black", "white", "red"))
    low, span = black.mean(axis=(1, 2)), (white - black).mean(axis=(1, 2))
    colour: dict[str, Any] = {
        "channels": len(black),
        "mean": tuple(np.round(-low / span, 6).astype(float).tolist()),
        "std": tuple(np.round(1 / span, 7).astype(float).tolist()),
        "order": "bgr" if (red - black).mean(axis=(1, 2)).argmax() == 2 else "rgb",
    }
    noise = np.random.default_rng(0).integers(0, 256, (24, 33, 3), np.uint8)
    photo = Image.fromarray(noise).resize((701, 500), Image.Resampling.BICUBIC)
    expected, size = process(photo), black.shape[1:]

    def distance(fields: dict[str, Any]) -> float:
        recipe = Preprocessing(**colour, **fields)
        difference = np.abs(to_tensor([prepare(photo, recipe).pixels], recipe)[0] - expected)
        return float((difference.mean(axis=(1, 2)) / np.abs(span)).mean())

    resized = [side for name in ("shortest_edge", "height") if (side := dict(processor.size or {}).get(name))]
    crops = {1.0, _LEVIT_CROP, getattr(processor, "crop_pct", None) or 1.0, *(size[0] / side for side in resized)}
    geometries = [
        {"size": size, "resize": resize, "crop": crop, "crop_rounds_down": down, "filter": kind}
        for kind in [_FILTERS.get(int(getattr(processor, "resample", 2)), "bilinear")]
        for resize in ("stretch", "short-side")
        for crop in sorted(each for each in crops if 0.25 <= each <= 1)
        for down in (False, True)
    ]
    best = min(geometries, key=distance) if expected.shape == black.shape else None
    return colour | (best if best and distance(best) < _CLOSE_ENOUGH else {})
