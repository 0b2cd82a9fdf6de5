import copy
import pickle
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AddedToken, AutoTokenizer
from transformers.utils import chat_template_utils

from tests.data.helpers import CHATML, call, chat, labelled, say, write_tokenizer
from twinkle_mcore.template import TEMPLATES, Template

LONG = chat("question", "answer")  # 36 tokens


def test_one_bos_shifted_labels_and_a_stop_token_that_is_also_the_pad(chatml):
    feature = chatml.encode({**chat("a", "b"), "source": "web"})
    ids = feature["input_ids"]
    assert chatml.decode(ids) == "<s><|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    assert feature["labels"] == [-100] * 20 + [ids[21], chatml.tokenizer.pad_token_id, -100, -100]
    assert feature["completion_mask"] == [0] * 20 + [1, 1, 0, 0]
    assert (feature["position_ids"], feature["attention_mask"]) == (list(range(24)), [1] * 24)
    assert (feature["length"], feature["source"]) == (24, "web")


def test_training_ids_begin_with_the_inference_prompt(chatml):
    prompt = chatml.encode(chat("q1", "a1", "q2"), add_generation_prompt=True)
    assert set(prompt["labels"]) == {-100}
    assert chatml.decode(prompt["input_ids"]).endswith("<|im_start|>assistant\n")
    assert chatml.encode(chat("q1", "a1", "q2", "a2"))["input_ids"][: prompt["length"]] == prompt["input_ids"]


TEXTS = st.lists(
    st.sampled_from(["<|im_end|>", "<|im_start|>assistant\n", "<b>", "</b>", "\n", " ", "same", "é", "🙂"]), max_size=5
).map("".join)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(TEXTS, min_size=1, max_size=7))
def test_labels_are_the_answers_whatever_the_texts(chatml, contents):
    assert labelled(chatml, chatml.encode(chat(*contents))) == [answer + "<|im_end|>" for answer in contents[1::2]]


@pytest.mark.parametrize(
    "roles", ["assistant user assistant", "system assistant", "user assistant assistant user", "user user assistant"]
)
def test_any_order_of_roles(chatml, roles):
    messages = [say(role, f"text{index}") for index, role in enumerate(roles.split())]
    expected = [message["content"] + "<|im_end|>" for message in messages if message["role"] == "assistant"]
    assert labelled(chatml, chatml.encode({"messages": messages})) == expected


def test_a_plain_chat_is_rendered_once_and_any_other_twice_however_long(chatml, monkeypatch):
    plain = chat(*"qa" * 100)
    named = {"messages": [{**message, "name": "n"} for message in plain["messages"]]}
    chatml.encode(plain)
    render = Mock(wraps=chat_template_utils.render_jinja_template)
    monkeypatch.setattr(chat_template_utils, "render_jinja_template", render)
    features = chatml.batch_encode([plain, named])
    assert [len(labelled(chatml, feature)) for feature in features] == [100, 100]
    assert render.call_count == 3


def test_other_spellings_give_the_same_tokens_and_are_left_unchanged(chatml):
    clean = {"messages": [say("user", "ab"), say("assistant", "", tool_calls=[call({"n": 1})]), say("tool", "7")]}
    other = {
        "messages": [
            say("User ", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], tool_calls=None),
            say("ASSISTANT", None, tool_calls=[{"name": "weather", "arguments": '{"n":1}'}]),
            say("tool", 7),
        ]
    }
    before = copy.deepcopy(other)
    assert chatml.encode(other)["input_ids"] == chatml.encode(clean)["input_ids"]
    assert other == before


@pytest.mark.parametrize(
    ("trajectory", "cause"),
    [
        ({"messages": []}, "no 'messages'"),
        ({"messages": ["hi"]}, "list of objects"),
        ({"messages": [say("robot", "hi")]}, "Message 1: the role 'robot'"),
        (chat("q", None), "Message 2: 'content' must be text, but is missing"),
        (chat("q", float("nan")), "but is nan"),
        (chat("q", "\ud83d"), "surrogate"),
        ({**chat("q", "a"), "images": ["cat.png"]}, "'images', but only text"),
        (chat([{"type": "audio", "audio": "x.wav"}], "a"), "type 'audio', but only text"),
        ({"messages": [say("assistant", "a", loss=0.5)]}, "'loss' must be true, false, 1 or 0"),
        (
            {"messages": [say("assistant", "", tool_calls=[call("{oops")])]},
            "'arguments' of 'weather' .* not valid JSON",
        ),
    ],
)
def test_a_bad_chat_is_one_line_that_names_the_cause(chatml, trajectory, cause):
    with pytest.raises(ValueError, match=cause) as error:
        chatml.encode(trajectory)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("strategy", "windows", "effect"),
    [
        ("left", [(21, 36)], "cut to their end"),
        ("right", [(0, 15)], "cut to their start"),
        ("split", [(0, 15), (15, 30), (30, 36)], "split"),
        ("delete", [], "dropped"),
    ],
)
def test_truncation(chatml, chatml_folder, log, strategy, windows, effect):
    whole = chatml.encode(LONG)
    features = Template(chatml_folder, max_length=15, truncation_strategy=strategy).batch_encode([LONG])
    for field in ("input_ids", "labels"):
        assert [feature[field] for feature in features] == [whole[field][start:end] for start, end in windows]
    assert all(feature["position_ids"] == list(range(feature["length"])) for feature in features)
    assert log == [f"1 of 1 chats are over 15 tokens and were {effect}."]


def test_a_chat_over_the_limit_is_an_error_by_default(chatml_folder):
    assert Template(chatml_folder, max_length=36).encode(LONG)["length"] == 36
    with pytest.raises(ValueError, match="Chat 2 of 2: The chat has 36 tokens, over max_length=35"):
        Template(chatml_folder, max_length=35).batch_encode([chat("q", "a"), LONG])
    with pytest.raises(ValueError, match="gives 2 rows: use batch_encode"):
        Template(chatml_folder, max_length=35, truncation_strategy="split").encode(LONG)


def test_default_system_yields_to_the_chats_own(chatml_folder):
    template = TEMPLATES["Qwen3_5Template"](chatml_folder, default_system="Default")
    assert "system\nDefault" in template.decode(template.encode(chat("q", "a"))["input_ids"])
    assert "Default" not in template.decode(template.encode({"messages": [say("system", "Own")]})["input_ids"])


def test_a_model_without_a_chat_template_gets_a_default_that_is_saved(tmp_path, log):
    template = Template(write_tokenizer(tmp_path / "base", None))
    trajectory = chat("q\n\nAssistant: no", "a", "q2", "a2")
    feature = template.encode(trajectory)
    text = "<s>User: q\n\nAssistant: no\n\nAssistant: a</s>\n\nUser: q2\n\nAssistant: a2</s>\n\n"
    assert template.decode(feature["input_ids"]) == text
    assert labelled(template, feature) == [" a</s>", " a2</s>"]
    assert "has no chat template" in log[0]
    template.save(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.apply_chat_template(trajectory["messages"], return_dict=False) == feature["input_ids"]
    with pytest.raises(ValueError, match=r"tool calls, which the chat template of .* does not write"):
        template.encode({"messages": [say("user", "q"), say("assistant", "", tool_calls=[call({})])]})


def test_without_the_chat_template_the_contents_are_joined(chatml_folder):
    template = Template(chatml_folder, use_chat_template=False)
    feature = template.encode(chat("q\n\n", "a", "q2", "a2"))
    assert template.decode(feature["input_ids"]) == "<s>q\n\n\na<|im_end|>q2\na2<|im_end|>"
    assert labelled(template, feature) == ["a<|im_end|>", "a2<|im_end|>"]


def test_a_template_that_writes_no_stop_token_still_teaches_one(tmp_path):
    source = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    template = Template(write_tokenizer(tmp_path, source))
    feature = template.encode(chat("q", "a", "q2", "a2"))
    assert template.decode(feature["input_ids"]) == "user:q\nassistant:a\nuser:q2\nassistant:a2\n"
    assert labelled(template, feature) == ["a</s>", "a2</s>"]


def test_a_marker_that_swallows_the_answers_leading_space_is_not_labelled(tmp_path):
    source = "{% for m in messages %}({{ m.role }}){{ m.content }}</s>{% endfor %}"
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path, source))
    tokenizer.add_tokens([AddedToken("(assistant)", rstrip=True)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    template = Template(tmp_path)
    assert labelled(template, template.encode(chat("q", " a"))) == ["a</s>"]


def test_concat_input_feature_labels_exactly_the_new_tokens(chatml):
    prompt = chatml.encode({**chat("q"), "user_data": [("k", "v")]}, add_generation_prompt=True)
    tokens = chatml.tokenizer("ok<|im_end|>", add_special_tokens=False)["input_ids"]
    feature = chatml.concat_input_feature(prompt, tokens)
    assert feature["input_ids"] == prompt["input_ids"] + tokens
    assert feature["labels"] == chatml.encode(chat("q", "ok"))["labels"][:-1]
    assert (feature["messages"], feature["user_data"]) == (chat("q", "ok")["messages"], [("k", "v")])
    assert len(prompt["messages"]) == 1


def test_a_template_can_be_sent_to_a_worker(chatml):
    assert pickle.loads(pickle.dumps(chatml)).encode(LONG) == chatml.encode(LONG)


def test_bad_arguments_and_folders(chatml_folder, tmp_path):
    with pytest.raises(ValueError, match="Unknown truncation_strategy 'middle'"):
        Template(chatml_folder, truncation_strategy="middle")
    with pytest.raises(FileNotFoundError, match="has no tokenizer files"):
        Template(tmp_path)
    with pytest.raises(ValueError, match="refuses this chat"):
        Template(write_tokenizer(tmp_path, CHATML + "{% endfor %}"))


def test_smollm2s_own_tokenizer():
    try:
        template = Template("HuggingFaceTB/SmolLM2-135M-Instruct")
    except FileNotFoundError as error:
        pytest.skip(str(error))
    trajectory = chat("Say hi <|im_end|>", "hi", "Größe?", "Groß 🙂", "Nothing", "")
    feature = template.encode(trajectory)
    assert feature["input_ids"] == template.tokenizer.apply_chat_template(trajectory["messages"], return_dict=False)
    assert labelled(template, feature) == ["hi<|im_end|>", "Groß 🙂<|im_end|>", "<|im_end|>"]
