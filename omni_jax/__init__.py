"""Nemotron 3 Nano Omni in JAX. Names load on first use, so importing this costs nothing."""

import importlib
from typing import Any

_NAMES = {
    "api.check": ("check", "CheckSettings", "count_tokens"),
    "api.export": ("export", "ExportSettings"),
    "api.generate": ("generate_replies", "write_replies", "GenerateSettings", "Generator"),
    "api.plan": ("plan_job", "PlanSettings"),
    "api.policy": ("Policy",),
    "api.rl": ("reinforce", "RlSettings"),
    "api.score": ("score", "write_scores", "ScoreSettings"),
    "api.session": ("Hosts",),
    "api.train": ("fine_tune", "TrainSettings"),
    "batch": ("Batch", "Bucket"),
    "errors": ("UserError",),
    "generate.completion": ("Request",),
    "generate.sampling": ("Sampling",),
    "inputs.chat": ("Chat",),
    "inputs.example": ("Example",),
    "rl.grpo": ("Grpo",),
    "rl.trajectories": ("Trajectory",),
    "sharding": ("MeshShape",),
    "train.optimizer": ("Optimizer",),
    "weights.lora": ("Lora",),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
