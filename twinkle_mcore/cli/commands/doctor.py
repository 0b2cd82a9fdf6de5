from twinkle_mcore.cli.app import app
from twinkle_mcore.cli.tool_settings import DeviceSettings


@app.command
def doctor(settings: DeviceSettings | None = None) -> None:
    """Show the device and each op's back end, and check each on a small input."""
    from twinkle_mcore.cli.diagnosis import run_doctor

    run_doctor(settings or DeviceSettings())
