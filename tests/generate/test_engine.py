import contextlib
import dataclasses
import functools

import jax
import numpy as np
import pytest

from launch import generate as command
from omni_jax.api.generate import GenerateSettings, Generator, generate_replies
from omni_jax.data.collate import place
from omni_jax.errors import UserError
from omni_jax.generate import programs
from omni_jax.generate import prompt as prompt_stream
from omni_jax.generate.completion import Request
from omni_jax.generate.engine import Engine
from omni_jax.generate.sampling import Sampling
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example, Limits
from omni_jax.inputs.processor import Processor
from omni_jax.model.layers import Execution
from omni_jax.rl.trajectories import Trajectory, make_batch
from omni_jax.train.step import score_step
from omni_jax.weights.source import Source
from tests.support import (
    CHECKPOINT,
    REFERENCE,
    compiles,
    on_mesh,
    random_chats,
    read_jsonl,
    reference_examples,
    write_jsonl,
)

EXPECTED = {row["id"]: row for row in read_jsonl(REFERENCE / "expected.jsonl")}
GREEDY = Sampling(max_new_tokens=12, temperature=0)
PROMPTS = reference_examples("prompts")


@functools.cache
def loaded(folder=str(CHECKPOINT), mesh=(1, 1, 1)):
    with on_mesh(*mesh):
        source = Source.open(folder)
        return source.load(Execution()), Processor(source.folder, source.config)


def engine_for(folder=str(CHECKPOINT), mesh=(1, 1, 1), slots=12, chunk=64):
    model, processor = loaded(folder, mesh)
    with on_mesh(*mesh):
        return Engine(model, processor.tokenizer, slots=slots, context=384, prefill_chunk=chunk)


@contextlib.contextmanager
def counting(owner, name, monkeypatch):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or real(*arguments))
    yield calls


@pytest.mark.parametrize("chunk", [1, 7, 64, 4096])
@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow)])
def test_reference_prompts_give_the_expected_tokens_alone_and_together(mesh, chunk):
    engine, requests = engine_for(mesh=mesh, chunk=chunk), [Request(prompt, GREEDY) for prompt in PROMPTS.values()]
    together = list(engine.complete(requests))
    for request, done in zip(requests, together, strict=True):
        expected = EXPECTED[request.prompt.id]
        assert len(request.prompt) == expected["prompt_length"]
        assert done.token_ids[: len(expected["greedy"])] == expected["greedy"]
        (alone,) = engine.complete([request])
        assert alone.token_ids == done.token_ids
        np.testing.assert_allclose(alone.logprobs, done.logprobs, atol=1e-5)


@pytest.mark.slow
def test_slots_split_over_the_data_axis():
    for done in engine_for(mesh=(2, 1, 1), slots=4).complete(Request(prompt, GREEDY) for prompt in PROMPTS.values()):
        greedy = EXPECTED[done.request.prompt.id]["greedy"]
        assert done.token_ids[: len(greedy)] == greedy


def test_scoring_reproduces_the_sampler_even_after_a_sampled_placeholder():
    """Each prompt's last chunk is padded, slots are reused, and one reply follows a placeholder that is mere text."""
    image = PROMPTS["image-small"]
    stray = dataclasses.replace(
        image, token_ids=np.append(image.token_ids, np.int32(18)), loss_mask=np.append(image.loss_mask, False)
    )
    sampling = Sampling(max_new_tokens=20, temperature=0.7, top_p=0.9)
    done = list(engine_for(chunk=7).complete(Request(prompt, sampling, 2) for prompt in [*PROMPTS.values(), stray]))
    model, _ = loaded()
    rows = [[Trajectory.of_reply(one.request.prompt, one.token_ids, sampled=one.logprobs)] for one in done]
    batch = make_batch(rows, model.config)
    scored = score_step(model, place(batch, jax.sharding.get_mesh())).logprobs
    np.testing.assert_allclose(scored, batch.values["sampled"], atol=1e-4, rtol=0)


def test_each_item_is_encoded_once_and_samples_share_a_prefill(monkeypatch):
    engine, prompt = engine_for(chunk=7), PROMPTS["video-audio"]
    with (
        counting(prompt_stream.MediaEncoder, "_encode_group", monkeypatch) as groups,
        counting(programs, "prefill", monkeypatch) as passes,
    ):
        done = list(engine.complete([Request(prompt, Sampling(max_new_tokens=4), samples=30)]))
    assert [item for _, items in groups for item in items] == [span.item for span in prompt.spans]
    assert len(passes) == -(-len(prompt) // 7)
    assert [one.sample for one in done] == list(range(30))
    assert len({tuple(one.token_ids) for one in done}) == 30


def reply(prompt="text-short", **sampling):
    return next(engine_for().complete([Request(PROMPTS[prompt], Sampling(**{"max_new_tokens": 24} | sampling))]))


def test_a_seed_fixes_a_reply_whatever_runs_beside_it():
    others = [Request(prompt, Sampling(max_new_tokens=3 + n, seed=n)) for n, prompt in enumerate(PROMPTS.values())]
    *_, last = engine_for().complete([*others, Request(PROMPTS["text-short"], Sampling(max_new_tokens=24, seed=5))])
    assert last.token_ids == reply(seed=5).token_ids != reply(seed=6).token_ids


@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((2, 2, 1), marks=pytest.mark.rehearsal)])
def test_a_draining_batch_shrinks_and_its_replies_stay_the_same(mesh, monkeypatch):
    lengths = [2, 2, 30, 2, 2, 2, 2, 25, 2, 2, 6, 2]
    requests = [Request(p, Sampling(max_new_tokens=n)) for p, n in zip(PROMPTS.values(), lengths, strict=True)]
    engine = engine_for(mesh=mesh)
    with counting(programs, "decode", monkeypatch) as steps:
        shrunk = list(engine.complete(requests))
    assert [len(draw.active) for *_, draw in steps] == [12] * 2 + [3] * 28
    monkeypatch.setattr("omni_jax.generate.engine._is_draining", lambda running: False)
    for small, whole in zip(shrunk, engine.complete(requests), strict=True):
        assert small.token_ids == whole.token_ids
        np.testing.assert_allclose(small.logprobs, whole.logprobs, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((2, 2, 1), marks=pytest.mark.rehearsal)])
def test_short_prompts_share_passes_and_equal_each_alone(mesh, monkeypatch):
    """Lanes are reused, their context is shorter than the slots', and the last prompt's samples come in two waves."""
    model, processor = loaded(mesh=mesh)
    with on_mesh(*mesh):
        engine = Engine(model, processor.tokenizer, slots=24, context=640)
    requests = [Request(prompt, Sampling(4, seed=n)) for n, prompt in enumerate([*PROMPTS.values()] * 2)]
    requests[-1] = Request(PROMPTS["text-short"], Sampling(4), samples=3)
    with counting(programs, "prefill", monkeypatch) as passes:
        together = list(engine.complete(requests))
    assert len(passes) < len(requests) / 2
    alone = [done for request in requests for done in engine.complete([request])]
    for one, other in zip(together, alone, strict=True):
        assert one.token_ids == other.token_ids
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-5)


def test_stop_tokens_and_strings():
    free = reply()
    assert (free.finish_reason, len(free.token_ids)) == ("length", 24)
    end = free.token_ids.index(free.token_ids[9])
    stopped = reply(stop_token_ids=(free.token_ids[9],))
    assert (stopped.finish_reason, stopped.token_ids) == ("stop", free.token_ids[: end + 1])
    assert stopped.text == loaded()[1].decode(free.token_ids[:end])
    string = free.text[12:19]
    stopped = reply(stop=("never said", string))
    assert (stopped.finish_reason, stopped.text) == ("stop", free.text[: free.text.index(string)])


def test_the_reasoning_budget_closes_the_thought():
    free, limited = reply(), reply(reasoning_budget=5)
    assert 13 not in free.token_ids[:6]
    assert (limited.token_ids[:6], limited.forced) == ([*free.token_ids[:5], 13], [5])


def test_a_reply_ends_at_the_context_and_a_prompt_past_it_is_refused():
    def request(length):
        return Request(Example("long", np.full(length, 50, np.int32), np.zeros(length, bool)), GREEDY)

    (done,) = engine_for().complete([request(381)])
    assert (done.finish_reason, len(done.token_ids)) == ("length", 3)
    with pytest.raises(UserError, match=r"400 tokens.* 384"):
        list(engine_for().complete([request(400)]))


@pytest.mark.slow
def test_random_requests_compile_nothing_after_warm_up(small_model, tmp_path):
    engine, processor = engine_for(small_model, slots=16, chunk=512), loaded(small_model)[1]
    chats = [Chat.from_json(row | {"messages": row["messages"][:1]}, tmp_path) for row in random_chats(100, tmp_path)]
    prompts = [processor.prepare(chat, Limits(317), generation_prompt=True) for chat in chats]
    with compiles() as warming:
        engine.warm_up()
    with compiles() as later:
        done = list(
            engine.complete(Request(p, Sampling(1 + n % 5 * 6, n % 3 / 2, n % 4)) for n, p in enumerate(prompts))
        )
    assert warming and not later and len(done) == 100


def test_the_command_streams_what_it_would_write(small_model, tmp_path, capsys):
    flags = ["--model", small_model, "--prompt", "What <|im_end|>?", "--image", str(REFERENCE / "media/0.png")]
    flags += ["--max_new_tokens", "9", "--temperature", "1", "--stop", "never said"]
    command.main(flags)
    streamed = capsys.readouterr().out
    command.main([*flags, "--output", str(tmp_path / "reply.jsonl")])
    (row,) = read_jsonl(tmp_path / "reply.jsonl")
    assert streamed == row["text"] + "\n"
    assert list(row) == ["id", "text", "token_ids", "logprobs", "prompt_length", "finish_reason"]


def test_defaults_come_from_the_checkpoint_and_thinking_can_be_turned_off():
    generator = Generator(GenerateSettings(model=str(CHECKPOINT), thinking=False, top_k=5))
    sampling = generator.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, set(sampling.stop_token_ids)) == (
        0.6,
        0.95,
        5,
        {2, 11},
    )
    prompt = generator.prepare(Chat.from_json(read_jsonl(REFERENCE / "prompts.jsonl")[0], REFERENCE))
    assert prompt.token_ids[-2:].tolist() == [12, 13]


def test_a_prompt_that_cannot_fit_is_refused_with_both_numbers(tmp_path):
    data = write_jsonl(tmp_path / "prompts.jsonl", read_jsonl(REFERENCE / "prompts.jsonl")[:1])
    with pytest.raises(UserError, match=r"24 tokens.* 20"):
        generate_replies(GenerateSettings(model=str(CHECKPOINT), data=str(data), seq_len=20))
