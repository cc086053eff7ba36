"""Write how far transformers' bfloat16 is from its float32: `$PEER_PYTHON -m tests.goldens.generate_bfloat16`."""

from types import SimpleNamespace

import numpy as np
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

from tests.goldens import peer, rounding
from tests.goldens.generate import CHATS, CHECKPOINT, NOT_TRAINED, saved, supervised, write_golden


def scan(x, dt, b, c, dt_bias, a_log):
    """As the mixer calls it."""
    a = -torch.exp(a_log.float())
    return mamba2_chunk_scan(x, dt, a, b, c, rounding.SCAN_CHUNK, dt_bias=dt_bias, dt_softplus=True).to(x.dtype)


def attention(query, key, value):
    layer = SimpleNamespace(num_key_value_groups=query.shape[2] // key.shape[2], is_causal=True)
    return sdpa_attention_forward(layer, *(array.transpose(1, 2) for array in (query, key, value)), None)[0]


def matmul(rows, weight):
    """As the experts multiply."""
    return torch.cat(list(map(torch.nn.functional.linear, rows.split(rounding.GROUP_SIZES), weight)))


def op_errors(op, inputs):
    def results(dtype):
        leaves = {name: torch.tensor(value).to(dtype).requires_grad_() for name, value in inputs.items()}
        d_y = leaves.pop("d_y")
        (y := op(**leaves)).backward(d_y)
        tensors = {"y": y} | {name: leaf.grad for name, leaf in leaves.items()}
        return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}

    return rounding.errors_by_kind(results(torch.bfloat16), results(torch.float32))


def step(dtype, draw):
    """Each chat's gradient is added in float32, and the log-softmax is in float32, as in transformers' own loss."""
    model, logprobs = peer.load(CHECKPOINT, dtype), []
    for name, tensor in model.state_dict().items():
        if name.endswith("correction_bias"):
            tensor.copy_(torch.tensor(rounding.router_bias(len(tensor), draw)))
    for name, parameter in model.named_parameters():
        if not name.endswith(NOT_TRAINED):
            parameter.data.copy_(torch.tensor(rounding.redrawn(parameter.detach().float().numpy(), draw)))
    totals = {parameter: torch.zeros(parameter.shape) for parameter in model.parameters()}
    for messages in list(CHATS.values())[:12]:
        inputs = peer.encode(CHECKPOINT, messages)
        inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}
        token_ids, logits = inputs["input_ids"][0], model(**inputs, use_cache=False).logits[0]
        logprobs.append(peer.next_token_logprobs(logits.float(), token_ids)[supervised(token_ids.tolist())[1:]])
        gradients = torch.autograd.grad(-logprobs[-1].sum(), list(totals), materialize_grads=True)
        for total, gradient in zip(totals.values(), gradients, strict=True):
            total += gradient
    for parameter, total in totals.items():  # saved in their weights' place, gradients get the checkpoint's names
        parameter.data = total
    gradients = {name: value for name, value in saved(model.float())[1].items() if not name.endswith(NOT_TRAINED)}
    return gradients | {"logprobs": torch.cat(logprobs).detach().numpy()}


if __name__ == "__main__":
    steps = [(step(torch.bfloat16, draw), step(torch.float32, draw)) for draw in rounding.DRAWS]
    golden = {
        "scan": op_errors(scan, rounding.scan_inputs()),
        "long_memory": op_errors(scan, rounding.long_memory_inputs()),
        "attention": op_errors(attention, rounding.attention_inputs()),
        "float32_query": op_errors(attention, rounding.attention_inputs_with_a_float32_query()),
        "matmul": op_errors(matmul, rounding.matmul_inputs()),
        "step": [rounding.errors_by_kind(low, exact) for low, exact in steps],
        "float32_logprobs": [np.round(exact["logprobs"].astype(float), 4).tolist() for _, exact in steps],
    }
    write_golden("bfloat16", golden)
