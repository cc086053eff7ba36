"""Jobs for the interpreter that has torch. Each reads its arguments from a JSON file, and writes its result over it."""

import json
import sys
import warnings
from pathlib import Path

import peft
import soundfile
import torch
import transformers

from tests.goldens import peer
from tests.goldens.family import read_chats


def _scores(model, folder, ids):
    return {id_: peer.score(model, peer.encode(folder, read_chats()[id_])) for id_ in ids}


def score_checkpoint(folder, ids):
    return _scores(peer.load(folder), folder, ids)


def score_adapter(folder, ids):
    base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        model = peft.PeftModel.from_pretrained(peer.load(base), folder)
    assert peft.get_peft_model_state_dict(model).keys() == peft.load_peft_weights(folder).keys()
    return _scores(model.eval(), base, ids)


def make_adapter(base, folder, settings, ids):
    torch.manual_seed(0)
    model = peft.get_peft_model(peer.load(base), peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    return _scores(model.eval(), base, ids)


@torch.no_grad()
def transcribe(folder, audio):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.ParakeetForCTC.from_pretrained(folder, dtype=torch.float32).eval()
    inputs = processor(soundfile.read(audio, dtype="float32")[0], sampling_rate=16000, return_tensors="pt")
    best = model(**inputs).logits[0].log_softmax(-1).max(-1)
    text = processor.batch_decode(best.indices[None], skip_special_tokens=True)[0]
    return {"token_ids": best.indices.tolist(), "logprobs": best.values.tolist(), "text": text}


if __name__ == "__main__":
    file = Path(sys.argv[1])
    jobs = json.loads(file.read_text())
    file.write_text(json.dumps({key: globals()[name](*arguments) for key, (name, *arguments) in jobs.items()}))
