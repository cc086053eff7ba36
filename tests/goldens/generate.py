"""Write this folder's goldens from transformers, in float32: `$PEER_PYTHON -m tests.goldens.generate`."""

import itertools
import json
import tempfile
from pathlib import Path
from unittest import mock

import av
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file
from transformers.models.nemotron_h_omni.modeling_nemotron_h_omni import compute_retention_mask

from tests.goldens import family, peer
from tests.goldens.family import CONFIGS, GOLDENS, REFERENCE

CHECKPOINT = REFERENCE / "checkpoint"
CHATS = family.read_chats()
TEXT = ["text-short", "text-long", "text-turns"]
SCORED = {
    "other_sizes": [*TEXT, "image-large", "images-three", "audio-two", "video-odd", "video-audio", "image-audio"],
    "nemotron_h": [*TEXT, "text-2000"],
    "nano_3": TEXT,
    "super": TEXT,
    "super_vl": ["text-turns", "images-three", "video-odd"],
    "nano_v2_vl": ["text-turns", "image-small", "image-large", "image-wide", "images-three", "video-odd"],
}
NOT_TRAINED = ("lambda1", "summary_idxs", "num_batches_tracked", "running_mean", "running_var", "correction_bias")
TEXT_END, TURN_START, TURN_END, IMAGE_TOKEN, AUDIO_TOKEN = 2, 10, 11, 18, 27


def write_golden(name, content):
    lines = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in content.items())
    (GOLDENS / f"{name}.json").write_text(
        f'{{"transformers":"{transformers.__version__}",\n' + ",\n".join(lines) + "}\n"
    )


def saved(model):
    """The config and tensors that save_pretrained writes."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return json.loads(Path(folder, "config.json").read_text()), load_file(Path(folder, "model.safetensors"))


def published_shapes(raw):
    kind, config = peer.model_class_and_config(raw)
    added = ("lambda1", "summary_idxs", "num_batches_tracked")
    return {name: value.shape for name, value in saved(kind(config))[1].items() if not name.endswith(added)}


def supervised(token_ids):
    """Each reply, after its opening think tags, through its end of turn."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(CHECKPOINT)
    mask = torch.zeros(len(token_ids), dtype=torch.bool)
    for start, opening in itertools.product(range(len(token_ids)), ("<think></think>", "<think>\n")):
        prompt = [TURN_START, *tokenizer.encode(f"assistant\n{opening}", add_special_tokens=False)]
        if token_ids[start : start + len(prompt)] == prompt:
            mask[start + len(prompt) : token_ids.index(TURN_END, start) + 1] = True
    return mask


def resize_in_float64(x, *arguments, interpolate=torch.nn.functional.interpolate, **options):
    """torch's float32 resize alone moves the ViT's gradients by 1.5e-4 of their norms."""
    return interpolate(x.double(), *arguments, **options).to(x.dtype)


@mock.patch("torch.nn.functional.interpolate", resize_in_float64)
def gradients():
    model, total, count, mels = peer.load(CHECKPOINT), 0.0, 0, []
    for messages in list(CHATS.values())[:12]:
        inputs = peer.encode(CHECKPOINT, messages)
        token_ids = inputs["input_ids"][0]
        if "input_features" in inputs:
            mels.append(inputs["input_features"][inputs["input_features_mask"].bool()])
        mask = supervised(token_ids.tolist())[1:]
        loss = -peer.next_token_logprobs(model(**inputs, use_cache=False).logits[0], token_ids)[mask].sum()
        loss.backward()
        total, count = total + loss.item(), count + int(mask.sum())
    for parameter in model.parameters():  # saved in their weights' place, gradients get the checkpoint's names
        parameter.data = parameter.grad / count
    sketches = {
        name: [float(f"{value:.7g}") for value in family.sketch(name, gradient)]
        for name, gradient in saved(model)[1].items()
        if not name.endswith(NOT_TRAINED)
    }
    np.save(GOLDENS / "mel_frames.npy", torch.cat(mels).numpy())
    write_golden("gradients", {"loss": total / count, "supervised": count, "sketches": sketches})


@torch.no_grad()
def greedy(model, inputs):
    """Up to eight tokens, stopping before a near tie, an end or a placeholder."""
    token_ids, logprobs = [], []
    for _ in range(8):
        so_far = torch.cat([inputs["input_ids"], torch.tensor([token_ids], dtype=torch.long)], 1)
        best = model(**inputs | {"input_ids": so_far}, use_cache=False).logits[0, -1].log_softmax(-1).topk(2)
        if best.values[0] - best.values[1] < 0.004 or best.indices[0] in (TEXT_END, TURN_END, IMAGE_TOKEN, AUDIO_TOKEN):
            break
        token_ids.append(best.indices[0].item())
        logprobs.append(round(best.values[0].item(), 5))
    return {"token_ids": token_ids, "logprobs": logprobs}


def write_video(name, scenes):
    """Lossless, at 2 frames a second. Frames with the same entry in `scenes` are the same."""
    with av.open(str(GOLDENS / name), "w", options={"fflags": "bitexact"}) as container:
        stream = container.add_stream("ffv1", rate=2, width=24, height=16, pix_fmt="bgr0")
        for scene in scenes:
            picture = np.random.default_rng(scene).integers(0, 256, (16, 24, 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode(None))


@torch.no_grad()
def pruning():
    write_video("late_motion.mkv", [0] * 6 + [1, 2])
    write_video("steady_motion.mkv", range(3, 11))
    model, golden = peer.load(CHECKPOINT), {"0.5": {}, "0.7": {}}
    for rate, id_ in itertools.product(golden, ("video-odd", "video-audio", "late-motion", "two-videos")):
        model.video_pruning_rate = float(rate)
        inputs = peer.encode(CHECKPOINT, CHATS[id_])
        token_ids, videos = inputs["input_ids"][0], inputs["pixel_values_videos"]
        stays = torch.ones(len(token_ids), dtype=torch.bool)
        outputs = model.get_video_features(videos).pooler_output
        stays[token_ids == IMAGE_TOKEN] = torch.cat(
            [compute_retention_mask(video, videos.shape[1], float(rate)) for video in outputs]
        )
        logprobs = peer.next_token_logprobs(model(**inputs, use_cache=False).logits[0], token_ids[stays])
        golden[rate][id_] = {
            "token_ids": token_ids[stays].tolist(),
            "logprobs": [None, *(round(value, 5) for value in logprobs.tolist())],
            "greedy": greedy(model, peer.encode(CHECKPOINT, CHATS[id_][:-1], generation_prompt=True)),
        }
    write_golden("pruning", golden)


def cut_tiles(picture, most, side=64):
    """Nano V2 VL's tiles as [tiles, 3, side, side]. transformers has no processor for them."""
    height, width, _ = picture.shape
    best = (1, 1)
    for columns, rows in sorted(itertools.product(range(1, most + 1), repeat=2), key=np.prod):
        gap, best_gap = abs(width / height - columns / rows), abs(width / height - best[0] / best[1])
        is_large = width * height > 0.5 * side * side * columns * rows
        if columns * rows <= most and (gap < best_gap or (gap == best_gap and is_large)):
            best = (columns, rows)
    mean, std = (torch.tensor(CONFIGS["nano_v2_vl"][key])[:, None, None] for key in ("norm_mean", "norm_std"))
    pixels, tiles = torch.tensor(picture).permute(2, 0, 1)[None].float(), []
    for columns, rows in dict.fromkeys([best, (1, 1)]):
        resized = torch.nn.functional.interpolate(pixels, (rows * side, columns * side), mode="bicubic", antialias=True)
        tiles += [tile for band in resized[0].split(side, 1) for tile in band.split(side, 2)]
    return (torch.stack(tiles) / 255 - mean) / std


def encode_tiled(folder, messages):
    tokenizer, text = peer.render(folder, messages)
    tiles = [cut_tiles(np.array(Image.open(path).convert("RGB")), 6) for path in peer.files(messages, "image")]
    text = text.replace("<image>", "{}").format(*(f"<img>{'<image>' * 4 * len(image)}</img>" for image in tiles))
    for path in peer.files(messages, "video"):
        frames = [cut_tiles(frame, 1) for frame in peer.read_frames(path)]
        lines = (
            f"Frame {i + 1} sampled at {i / 2:.2f} seconds: <img>{'<image>' * 4}</img>\n" for i in range(len(frames))
        )
        text, tiles = text.replace("<video>", "This is a video:\n" + "".join(lines)), tiles + frames
    inputs = {"input_ids": torch.tensor([tokenizer.encode(text, add_special_tokens=False)])}
    if tiles:
        patches = torch.nn.functional.unfold(torch.cat(tiles), 16, stride=16).transpose(1, 2)
        inputs |= {"pixel_values": patches.flatten(0, 1), "image_grid_hw": torch.tensor([[4, 4]] * len(patches))}
    return inputs


def mtp_as_model(name):
    """transformers ignores the MTP head. Its layers are ordinary ones, so they are run as a model of their own."""
    language = CONFIGS[name].get("llm_config", CONFIGS[name])
    config = {key: value for key, value in language.items() if key != "layers_block_type"}
    config |= {"hybrid_override_pattern": "*E", "num_hidden_layers": 2}
    shapes, width = published_shapes(config), config["hidden_size"]
    names = {name: name.replace("backbone", "mtp") for name in shapes if ".layers." in name}
    names["backbone.norm_f.weight"] = "mtp.layers.1.final_layernorm.weight"
    joins = {"enorm": (width,), "hnorm": (width,), "eh_proj": (width, 2 * width)}
    own = {f"mtp.layers.0.{part}.weight": shape for part, shape in joins.items()}
    return config, names, own | {new: shapes[old] for old, new in names.items()}


@torch.no_grad()
def mtp_loss(name, model, tensors, folder):
    config, names, _ = mtp_as_model(name)
    family.write_side_files(folder, name, config)
    shared = {key: tensors[key] for key in ("backbone.embeddings.weight", "lm_head.weight")}
    head = peer.load(family.write_tensors(folder, shared | {old: tensors[new] for old, new in names.items()}))
    enorm, hnorm, join = (
        torch.tensor(tensors[f"mtp.layers.0.{part}.weight"]) for part in ("enorm", "hnorm", "eh_proj")
    )
    losses = []
    for id_ in SCORED[name]:
        token_ids = peer.encode(folder, CHATS[id_])["input_ids"]
        hidden = model.model(token_ids, use_cache=False).last_hidden_state[:, :-1]
        pairs = ((model.model.embeddings(token_ids[:, 1:]), enorm), (hidden, hnorm))
        x = torch.cat([torch.rms_norm(x, weight.shape, weight, 1e-5) for x, weight in pairs], -1) @ join.T
        logprobs = peer.next_token_logprobs(head(inputs_embeds=x, use_cache=False).logits[0], token_ids[0, 1:])
        losses.append(-logprobs[supervised(token_ids[0].tolist())[2:]])
    return torch.cat(losses).mean().item()


def sibling(name, folder):
    config, is_tiled = CONFIGS[name], name == "nano_v2_vl"
    if is_tiled:  # transformers' wrapper insists on a video embedder, which stays unused
        config = config | {
            "vision_config": config["vision_config"] | {"num_registers": 13, "video_temporal_patch_size": 2}
        }
    shapes = published_shapes(config)
    if config.get("llm_config", config).get("num_nextn_predict_layers"):
        shapes |= mtp_as_model(name)[2]
    tensors = family.seeded_tensors(name, shapes)
    family.write_side_files(folder, name, config)
    model = peer.load(family.write_tensors(folder, tensors))
    encode = encode_tiled if is_tiled else peer.encode
    saved_config, saved_tensors = saved(model)
    golden = {
        "shapes": {key: shape for key, shape in shapes.items() if not (is_tiled and "video_embedder" in key)},
        "resaved": {
            "config": saved_config,
            "dropped": sorted(set(tensors) - set(saved_tensors)),
            "added": {key: (str(v.dtype), v.tolist()) for key, v in saved_tensors.items() if key not in tensors},
        },
        "chats": {id_: peer.score(model, encode(folder, CHATS[id_])) for id_ in SCORED[name]},
    }
    if name == "nemotron_h":
        golden["greedy"] = greedy(model, encode(folder, CHATS["text-2000"][:-1], generation_prompt=True))
    if name == "super":
        golden["mtp_loss"] = mtp_loss(name, model, tensors, folder / "mtp")
    write_golden(name, golden)


if __name__ == "__main__":
    gradients()
    pruning()
    with tempfile.TemporaryDirectory() as scratch:
        for name in CONFIGS:
            sibling(name, Path(scratch, name))
