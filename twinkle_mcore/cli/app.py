"""The application on which each module of `commands` registers itself."""

from importlib.metadata import version

from cyclopts import App, Parameter

app = App(
    name="twinkle-mcore",
    help="Train Hugging Face models on Megatron-core.",
    version=lambda: version("twinkle-mcore"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
