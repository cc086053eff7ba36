"""A host batch against the same batch sharded by its producer. Run as a module, it is one host of two."""

import sys

import jax
import numpy as np

from omni_jax import Chat, Policy, TrainSettings, Trajectory
from omni_jax.api.session import Hosts
from omni_jax.sharding import MeshShape
from tests.support import REFERENCE, read_jsonl


def weighted_loss(logprobs, batch):
    return {"loss": -(logprobs * batch.values["advantages"]).sum()}


def multimodal_batch(policy):
    prompts = {
        row["id"]: policy.prepare(Chat.from_json(row, REFERENCE)) for row in read_jsonl(REFERENCE / "prompts.jsonl")
    }
    rows = [["image-small", "audio", "text-short"], ["video-odd"]]
    # 4 is the small model's image placeholder: sampled, it is only a token.
    return policy.batch(
        [
            [Trajectory.of_reply(prompts[name], [70, 4, 71], advantages=[1, -2, len(name)]) for name in row]
            for row in rows
        ]
    )


def as_a_producer_would(policy, batch):
    def shard(array, sharding):
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(shard, batch, policy.shardings(batch))


def outcome(policy, batch):
    """Adam's first moment is the gradient, scaled. The policy is left as it was."""
    with policy.session.active():
        before = jax.tree.map(lambda array: array.copy(), policy.trainer.state)
        logprobs, figures = policy.logprobs(batch), policy.step(batch, 0.0)
        gradients = jax.device_get(jax.reshard(policy.trainer.state.moments.mu, jax.P()))
    policy.trainer.state = before
    own = {name: value for name, value in figures.items() if name.startswith(("loss", "margin"))}
    return {"logprobs": np.asarray(logprobs), **own, **gradients}


def policy_on(model, context, hosts=Hosts()):  # noqa: B008
    return Policy(TrainSettings(model=model, mesh=MeshShape(1, 1, context), hosts=hosts), weighted_loss)


if __name__ == "__main__":
    model, coordinator, index, result = sys.argv[1:]
    policy = policy_on(model, 4, Hosts(coordinator=coordinator, count=2, index=int(index)))
    batch = multimodal_batch(policy)
    presharded = outcome(policy, as_a_producer_would(policy, batch))
    np.testing.assert_equal(presharded, outcome(policy, batch))
    np.savez(result, **presharded)
