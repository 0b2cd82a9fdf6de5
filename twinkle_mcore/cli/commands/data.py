from cyclopts import App

from twinkle_mcore.cli.app import app
from twinkle_mcore.cli.data_source import DataSettings

data = App(name="data", help="Look at training data.")
app.command(data)


@data.command
def preview(*source: str, model: str, rows: int = 3, settings: DataSettings | None = None) -> None:
    """Show samples with their labelled tokens in colour, the lengths, and how well the samples pack.

    Parameters
    ----------
    source
        Files, folders or hub ids, each optionally followed by :WEIGHT.
    model
        The model whose tokenizer and chat template to use. Its weights are not downloaded.
    rows
        How many samples to show.
    """
    from twinkle_mcore.cli.data_preview import run_preview

    run_preview(source, model, rows, settings or DataSettings())
