import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from launch.command import parse
from omni_jax.api.check import RlCheckSettings, check
from omni_jax.api.rl import RlSettings
from omni_jax.errors import UserError
from omni_jax.rl import mathematics
from omni_jax.rl.rewards import checked_reward, exact_match, load_reward, multiple_choice, number
from tests.inputs.media import processor
from tests.support import CHECKPOINT, FIXTURES, read_jsonl, write_jsonl


def assert_rewards(reward, answer, right, wrong):
    assert [reply for reply in right + wrong if reward(reply, {"answer": answer})] == right


@pytest.mark.parametrize("case", read_jsonl(FIXTURES / "cases" / "rewards.jsonl"), ids=lambda case: case["reply"])
def test_replies_that_are_easily_misjudged(case):
    assert load_reward(case["reward"])(case["reply"], case) == case["right"]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Red", ["red.", "<think>blue?</think> RED ", r"So \boxed{red}", "**Red**"], ["dark red", "<think>red", ""]),
        (["red"], [r"\boxed{\text{Red}}"], ["['red']", r"\boxed{red"]),
        (r"\frac{1}{2}", [r"So \boxed{\frac{1}{2}}."], [r"\boxed{\frac{1}{3}}"]),
        ("a{b{c{d}}}", [r"\boxed{a{b{c{d}}}}"], ["d"]),
        (4.0, ["4", "4.0"], ["40"]),
        ("Two and two.\n#### 4", ["4"], ["Two and two."]),
    ],
)
def test_exact_match(answer, right, wrong):
    assert_rewards(exact_match, answer, right, wrong)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("B", ["B", "(b)", "I think it is B.", "A is wrong. The answer is B"], ["A", "B or C", "Because"]),
        ("(B)", ["B. Vitamin C", "Answer: b", r"\boxed{\text{(B)}}", "**Answer:** B"], ["A. x\nB. y", "It is not B."]),
        (
            "b",
            ["The answer is B, and I am sure.", r"As $F = m a$, B."],
            ["Answer: B, C", r"\boxed{B, C}", r"$\Delta B$"],
        ),
        (r"\boxed{B}", [r"\boxed{C}? No: the answer is option B"], [r"The answer is B. No, \boxed{C}", "B. x\nC. y"]),
        (0, ["A", "A. A dog", "A is right"], ["A dog barks", "A or B", "The answer is A or B", "The answer is a dog"]),
        ("I", ["Answer: I"], ["Answer: I do not know"]),
    ],
)
def test_multiple_choice(answer, right, wrong):
    assert_rewards(multiple_choice, answer, right, wrong)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (1200.5, ["1,200.50", "3 then 1200.5.", "2401/2", "1200½"], ["1200", "-1200.5", "none", "1200.5 or 3"]),
        ("-0.5", ["-.5", "x = -1/2", r"It is $-\dfrac12$."], ["0.5", "1-0.5"]),
        (4, ["It is √16.", "It is 2²", "**4**"], [r"It is \frac{3}{4}", "It is 2^4", r"It is $\sqrt{4}$", "It is 2⁴"]),
        (
            2,
            ["It is 2 cm^3.", "2 m²", r"\boxed{2\,\mathrm{m}^{2}}"],
            ["It is 5 cm^2.", "It is 5 m^{2}.", "It is H2O", "It is 2π", r"\boxed{2, 3}"],
        ),
        (42, ["The answer is 42, in 3 steps.", "The answer is 6 * 7 = 42 cats."], ["The answer is 42 or 43 cats."]),
        (-7, ["She is left with -$7 now.", "\u22127"], ["She has $7 and $3."]),
        (7, ["It was $5 and is now $7.", "A: 7", "7 °C"], ["It is \u20137", "<think>7", r"\boxed{7"]),
        (1_000_000, ["1e6", r"\boxed{10^6}", "It is 1 x 10^6", r"\boxed{1\,000\,000}"], ["1000001", r"\boxed{10^6+1}"]),
        (1e-7, [r"\boxed{10^{-7}}", "0.0000001"], ["0", r"\boxed{2 \times 10^{-7}}", "1e9999"]),
        ("1/3", ["0.3333333"], ["0.33", "1/0"]),
        ("50%", ["50", "0.5", r"\boxed{50\%}", "It is 50 percent."], ["5", "0.5%"]),
        (1.5, ["It takes 1 1/2 hours.", r"\boxed{1\frac{1}{2}}"], ["It takes 1/2 hour."]),
        (r"\frac{\sqrt{2}}{2}", [r"\boxed{\frac{1}{\sqrt2}}"], ["2"]),
        ("x^2 - 1", [r"So \boxed{(x-1)(x+1)}."], ["1", r"\boxed{x^2+1}"]),
        ("(1, 2)", [r"\boxed{\left(1,2\right)}"], ["2", r"\boxed{(2, 1)}"]),
    ],
)
def test_number(answer, right, wrong):
    assert_rewards(number, answer, right, wrong)


REPLIES = yaml.safe_load(Path(__file__).with_name("replies.yaml").read_text())


@pytest.mark.parametrize("case", REPLIES, ids=lambda case: f"{case['reward']} {case['answer']}")
def test_hedges_denials_bounds_and_parts_of_formulas_earn_nothing(case):
    assert_rewards(load_reward(case["reward"]), case["answer"], case["right"], case["wrong"])


def test_an_endless_sum_is_given_up_in_any_thread(monkeypatch):
    def reward(reply):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(number, reply, {"answer": 1024}).result()

    assert reward(r"\boxed{4^5}") == 1
    with monkeypatch.context() as patch:
        patch.setattr(mathematics, "TIME_LIMIT", 0.3)
        assert reward(r"\boxed{9^{9^{9^9}}}") == 0
    assert reward(r"\boxed{32^2}") == 1


@pytest.mark.parametrize(
    "piece", ["1", "1+", "{", r"\boxed{", "$", r"\(", "(1", " ", "Answer: ", "1,000", "A, ", "1 or "]
)
def test_a_reply_that_rambles_is_judged_quickly(piece, monkeypatch):
    monkeypatch.setattr(mathematics._WORKER, "equal", lambda *_: False)
    started = time.process_time()
    for reward, answer in ((number, 7), (multiple_choice, "B"), (exact_match, "red")):
        assert reward("So " + piece * 50_000, {"answer": answer}) == 0
    assert time.process_time() - started < 2


def needs_tests(reply, row):
    return len(row["tests"])


@pytest.mark.parametrize(
    ("reward", "good", "bad"),
    [
        ("number", [18, "$18", r"\frac{1}{2}"], [None, "Paris", "", [1, 2], r"\frac{1}{", True, "3 or 4", "1/0"]),
        ("multiple_choice", ["B", 2, "C. Cats"], [None, "Vitamin C", "1", -1, 26, "A or B", True]),
        ("exact_match", ["red", 0], [None, " ", {"a": 1}]),
    ],
)
def test_check_finds_every_answer_that_the_reward_cannot_read(tmp_path, reward, good, bad):
    rows = [{"messages": [{"role": "user", "content": "What?"}], "answer": answer} for answer in good + bad]
    data = str(write_jsonl(tmp_path / "prompts.jsonl", rows))
    settings = RlCheckSettings(model=str(CHECKPOINT), data=data, reward=reward)
    lines = [message.partition(":")[0] for message in check(settings).bad_rows]
    assert lines == [f"{data}, line {line + 1}" for line in range(len(good), len(rows))]
    with pytest.raises(UserError, match=f"(?s){len(bad)} bad rows.*--reward {reward}"):  # before `rl` takes a step
        settings.dataset(processor())


def test_check_tries_a_users_reward_on_every_row(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "What?"}]} | extra for extra in ({"tests": ["a"]}, {})]
    data = str(write_jsonl(tmp_path / "prompts.jsonl", rows))
    (message,) = check(RlCheckSettings(model=str(CHECKPOINT), data=data, reward=f"{__name__}:needs_tests")).bad_rows
    assert "line 2" in message and "KeyError('tests')" in message


def test_every_reward_that_is_named_is_kept(tmp_path):
    (config := tmp_path / "job.yaml").write_text("reward: number")
    assert parse(RlSettings, None, ["--reward", "a", "--reward", "b:c"]).reward_names == ("a", "b:c")
    assert parse(RlSettings, None, ["--config", str(config)]).reward_names == ("number",)


@pytest.mark.parametrize("value", ["1", None, math.nan, [1.0]])
def test_a_reward_that_is_no_number_names_its_sample(value):
    with pytest.raises(UserError, match=r"line 3.*not a finite number"):
        checked_reward(lambda reply, row: value, "reply", {}, "line 3")


@pytest.mark.parametrize("name", ["tests.support:nothing", "load_reward"])
def test_an_unknown_reward_is_refused(name):
    with pytest.raises(UserError, match="exact_match"):
        load_reward(name)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("5 km", ["5", "5km", "It is 5 kilometres.", "15 m, then 5 km"], ["5 m", "5 miles", r"\boxed{5 \text{ m}}"]),
        (r"\boxed{2.5\,\mathrm{h}}", ["2.5 hours", "It is 2.5."], ["2.5 minutes", r"\boxed{2.5} days"]),
        (5, ["5 m", "5 km"], ["6 m"]),
    ],
)
def test_a_number_in_another_unit_earns_nothing(answer, right, wrong):
    assert [number(reply, {"answer": answer}) for reply in right + wrong] == [1] * len(right) + [0] * len(wrong)


def test_only_the_unit_of_the_answer_itself_counts():
    assert_rewards(number, "9/3 = 3 days.\n#### 3", [r"At 3 miles a day, \boxed{3}", "3 miles"], ["9 days"])
    assert_rewards(number, "3 days", [r"At 3 miles a day, 9 miles take \boxed{3}"], ["In 3 days, he runs 3 miles."])
    right, wrong = [r"\boxed{5\text{ km}}, which takes 5 hours"], ["The answer is 5 m, not 5 km.", "5 Miles"]
    assert_rewards(number, "5 km", right, [*wrong, "It is 5 m, not 5 km."])


def test_a_conclusion_is_read_across_commas_and_lines():
    changed = [
        f"B. That is too small{words} C." for words in (". Therefore,", ". So,", ", so it is", ". Actually it is")
    ]
    assert_rewards(multiple_choice, "B", ["B. The others fail, so A and C do not fit."], changed)
    right = ["The parts add up to 7.", "The total comes up to 7", "The answer is 7.\nIt took 3 steps."]
    assert_rewards(number, 7, right, ["It holds up to 7.", "The answer is 7.\nOr maybe 8."])
