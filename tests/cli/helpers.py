"""Run commands in this process."""

import json

import pytest

from twinkle_mcore.cli import main


def run(*arguments):
    main(list(map(str, arguments)))


def refusal(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        run(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code and line.startswith("error: ")
    return line


def rows_of(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
