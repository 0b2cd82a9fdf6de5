import gzip
import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.helpers import labelled
from twinkle_mcore.dataset import Dataset, DatasetMeta, IterableDataset, files

ROWS = [{"question": "Größe?", "answer": "007"}, {"question": "When?\u2028", "answer": "2024-01-02"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Dataset(DatasetMeta(path, **options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\ufeff" + "\r\n".join(LINES) + "\r\n"),
        ("a.jsonl", "\n \n" + "\n\n".join(LINES) + "\n\n"),
        ("a.jsonl", "\ufeff" + "\n\ufeff".join(LINES)),
        ("a.json", "\n".join(LINES)),
        ("a.csv", "question, answer\nGröße?, 007\nWhen?\u2028, 2024-01-02"),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl.GZ", gzip.compress("\n".join(LINES).encode(), mtime=0)),
        ("a.TSV", "question\tanswer\r\nGröße?\t007\r\n\r\nWhen?\u2028\t2024-01-02"),
        ("a.csv", '"question";"answer"\nGröße?;007\nWhen?\u2028;2024-01-02'),
        ("a.csv", '\ufeffquestion,answer\r\nGröße?,007\r\n,\r\n"When?\u2028",2024-01-02\r\n'),
    ],
)
def test_ways_to_save_the_same_rows(tmp_path, name, content):
    assert list(read(tmp_path / name, content)) == ROWS


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.dates().map(str),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), min_size=1, max_size=4))
def test_rows_of_any_shape_come_back_exactly(tmp_path_factory, rows):
    dataset = read(tmp_path_factory.getbasetemp() / "shapes.jsonl", "\n".join(map(json.dumps, rows)))
    dataset.map(lambda columns: columns)
    assert repr(list(dataset)) == repr(rows)


def test_numbers_are_trained_as_written_and_arguments_stay_apart(tmp_path, chatml):
    calls = ['{"day": "2024-01-02", "n": 1}', '{"n": 2.50, "tags": []}']
    lines = [f'{{"question": "q", "answer": {answer}}}' for answer in ("72", "2.50", "1e3", "0", "true")] + [
        f'{{"messages": [{{"role": "assistant", "tool_calls": [{{"name": "f", "arguments": {arguments}}}]}}]}}'
        for arguments in calls
    ]
    dataset = read(tmp_path / "a.jsonl", "\n".join(lines))
    dataset.set_template(chatml)
    dataset.encode()
    assert [labelled(chatml, row)[0].removesuffix("<|im_end|>") for row in dataset] == [
        *("72", "2.50", "1e3", "0", "true"),
        '{"name": "f", "arguments": {"day": "2024-01-02", "n": 1}}',
        '{"name": "f", "arguments": {"n": 2.5, "tags": []}}',
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{}\n\n{"a": 1,}', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", "{}\n[{}]", r"line 2: a row must be a JSON object.*extension \.json"),
        ("a.jsonl", '{"a": 1, "a": 2}', "line 1: the key 'a' appears twice"),
        ("a.jsonl", ("{}\n" + LINES[0]).encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.jsonl", "{}".encode("utf-16"), "line 1: the text is not UTF-8"),
        ("a.jsonl", "{}".encode("utf-16-le"), "line 1: the text is not UTF-8"),
        ("a.jsonl", '{"a":' * 65 + "1" + "}" * 65, "line 1: the row is nested more than 64"),
        pytest.param("a.jsonl", "[" * 100_000, "line 1: the row is nested more than 64", id="very-deep"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", "[\n{},\n{]", "line 3: not valid JSON"),
        ("a.csv", 'a,b\n"1\n1",2\n1,2,3', "line 4: .*3 cells under a header of 2"),
        ("a.jsonl.gz", gzip.compress(b"{}\n" * 99, mtime=0)[:-9], "damaged gzip"),
        ("a.jsonl", "[\n{}\n]", r"line 1: not valid JSON.*extension \.json"),
        ("a.csv", "sep=;\na;b\n1;2", "Excel's 'sep=;' line"),
        ("a.csv", "a,a\n1,2", "repeats a name"),
        ("a.parquet", "not parquet", "not valid Parquet"),
        ("a.xlsx", "", "not in a format that can be read"),
    ],
)
def test_a_bad_file_is_one_line_with_the_place_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read(tmp_path / name, content)
    assert "\n" not in str(error.value)


def test_the_limits_are_inclusive(tmp_path, monkeypatch):
    assert len(read(tmp_path / "a.jsonl", '{"a":' * 64 + "1" + "}" * 64)) == 1
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 8)
    with pytest.raises(ValueError, match="line 2: the line is longer than 8 characters"):
        read(tmp_path / "a.jsonl", '{"a": 1}\n{"a": 12}\n')


def test_a_changed_file_is_read_afresh(tmp_path):
    assert [read(tmp_path / "a.jsonl", f'{{"a": {value}}}')[0] for value in (1, 2)] == [{"a": 1}, {"a": 2}]


def test_text_has_a_row_per_line(tmp_path):
    assert list(read(tmp_path / "a.txt", "one\r\n\r\n two")) == [{"text": "one"}, {"text": " two"}]


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_save_as_round_trips(tmp_path, extension):
    path = tmp_path / "new" / f"rows.{extension}"
    Dataset(DatasetMeta(data=ROWS)).save_as(path)
    assert list(Dataset(DatasetMeta(path))) == ROWS
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "rows.parquet"
    path.write_text("old")
    with pytest.raises(ValueError, match="one type per column"):
        Dataset(DatasetMeta(data=[{"a": 1}, {"a": "x"}])).save_as(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("text", ["=1+1", " @SUM(A1)", "+A1", "-2+3", "- a\n- b", "\t=1"])
def test_a_formula_reaches_a_table_only_when_allowed_and_then_unchanged(tmp_path, text):
    rows, path = [{"answer": "-2.5"}, {"answer": "-"}, {"answer": text}], tmp_path / "a.csv"
    with pytest.raises(ValueError, match=r"Row 3, column 'answer'.*formula"):
        Dataset(DatasetMeta(data=rows)).save_as(path)
    with pytest.raises(ValueError, match=r"The header.*formula"):
        Dataset(DatasetMeta(data=[{text: "a"}])).save_as(path, "tsv")
    assert not path.exists()
    Dataset(DatasetMeta(data=rows)).save_as(path, allow_formulas=True)
    assert list(Dataset(DatasetMeta(path))) == rows


@pytest.mark.parametrize("prompt", ["a\r\nb", [{"role": "user", "content": "a"}]])
def test_what_a_table_would_change_is_not_written(tmp_path, prompt):
    with pytest.raises(ValueError, match=r"Row 1, column 'prompt'.*jsonl"):
        Dataset(DatasetMeta(data=[{"prompt": prompt, "completion": "b"}])).save_as(tmp_path / "a.csv")


def test_saved_numbers_and_booleans_keep_their_spelling(tmp_path):
    line = '{"question": true, "answer": 2.50, "more": [{"é": 1e3}, null, [1, 2]]}\n'
    dataset = read(tmp_path / "a.jsonl", line)
    for name in ("b.jsonl", "b.csv"):
        dataset.save_as(tmp_path / name)
    assert (tmp_path / "b.jsonl").read_text(encoding="utf-8") == line
    assert "\ntrue,2.50," in (tmp_path / "b.csv").read_text(encoding="utf-8")


def test_a_tool_call_in_arrow_does_not_gain_the_arguments_of_the_others(tmp_path):
    def row(key):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {key: "x"}}}]}
        tool = {"name": "f", "parameters": {"properties": {key: {"type": "string"}}}}
        return {"messages": [call], "tools": [tool], "note": {"kept": None}}

    rows = [row("city"), row("unit")]
    typed = datasets.Dataset.from_list(rows)
    typed.to_parquet(tmp_path / "a.parquet")
    for meta in (DatasetMeta(tmp_path / "a.parquet"), DatasetMeta(data=typed)):
        assert list(Dataset(meta)) == list(IterableDataset(meta)) == rows


def test_a_table_may_mix_text_with_questions(tmp_path, chatml):
    dataset = read(tmp_path / "a.csv", "question,answer,text\nq,a,\n,,plain\n")
    dataset.set_template(chatml)
    dataset.encode()
    assert chatml.decode(dataset[1]["input_ids"]) == "<s>plain<|im_end|>"


def test_a_file_of_a_folder_is_in_one_split_only(tmp_path):
    for name in ("train/unit_test.txt", "test/train_times.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    assert list(Dataset(DatasetMeta(tmp_path))) == [{"text": "train/unit_test.txt"}]
    assert list(Dataset(DatasetMeta(tmp_path, split="test"))) == [{"text": "test/train_times.txt"}]


def test_no_file_of_a_folder_is_left_out_unsaid(tmp_path, log):
    for name in ("data/a.txt", "data/b.xlsx", "data/README.md", "elsewhere/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert [row["text"] for row in Dataset(DatasetMeta(tmp_path / "data"))] == ["data/a.txt", "elsewhere/c.txt"]
    assert any("Leaving out 1 files" in line and "b.xlsx" in line for line in log)


def test_parquet_does_not_turn_a_whole_answer_into_a_fraction(tmp_path):
    with pytest.raises(ValueError, match="the number 1 in 'answer'"):
        Dataset(DatasetMeta(data={"answer": [1, 2.5]})).save_as(tmp_path / "a.parquet")
    Dataset(DatasetMeta(data={"answer": [1.0, 2.5], "score": [1, 2.5]})).save_as(tmp_path / "a.parquet")
