"""A tiny Qwen2-VL with random weights, and pictures for it."""

import base64
import io
import random

from PIL import Image

from tests.support import models

_SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
PICTURE_TOKENS = 64


def qwen2_vl():
    start, end, image, video = range(models.VOCAB_SIZE - len(_SPECIAL), models.VOCAB_SIZE)
    text = {k: v for k, v in models.llama().config.items() if k in models._COMMON}
    half = text["hidden_size"] // text["num_attention_heads"] // 2
    sections = [half // 4, half * 3 // 8, half * 3 // 8]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    config = {
        "text_config": text,
        "vision_config": {
            "depth": 1,
            "in_chans": 3,
            "embed_dim": 64,
            "num_heads": 1,
            "hidden_size": text["hidden_size"],
            "initializer_range": text["initializer_range"],
        },
        "vision_start_token_id": start,
        "vision_end_token_id": end,
        "image_token_id": image,
        "video_token_id": video,
        "dtype": text["dtype"],
        "tie_word_embeddings": False,
    }
    return models.Model(models.cached("qwen2_vl", config, lambda to: _save(to, config)))


def _save(folder, config):
    import torch
    import transformers

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.Qwen2VLForConditionalGeneration(transformers.Qwen2VLConfig(**config))
    model.save_pretrained(folder)
    transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=models.byte_tokenizer(_SPECIAL),
    ).save_pretrained(folder)


def picture(seed):
    """Noise that fills PICTURE_TOKENS tokens, as a data URL."""
    side = 224
    pixels = random.Random(seed).randbytes(side * side * 3)
    Image.frombytes("RGB", (side, side), pixels).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
