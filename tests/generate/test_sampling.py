import jax
import numpy as np
import pytest

from omni_jax.generate.sampling import NO_TOKEN, Draw, sample

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.3, 0.15], np.float32)
SLOTS = 2000


def drawn(temperature=1.0, top_k=0, top_p=1.0, forced=NO_TOKEN, reported_at=1.0):
    """With evenly spaced random numbers, frequencies are the probabilities."""
    settings = (True, temperature, top_k, top_p, np.linspace(0, 1, SLOTS), forced, reported_at)
    return jax.jit(sample)(np.tile(np.log(PROBABILITIES) + 3, (SLOTS, 1)), Draw(*(np.full(SLOTS, s) for s in settings)))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0.0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.75}, [0, 40, 0, 30, 15]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),  # 0.7 is over 80% of what top-k leaves
        ({"forced": 2}, [0, 0, 1, 0, 0]),
    ],
)
def test_tokens_follow_the_distribution_and_logprobs_the_model(settings, weights):
    tokens, logprobs = drawn(**settings)
    frequencies = np.bincount(tokens, minlength=5) / SLOTS
    np.testing.assert_allclose(frequencies, np.divide(weights, np.sum(weights)), atol=2 / SLOTS)
    np.testing.assert_array_equal(frequencies > 0, np.array(weights) > 0)
    np.testing.assert_allclose(logprobs, np.log(PROBABILITIES)[tokens], atol=1e-6)


def test_logprobs_can_be_reported_at_the_temperature():
    tokens, logprobs = drawn(temperature=0.5, top_k=2, reported_at=0.5)
    np.testing.assert_allclose(np.exp(logprobs), (PROBABILITIES**2 / (PROBABILITIES**2).sum())[tokens], rtol=1e-5)
