from twinkle_mcore.cli.app import app
from twinkle_mcore.cli.settings import TrainSettings


@app.command
def train(settings: TrainSettings) -> None:
    """Fine-tune a model on chats, with LoRA or whole."""
    from twinkle_mcore.cli.training import run_training

    run_training(settings)
