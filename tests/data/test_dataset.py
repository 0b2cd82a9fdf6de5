import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import datasets
import pytest

from tests.data.helpers import chat, encoded, labelled, say
from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.preprocessor import AlpacaProcessor, DataFilter, GSM8KProcessor, SelfCognitionProcessor

NUMBERS = [{"n": n} for n in range(4)]
REPOSITORY = Path(__file__).parents[2]


def of(*rows):
    return Dataset(DatasetMeta(data=list(rows)))


def numbers(dataset):
    return [row["n"] for row in dataset]


@pytest.mark.parametrize(
    "data",
    [
        NUMBERS,
        {"n": [0, 1, 2, 3]},
        lambda: iter(NUMBERS),
        datasets.Dataset.from_list(NUMBERS),
        datasets.DatasetDict(train=datasets.Dataset.from_list(NUMBERS)),
    ],
)
def test_rows_in_memory_and_slices(data, log):
    dataset = Dataset(DatasetMeta(data=data))
    assert (len(dataset), dataset[1], dataset[-1], dataset[1:3]) == (4, {"n": 1}, {"n": 3}, NUMBERS[1:3])
    assert numbers(Dataset(DatasetMeta(data=data, data_slice=iter([3, 9, 0, 3])))) == [3, 0, 3]
    assert log == ["1 indices of data_slice are past the end of data."]


def test_a_folder_is_read_by_subset_and_split(tmp_path):
    for n, name in enumerate(
        ["en/train-1.jsonl", "en/train-0.jsonl", "en/test.jsonl", "de/train.jsonl", ".x/train.json"]
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"n": n}))
    assert numbers(Dataset(DatasetMeta(tmp_path))) == [3, 1, 0]
    assert numbers(Dataset(DatasetMeta(tmp_path, subset_name="en"))) == [1, 0]
    assert numbers(Dataset(DatasetMeta(tmp_path, split="test"))) == [2]
    with pytest.raises(FileNotFoundError, match="no files for the subset 'de' and split 'test'"):
        Dataset(DatasetMeta(tmp_path, "de", "test"))


@pytest.mark.parametrize("dataset_id", ["owner/name", "hf://owner/name"])
def test_hub_ids_go_to_datasets(monkeypatch, dataset_id):
    hub = {("owner/name", "main", "test"): datasets.Dataset.from_list(NUMBERS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split, streaming: hub[name, subset, split])
    assert numbers(Dataset(DatasetMeta(dataset_id, "main", "test", range(2, 9)))) == [2, 3]
    with pytest.raises(FileNotFoundError, match="'owner/name' is not a local file or folder"):
        Dataset(DatasetMeta(dataset_id))


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: DatasetMeta(), ValueError, "either dataset_id or data"),
        (lambda: DatasetMeta("a.jsonl", data_slice=5), TypeError, "iterable of row indices"),
        (lambda: Dataset(DatasetMeta("data/absent.jsonl")), FileNotFoundError, "data/absent.jsonl does not exist"),
        (lambda: Dataset(DatasetMeta(data=NUMBERS, data_slice=[-1])), ValueError, "negative index"),
        (lambda: Dataset(DatasetMeta(data={"a": [1], "b": []})), ValueError, "differ in length"),
        (lambda: of({}, "text"), TypeError, "row 2: a row must be a dict"),
        (lambda: of({}).encode(), ValueError, "call set_template"),
        (lambda: of({}).map("Missing"), ValueError, "Unknown preprocessor 'Missing'"),
        (lambda: of({}).map(lambda columns: None), TypeError, "must return a dict of columns"),
        (lambda: of({})[1], IndexError, "out of range"),
    ],
)
def test_misuse_is_named(action, kind, message):
    with pytest.raises(kind, match=message):
        action()


def test_every_kind_of_row_gives_the_same_tokens_and_keeps_its_columns(chatml):
    rows = [
        chat("q", "a"),
        {"messages": json.dumps(chat("q", "a")["messages"])},
        {"question": "q", "answer": "a", "id": 7},
        {"query": "q", "response": "a", "messages": None},
        {"prompt": "q", "completion": "a"},
        {"QUESTION": "q", "Answer": "a"},
        {"prompt": [say("user", "q")], "completion": [say("assistant", "a")]},
        {"instruction": "q", "input": "", "output": "a"},
    ]
    dataset = encoded(chatml, *rows)
    expected = chatml.encode(chat("q", "a"))
    assert all({name: row[name] for name in expected} == expected for row in dataset)
    assert (dataset[2]["id"], dataset[2]["answer"], "id" in dataset[3]) == (7, "a", False)


def test_a_system_column_becomes_the_system_turn(chatml):
    row = encoded(chatml, {"system": "s", "query": "q", "response": "a"})[0]
    assert row["messages"] == [say("system", "s"), say("user", "q"), say("assistant", "a")]


def test_with_a_generation_prompt_the_answer_becomes_the_ground_truth(chatml):
    rows = [{"question": "q", "answer": "#### 4"}, chat("q", "#### 4"), {"prompt": "q"}]
    dataset = encoded(chatml, *rows, add_generation_prompt=True)
    assert [row["input_ids"] for row in dataset] == [chatml.encode(chat("q"), True)["input_ids"]] * 3
    assert [row.get("user_data") for row in dataset] == [[("ground_truth", "#### 4")]] * 2 + [None]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "q"}, "The row has 'question' but no 'answer'"),
        ({"question": "q", "answer": ["a"]}, "'answer' must be text, but is a list"),
        ({"Q": "q"}, r"No chat found in the columns \['Q'\]"),
        ({"Title": "q", "": "a"}, "No chat found .* header must come first"),
        ({"query": "q", "response": "a", "history": ["x", "y"]}, "'history' must be a list of"),
        ({"messages": [say("robot", "a")]}, "Message 1: the role 'robot'"),
    ],
)
def test_a_bad_row_is_reported_by_line_even_after_other_steps_and_check_drops_it(tmp_path, chatml, log, row, cause):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n\n".join(map(json.dumps, [{"skip": 1}, chat("q", "a"), row])))
    dataset = Dataset(DatasetMeta(path))
    dataset.filter(lambda row: "skip" not in row)
    dataset.map(lambda columns: {})
    dataset.set_template(chatml)
    with pytest.raises(ValueError, match=rf"rows\.jsonl, line 5: {cause}"):
        dataset.encode()
    dataset.check()
    assert list(dataset) == [chat("q", "a")]
    assert "line 5" in log[-2] and log[-1].startswith("check() dropped 1 of the 2 rows")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (chat("q"), {}, "no labelled token: no chat has the assistant's answer"),
        (chat("q", "a"), {"max_length": 5, "truncation_strategy": "right"}, "no labelled token: max_length=5 cuts"),
        (chat("q", "a"), {"max_length": 5, "truncation_strategy": "delete"}, "all 1 chats are over max_length=5"),
    ],
)
def test_nothing_to_learn_is_an_error(chatml_folder, row, options, message):
    dataset = of(row)
    dataset.set_template("Template", model_id=chatml_folder, **options)
    with pytest.raises(ValueError, match=message):
        dataset.encode()


def test_cuts_are_counted_over_all_batches_and_nothing_else_is_printed(chatml_folder, log, capsys):
    dataset = of(*[chat("q", "a"), chat("q" * 30, "a")] * 501)
    dataset.set_template("Template", model_id=chatml_folder, max_length=30, truncation_strategy="right")
    dataset.encode()
    assert log == [
        "501 of 1002 chats are over 30 tokens and were cut to their start.",
        "501 of 1002 rows have no labelled token and will teach nothing.",
    ]
    assert "%|" not in capsys.readouterr().err


def test_map_and_filter():
    class AtLeast(DataFilter):
        def __init__(self, least):
            self.least = least

        def __call__(self, row):
            return row["n"] >= self.least

    dataset = of(*NUMBERS)
    dataset.map(lambda columns: {"square": [n * n for n in columns["n"]]})
    dataset.filter(AtLeast, init_args={"least": 2})
    assert list(dataset) == [{"n": 2, "square": 4}, {"n": 3, "square": 9}]
    with pytest.raises(ValueError, match=r"must return every column; \['square'\]"):
        dataset.map(lambda columns: {"n": columns["n"] * 2})
    dataset.map(lambda columns: {name: values * 2 for name, values in columns.items()})
    assert numbers(dataset) == [2, 3, 2, 3]


@pytest.mark.parametrize(("interleave", "expected"), [(True, [0, 10, 1, 2, 11, 3]), (False, [0, 1, 2, 3, 10, 11])])
def test_mixing_keeps_every_row_once(interleave, expected):
    dataset, second = of(*NUMBERS), DatasetMeta(data=NUMBERS[:2])
    dataset.add_dataset(second)
    dataset.map(lambda columns: {"n": [n + 10 for n in columns["n"]]}, dataset_meta=second)
    with pytest.raises(ValueError, match="call mix_dataset"):
        len(dataset)
    dataset.mix_dataset(interleave)
    assert numbers(dataset) == expected


def test_weights_repeat_or_thin_out_a_source(log):
    dataset = of(*NUMBERS)
    dataset.add_dataset(DatasetMeta(data={"n": list(range(10, 20))}))
    with pytest.raises(ValueError, match="weights must be 2 numbers above 0"):
        dataset.mix_dataset(weights=[1, 0])
    dataset.mix_dataset(weights=[2.5, 0.3])
    counts = Counter(numbers(dataset))
    assert sorted(counts.pop(n) for n in range(4)) == [2, 2, 3, 3] and list(counts.values()) == [1, 1, 1]
    assert log[0] == "With the weight 2.5, the 4 rows of data become 10."


def test_self_cognition():
    dataset = of({"query": "Is this {{NAME}}?", "response": "{{NAME}}, by {{AUTHOR}}.", "tag": "en"})
    dataset.map(SelfCognitionProcessor("Lumen", "Gull"))
    turns = chat("Is this Lumen?", "Lumen, by Gull.")["messages"]
    assert (dataset[0]["messages"], dataset[0]["tag"]) == (
        [say("system", "You are a helpful assistant."), *turns],
        "en",
    )


def test_gsm8k(chatml):
    row = {"question": "q", "answer": "So.\n#### 1,200"}
    dataset = of(row)
    dataset.map("GSM8KProcessor")
    dataset.set_template(chatml)
    dataset.encode(add_generation_prompt=True)
    system, user = dataset[0]["messages"]
    assert "\\boxed{}" in system["content"] and user == say("user", "q")
    assert dataset[0]["user_data"] == [("ground_truth", "1200")]
    assert GSM8KProcessor("s", add_assistant=True).preprocess(row)["messages"][-1] == say("assistant", row["answer"])
    with pytest.raises(ValueError, match="data, row 2: 'answer' does not end in"):
        of(row, {"question": "q", "answer": "12"}).map(GSM8KProcessor)


def test_alpaca():
    columns = AlpacaProcessor()({"instruction": ["Add", "Greet"], "input": ["1 2", None], "output": [3, "Hi"]})
    assert columns == {"messages": [chat("Add\n1 2", "3")["messages"], chat("Greet", "Hi")["messages"]]}


def test_the_shipped_sample(chatml):
    dataset = Dataset(DatasetMeta(REPOSITORY / "examples" / "sample.jsonl"))
    dataset.set_template(chatml)
    dataset.encode()
    answers = [answer for row in dataset for answer in labelled(chatml, row)]
    assert (len(dataset), len(answers)) == (64, 82)
    assert all(answer.startswith("Ahoy! ") and answer.endswith(" Shine on!<|im_end|>") for answer in answers)


def test_the_data_modules_import_no_megatron_and_the_formats_no_torch():
    program = (
        "import sys, twinkle_mcore.data_format, twinkle_mcore.runtime.hub; assert 'torch' not in sys.modules;"
        "import twinkle_mcore.dataset, twinkle_mcore.dataloader; assert 'megatron' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)
