"""torch's process. Each case runs at every setting that could be its fastest.

The most important cases come first, and the settings that are slow to start come last.
"""

import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.accelerator.protocol import (
    LEARNING_RATE,
    LORA_RANK,
    ROUTER_BIAS,
    Case,
    Job,
    Tiled,
    median_seconds,
    sample_places,
    with_layers,
)

type Tensors = dict[str, torch.Tensor]
type Work = Callable[[], Tensors]


def _triton_scan() -> Callable[..., torch.Tensor] | None:
    """mamba_ssm's `__init__` wants its compiled extension, which the Triton kernels do without."""
    if not torch.cuda.is_available() or not (spec := importlib.util.find_spec("mamba_ssm")):
        return None
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    except ImportError as error:
        print(f"mamba_ssm does not import: {error}", file=sys.stderr)
        return None


def _with_gradients(forward: Callable[[], torch.Tensor], leaves: Tensors, d_y: torch.Tensor, name: str = "y") -> Work:
    leaves = {
        key: leaf.requires_grad_() for key, leaf in leaves.items() if leaf.is_floating_point() and leaf is not d_y
    }

    def work() -> Tensors:
        y = forward()
        return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), d_y), strict=True)) | {name: y.detach()}

    return work


def _with_adapters(model: torch.nn.Module) -> torch.nn.Module:
    """On the layers that we adapt, but for Mamba's out_proj, which PEFT refuses."""
    import peft  # only this row needs it

    settings = peft.LoraConfig(
        r=LORA_RANK,
        lora_alpha=2 * LORA_RANK,
        target_modules=r".*\.(in|q|k|v|o|shared_experts\.up|shared_experts\.down)_proj",
        target_parameters=["mixer.experts.up_proj", "mixer.experts.down_proj"],
    )
    return peft.get_peft_model(model, settings, autocast_adapter_dtype=False)


def _kernel_seconds(work: Work, calls: int = 10) -> float:
    """mamba_ssm's many launches can take longer than its kernels, which a whole step would hide."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in kernels) / 1e6 / calls


class Peer:
    def __init__(self, job: Job) -> None:
        self.job, self.device, self.triton_scan = job, "cpu" if job.small else "cuda", _triton_scan()
        from transformers.models.nemotron_h import modeling_nemotron_h  # looks for mamba_ssm as it is imported

        self.modeling = modeling_nemotron_h
        self._configure(None)

    def _configure(self, pattern: str | None) -> None:
        self.config = self.modeling.NemotronHConfig.from_dict(with_layers(self.job.config, pattern))
        self.config._attn_implementation, self.config._experts_implementation = "sdpa", "grouped_mm"

    def _tensor(self, tiled: Tiled) -> torch.Tensor:
        values, size = torch.tensor(tiled.values).to(self.device, getattr(torch, tiled.dtype)), math.prod(tiled.shape)
        return values.repeat(-(-size // len(values)))[:size].view(tiled.shape).detach()

    def _filled(self, kind: type[torch.nn.Module], weights: Tensors) -> torch.nn.Module:
        with torch.device("meta"):
            module = kind(self.config)
        module.load_state_dict({name: weights[name] for name in module.state_dict()}, assign=True)
        return module.eval()

    def scan(self, inputs: Tensors, chunk_size: int) -> Work:
        ids = inputs["segment_ids"]
        options = {"seq_idx": ids - 1} if ids.max() > 1 else {}
        if not self.triton_scan and (options or not self.job.small):
            raise ImportError("mamba_ssm needs a GPU, and its sources on the peer's path")
        scan = self.triton_scan or self.modeling.mamba2_chunk_scan
        arguments = [inputs[name] for name in ("x", "dt", "a", "b", "c")]
        return _with_gradients(lambda: scan(*arguments, chunk_size, **options), inputs, inputs["d_y"])

    def experts(self, inputs: Tensors, wrap: Callable = lambda module: module) -> Work:
        module = self._filled(self.modeling.NemotronHExperts, {"up_proj": inputs["up"], "down_proj": inputs["down"]})
        leaves, run = inputs | {"up": module.up_proj, "down": module.down_proj}, wrap(module)
        x, chosen, gates = inputs["x"], inputs["chosen"].long(), inputs["gates"]
        return _with_gradients(lambda: run(x[0], chosen[0], gates[0])[None], leaves, inputs["d_y"])

    def unit(self, inputs: Tensors, wrap: Callable = lambda module: module) -> Work:
        model, ids = self._filled(self.modeling.NemotronHForCausalLM, inputs), inputs["token_ids"].long()
        run = wrap(model.train(self._fused))  # training takes the fused Mamba kernel, which fails without both packages
        weights, one = dict(model.named_parameters()), torch.ones(1, device=self.device)
        return _with_gradients(lambda: run(ids, labels=ids, use_cache=False).loss[None], weights, one, "loss")

    def step(self, inputs: Tensors, wrap: Callable = lambda module: module, lora: bool = False) -> Work:
        """Its weights and moments are in bfloat16, which is less work than our float32."""
        model, ids = self._filled(self.modeling.NemotronHForCausalLM, inputs), inputs["token_ids"].long()
        model = (_with_adapters(model) if lora else model).train(self._fused)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        run, optimizer = wrap(model), torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

        def work() -> Tensors:
            loss = run(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            results = {"over_chance": loss.detach()[None] - math.log(self.config.vocab_size)}
            return results if lora else results | {"grad_norm": norm[None]}

        return work

    def decode(self, inputs: Tensors) -> Work:
        model, ids = self._filled(self.modeling.NemotronHForCausalLM, inputs), inputs["token_ids"].long()
        with torch.no_grad():
            logprobs = model(ids, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        return lambda: {"over_chance": logprobs + math.log(self.config.vocab_size)}

    @property
    def _fused(self) -> bool:
        return bool(self.triton_scan and importlib.util.find_spec("causal_conv1d"))

    def settings(self) -> Iterator[tuple[str, str, Callable[[Tensors], Work]]]:
        chunk = self.config.chunk_size
        mamba = "fused mamba_ssm" if self._fused else "mamba_ssm's scan" if self.triton_scan else "no mamba_ssm"
        yield "step", f"transformers, {mamba}, fused AdamW in bfloat16", self.step
        yield "lora", f"transformers and PEFT, {mamba}", partial(self.step, lora=True)
        yield "experts", "torch grouped_mm", self.experts
        scan_name = f"mamba_ssm, chunks of {chunk}" if self.triton_scan else "transformers' plain scan"
        yield "scan", scan_name, partial(self.scan, chunk_size=chunk)
        yield "unit", f"transformers, {mamba}", self.unit
        yield "decode", "transformers' forward pass", self.decode
        if not self.job.small:
            compiled = partial(self.step, wrap=torch.compile)
            yield "step", f"transformers, {mamba}, fused AdamW in bfloat16, compiled", compiled
            yield "experts", "torch grouped_mm, compiled", partial(self.experts, wrap=torch.compile)
            yield "unit", f"transformers, {mamba}, compiled", partial(self.unit, wrap=torch.compile)
        if self.triton_scan:
            yield "scan", f"mamba_ssm, chunks of {2 * chunk}", partial(self.scan, chunk_size=2 * chunk)

    def measure(self, case: Case, setting: str, start: Callable[[Tensors], Work]) -> None:
        with self.job.recording("peer", case.name, setting) as record:
            self._configure(case.pattern)
            inputs = {name: self._tensor(tiled) for name, tiled in case.inputs.items()}
            work = start(inputs)
            record["values"] = {name: out[sample_places(out.shape)].float().tolist() for name, out in work().items()}
            for name in (name for name in inputs if name.endswith(ROUTER_BIAS)):
                inputs[name].zero_()
            if case.kind in ("step", "lora", "experts", "unit") or (case.kind == "scan" and self.triton_scan):
                record["seconds"] = median_seconds(work, lambda _: getattr(torch, self.device).synchronize())
                if case.kind == "scan":
                    record["seconds"] = _kernel_seconds(work) or record["seconds"]


if __name__ == "__main__":
    job = Job.given()
    if not job.small and not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    peer = Peer(job)
    for kind, setting, start in peer.settings():
        for case in (case for case in job.cases if case.kind == kind):
            peer.measure(case, setting, start)
