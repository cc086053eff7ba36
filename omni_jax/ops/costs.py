"""Notes for `plan` on what a program's text does not tell. They are scope names, so they change no computation.

| note              | around                                   | what it gives                                       |
|-------------------|------------------------------------------|-----------------------------------------------------|
| `turns`           | a loop whose length depends on the data  | the turns to expect                                 |
| `expert_rows`     | grouped matmuls                          | the rows that are in use at even routing            |
| `attention_flops` | attention                                | one device's arithmetic in one product, such as QK  |
"""

import re
from contextlib import AbstractContextManager

import jax
from jaxtyping import Array, Float

from omni_jax.sharding import AXES, axis_size


def noting(**notes: float) -> AbstractContextManager[None]:
    return jax.named_scope("/".join(f"{name}={round(value)}" for name, value in notes.items()))


def attention_cost(query: Float[Array, "rows time heads size"], keys_seen: float) -> AbstractContextManager[None]:
    """`keys_seen` is by the average query, if every segment is as long as it can be."""
    return noting(attention_flops=2 * query.size * keys_seen / axis_size(AXES))


def noted(name: str, scope: str) -> int | None:
    """The innermost note of this name in an instruction's scope."""
    found = re.findall(rf"\b{name}=(\d+)", scope)
    return int(found[-1]) if found else None
