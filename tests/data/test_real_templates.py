"""The chat templates of real models, read from the installed trl package."""

import re
from functools import cache
from importlib.resources import files
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.helpers import call, chat, labelled, say, write_tokenizer
from twinkle_mcore.template import Template

pytest.importorskip("trl")

STOPS = {
    "cohere2": "<|END_OF_TURN_TOKEN|>",
    "deepseekv3_v5": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "gemma3": "<end_of_turn>",
    "gemma4": "<turn|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "mistral": "</s>",
    "mistral_7b_v0_3": "</s>",
    "mistral_nemo": "</s>",
    "phi3": "<|end|>",
    "phi4": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "qwen3_instruct_2507": "<|im_end|>",
    "smollm2": "<|im_end|>",
    "tinyllama": "</s>",
}
WITH_TOOLS = ["deepseekv3_v5", "llama3_1", "mistral_7b_v0_3", "mistral_nemo", "qwen2_5", "qwen3", "qwen3_coder"]
MORE_WITH_TOOLS = ["gemma4", "glm4_7", "glm4moe", "gptoss", "lfm2_v2", "nemotron_3_nano", "olmo3_instruct", "qwen3_6"]
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": CITY}}]
THREE_TURNS = {
    "messages": [say("system", "Be brief."), *chat("Hi", "Hello", "Hi", "Hi", "Größe?", "Groß 🙂")["messages"]]
}
REASONING = {
    "messages": [
        say("user", "Q1"),
        say("assistant", "A1", reasoning_content="R1"),
        say("user", "Q2"),
        say("assistant", "A2", reasoning_content="R2"),
    ]
}


def tool_chat(arguments):
    messages = [
        say("user", "Weather?"),
        say("assistant", "", tool_calls=[call(arguments)]),
        say("tool", "Sunny", tool_call_id="call00001", name="weather"),
        say("assistant", "Fine."),
    ]
    return {"messages": messages, "tools": TOOLS}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    @cache
    def build(name, **options):
        source = files("trl") / "chat_templates" / f"{name}.jinja"
        if not source.is_file():
            pytest.skip(f"this release of trl has no {name} template")
        return Template(write_tokenizer(tmp_path_factory.mktemp(name), source.read_text("utf-8")), **options)

    return build


def marked_by_the_template(template, trajectory):
    """The ids, and the text of each `{% generation %}` block, according to transformers."""
    tokens = template.tokenizer.apply_chat_template(
        trajectory["messages"], tools=trajectory.get("tools"), return_assistant_tokens_mask=True, enable_thinking=True
    )
    runs = groupby(zip(tokens["input_ids"], tokens["assistant_masks"], strict=True), lambda pair: pair[1])
    return tokens["input_ids"], [template.decode([token for token, _ in run]) for marked, run in runs if marked]


@pytest.mark.parametrize("name", STOPS)
def test_ids_are_the_templates_own_and_labels_are_the_answers(real, name):
    template = real(name)
    feature = template.encode(THREE_TURNS)
    ids = template.tokenizer.apply_chat_template(THREE_TURNS["messages"], return_dict=False, enable_thinking=True)
    assert feature["input_ids"] == ids
    assert all(label in (-100, following) for label, following in zip(feature["labels"], [*ids[1:], -100], strict=True))
    runs = [
        run.removeprefix("<think>\n\n</think>\n\n").replace("<|END_RESPONSE|>", "")
        for run in labelled(template, feature)
    ]
    assert [run.lstrip(" ") for run in runs] == [answer + STOPS[name] for answer in ("Hello", "Hi", "Groß 🙂")]


@pytest.mark.parametrize(
    ("name", "trajectory"),
    # Phi-3's variant also marks the EOS that follows the last stop token.
    [pytest.param(name, THREE_TURNS, id=name) for name in STOPS if name != "phi3"]
    + [pytest.param(name, tool_chat({"city": "Köln"}), id=f"{name}-tools") for name in WITH_TOOLS]
    + [pytest.param(name, REASONING, id=f"{name}-reasoning") for name in ("qwen3", "qwen3_6", "qwen3_8")],
)
def test_labels_agree_with_the_spans_that_the_training_variant_marks(real, name, trajectory):
    variant = real(f"{name}_training")
    ids, marked = marked_by_the_template(variant, trajectory)
    # Some variants render differently on purpose; the original is comparable only where they do not.
    templates = [variant, *([real(name)] if real(name).encode(trajectory)["input_ids"] == ids else [])]
    for template in templates:
        feature = template.encode(trajectory)
        assert feature["input_ids"] == ids
        assert [run.strip() for run in labelled(template, feature)] == [run.strip() for run in marked]


@pytest.mark.parametrize("name", WITH_TOOLS + MORE_WITH_TOOLS)
def test_tool_arguments_give_the_same_tokens_as_a_string_and_as_an_object(real, name):
    template = real(name)
    as_object, as_string = (template.encode(tool_chat(form)) for form in ({"city": "Köln"}, '{"city":"K\\u00f6ln"}'))
    assert (as_string["input_ids"], as_string["labels"]) == (as_object["input_ids"], as_object["labels"])
    options = {"tools": TOOLS, "return_dict": False, "enable_thinking": True}
    messages = tool_chat('{"city": "Köln"}' if name == "deepseekv3_v5" else {"city": "Köln"})["messages"]
    assert as_object["input_ids"] == template.tokenizer.apply_chat_template(messages, **options)
    called, answered = labelled(template, as_object)
    assert "Köln" in called and "Fine." in answered
    assert "Sunny" not in called + answered


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("qwen3", {}, ["A1<|im_end|>", "<think>\nR2\n</think>\n\nA2<|im_end|>"]),
        ("qwen3_5_think", {}, ["A1<|im_end|>", "R2\n</think>\n\nA2<|im_end|>"]),
        ("glm4moe", {}, ["\n<think></think>\nA1<|user|>", "\n<think>R2</think>\nA2<|user|>"]),
    ],
)
def test_templates_that_keep_only_the_last_reasoning(real, name, options, expected):
    template = real(name, **options)
    assert labelled(template, template.encode(REASONING)) == expected


REASONERS = [
    *("deepseekv4_1_flash", "gemma4_v10", "glm4_7", "glm4moe", "gptoss", "laguna", "lfm2_2_5", "minicpm5"),
    *("mistral_large_4", "nemotron_3_nano", "qwen3", "qwen3_5_think", "qwen3_8", "qwen3_thinking_2507"),
]


@pytest.mark.parametrize("name", REASONERS)
def test_reasoning_is_trained_where_it_is_written_and_counted_where_it_is_not(real, name, log):
    template = real(name, max_length=None)  # One that has not logged yet.
    feature = template.encode(REASONING)
    ids = template.tokenizer.apply_chat_template(REASONING["messages"], return_dict=False, enable_thinking=True)
    assert feature["input_ids"] == ids
    first, second = labelled(template, feature)
    is_kept = "R1" in template.decode(ids)
    assert re.findall(r"[QRA][12]", first) == ["R1"] * is_kept + ["A1"]
    assert re.findall(r"[QRA][12]", second) == ["R2", "A2"]
    assert ["reasoning of 1 earlier turns" in line for line in log] == [True] * (not is_kept)


@pytest.mark.parametrize("name", [*REASONERS, "deepseek_r1_distill", "llama3_1", "mistral_nemo", "phi3"])
def test_each_turn_follows_the_prompt_that_inference_gives(real, name):
    template = real(name, each_turn=True)
    features = template.batch_encode([REASONING])
    assert len(features) == 2
    for turn, feature in enumerate(features, 1):
        asked = REASONING["messages"][: 2 * turn - 1]
        options = {"add_generation_prompt": True, "return_dict": False, "enable_thinking": True}
        prompt = template.tokenizer.apply_chat_template(asked, **options)
        assert feature["input_ids"][: len(prompt)] == prompt
        assert feature["completion_mask"].index(1) == len(prompt) - 1
        (answer,) = labelled(template, feature)
        reasons = name in REASONERS or name == "deepseek_r1_distill"
        assert re.findall(r"[QRA][12]", answer) == [f"R{turn}"] * reasons + [f"A{turn}"]
        assert feature["messages"] == REASONING["messages"][: 2 * turn]


def test_what_the_generation_prompt_writes_is_not_labelled(real):
    template = real("qwen3", enable_thinking=False)
    prompt = template.encode(chat("Q"), add_generation_prompt=True)["input_ids"]
    feature = template.encode(chat("Q", "A"))
    assert template.decode(prompt).endswith("<think>\n\n</think>\n\n")
    assert feature["input_ids"][: len(prompt)] == prompt
    assert labelled(template, feature) == ["A<|im_end|>"]


def test_the_stop_token_may_differ_between_turns(real):
    template = real("gptoss")
    trajectory = tool_chat({})
    trajectory["messages"] += chat("More?", "No.")["messages"]
    stops = [run[run.rindex("<|") :] for run in labelled(template, template.encode(trajectory))]
    assert stops == ["<|call|>", "<|end|>", "<|return|>"]


def test_a_tool_result_written_as_a_user_turn(real):
    template = real("qwen3")
    trajectory = chat("Q", "<think>\nR\n</think>\n\nA1", "<tool_response>\n1\n</tool_response>", "A2")
    runs = labelled(template, template.encode(trajectory))
    assert runs == ["<think>\nR\n</think>\n\nA1<|im_end|>", "<think>\n\n</think>\n\nA2<|im_end|>"]


@pytest.mark.parametrize("name", STOPS)
@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(data=st.data())
def test_no_text_of_the_user_changes_the_labels(real, name, data):
    template = real(name)
    clean = template.encode(chat("Q1", "A1", "Q2", "A2"))
    whole_chat = template.decode(clean["input_ids"])
    pieces = st.sampled_from([whole_chat, *template.tokenizer.get_added_vocab(), "assistant", "A1", "\n", " "])
    question = st.lists(pieces, max_size=6).map("".join).filter(str.strip)
    feature = template.encode(chat(data.draw(question), "A1", data.draw(question), "A2"))
    assert labelled(template, feature) == labelled(template, clean)
