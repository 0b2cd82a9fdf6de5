from twinkle_mcore.cli.app import app
from twinkle_mcore.cli.settings import VerifySettings


@app.command
def verify(settings: VerifySettings) -> None:
    """Check gradients, resuming and export on this job's mesh against Hugging Face, on a shrunken model."""
    from twinkle_mcore.cli.verification import run_verification

    run_verification(settings)
