import json

import pytest

from tests.data.helpers import chat, encoded, labelled, say
from twinkle_mcore.dataloader import DataLoader
from twinkle_mcore.dataset import Dataset, DatasetMeta

TWO_TURNS = chat("q1", "a1", "q2", "a2")
PICTURE = {"type": "image_url", "image_url": {"url": "cat.png"}}


def shared(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def tokens(feature):
    return feature["input_ids"], feature["labels"]


@pytest.mark.parametrize(
    "row",
    [
        shared(("human", "q1"), ("gpt", "a1"), ("Human", "q2"), ("GPT", "a2")),
        {"conversation": [{"human": "q1", "assistant": "a1"}, {"human": "q2", "assistant": "a2"}]},
        {"Messages": [{"Role": m["role"].upper(), "Content": m["content"]} for m in TWO_TURNS["messages"]]},
        {"history": [["q1", "a1"]], "query": "q2", "response": "a2"},
        {"history": '[["q1", "a1"]]', "instruction": "q2", "output": "a2", "system": "", "text": "all in one"},
        {"history": [["q1", "a1"]], "prompt": [{"type": "text", "text": "q2"}], "completion": "a2"},
        {**TWO_TURNS, "images": [], "image": None, "videos": "", "rejected_response": None},
    ],
)
def test_other_tools_chats_give_the_same_tokens(chatml, row):
    assert tokens(encoded(chatml, row)[0]) == tokens(chatml.encode(TWO_TURNS))


def test_a_call_that_is_a_turn_of_its_own(chatml):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    row = shared(("human", "q"), ("function_call", json.dumps(function)), ("observation", "cold"), ("gpt", "a"))
    messages = [say("user", "q"), say("assistant", "", tool_calls=[function]), say("tool", "cold")]
    assert tokens(encoded(chatml, row)[0]) == tokens(chatml.encode({"messages": [*messages, say("assistant", "a")]}))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [say("user", "q1"), say("assistant", "a1", **switch), *TWO_TURNS["messages"][2:]]}
        for switch in ({"loss": False}, {"weight": 0}, {"loss": "False"})
    ]
    + [{"prompt": TWO_TURNS["messages"][:3], "completion": TWO_TURNS["messages"][3:]}],
)
def test_an_answer_may_be_only_context(chatml, row):
    feature = encoded(chatml, row)[0]
    assert feature["input_ids"] == chatml.encode(TWO_TURNS)["input_ids"]
    assert labelled(chatml, feature) == ["a2<|im_end|>"]


def test_plain_text_is_labelled_whole_between_one_bos_and_one_eos(chatml):
    for row in encoded(chatml, {"text": "Once"}, {"Text": "<s>Once<|im_end|>"}):
        assert chatml.decode(row["input_ids"]) == "<s>Once<|im_end|>"
        assert row["labels"] == [*row["input_ids"][1:], -100]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TWO_TURNS["messages"][:3], "chosen": "a2", "rejected": "no"},
        {"chosen": TWO_TURNS["messages"], "rejected": chat("q1", "a1", "q2", "no")["messages"]},
        {**TWO_TURNS, "rejected_response": "no"},
        {"history": [["q1", "a1"]], "query": "q2", "response": "a2", "rejected_response": "no"},
    ],
)
def test_a_pair_is_two_samples_that_are_scored_where_they_differ(chatml, log, row):
    (batch,) = DataLoader(encoded(chatml, row, row), batch_size=2)
    sides = [chatml.encode(chat("q1", "a1", "q2", answer))["input_ids"] for answer in ("a2", "no")]
    assert [sample["input_ids"] for sample in batch] == sides * 2
    assert [labelled(chatml, sample) for sample in batch] == [["a2<|im_end|>"], ["no<|im_end|>"]] * 2
    assert encoded(chatml, row, keep_rejected=False)[0]["input_ids"] == sides[0]
    assert log[-1] == "1 rows are preference pairs; only their chosen answers are used."
    with pytest.raises(ValueError, match="1 preference pairs and 1 other rows"):
        encoded(chatml, row, TWO_TURNS)


@pytest.mark.parametrize("add_generation_prompt", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {**TWO_TURNS, "images": ["cat.png"]},
        {**shared(("human", "<image>\nq"), ("gpt", "a")), "image": "cat.png"},
        {"question": "q", "answer": "a", "Image": {"bytes": b"PNG", "path": None}},
        {"text": "A cat.", "image_url": "cat.png"},
        {"caption": "A cat.", "video": "cat.mp4"},
        {"prompt": "q", "chosen": "a", "rejected": "b", "audios": ["purr.wav"]},
        {"prompt": [PICTURE], "completion": "a"},
        {"conversation": [{"human": "q", "assistant": "a", "image": "cat.png"}]},
        {"messages": [say("user", "q", images=["cat.png"]), say("assistant", "a")]},
        {"messages": [say("user", "q"), say("tool", [PICTURE, {"type": "table"}]), say("assistant", "a")]},
        chat([{"type": "text", "text": "q"}, PICTURE], "a"),
        chat([{"text": "q"}, {"image": "cat.png"}], "a"),
        chat("q", [{"type": "image"}]),
    ],
)
def test_a_picture_anywhere_is_refused(chatml, row, add_generation_prompt):
    with pytest.raises(ValueError, match=r"^data, row 2: .*(?i:image|video|audio).*only text is supported"):
        encoded(chatml, TWO_TURNS, row, add_generation_prompt=add_generation_prompt)


def test_other_columns_are_renamed(chatml):
    dataset = Dataset(DatasetMeta(data=[{"Problem": "q", "solution": "a", "answer": "4"}]))
    with pytest.raises(ValueError, match="no column 'task' to rename"):
        dataset.rename_columns({"task": "question"})
    dataset.rename_columns({"problem": "question", "solution": "answer"})
    assert list(dataset) == [{"question": "q", "answer": "a"}]


def test_bad_rows_may_be_skipped_with_a_count(chatml, log):
    assert len(encoded(chatml, TWO_TURNS, {"question": "q"}, {}, skip_bad_rows=True)) == 1
    assert log == [
        "Dropped 2 of 3 rows that cannot be encoded. The first is data, row 2: The row has 'question' but no 'answer'."
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.CSV", "\ufeffQuestion,Answer\r\n\r\n007,NA\r\nnull,1.0\r\nTrue,\r\n"),
        ("a.tsv", "question\tanswer\n007\tNA\nnull\t1.0\nTrue\t\n"),
    ],
)
def test_cells_that_look_like_other_types_are_trained_as_written(tmp_path, chatml, log, name, text):
    (tmp_path / name).write_bytes(text.encode())
    dataset = Dataset(DatasetMeta(tmp_path / name))
    dataset.set_template(chatml)
    dataset.encode()
    assert log == ["1 chats have an empty answer, which teaches the model to say nothing."]
    clean = chatml.batch_encode([chat("007", "NA"), chat("null", "1.0"), chat("True", "")])
    assert list(map(tokens, dataset)) == list(map(tokens, clean))


def test_renamed_columns_are_trained_on_whatever_else_the_row_holds(chatml):
    rows = [{"problem": "q", "solution": "mine", **chat("q", "other")}, chat("q", "alone")]
    dataset = Dataset(DatasetMeta(data=rows))
    dataset.rename_columns({"problem": "question", "solution": "answer"})
    dataset.set_template(chatml)
    dataset.encode()
    assert [row["messages"][-1]["content"] for row in dataset] == ["mine", "alone"]
    assert dataset[0]["unused_messages"] == rows[0]["messages"]
