from twinkle_mcore.cli.app import app


@app.command
def push(folder: str, target: str, /, *, public: bool = False) -> None:
    """Upload a model or an adapter to a private repository, without optimizer state.

    Parameters
    ----------
    folder
        What train, save, merge or convert --to hf wrote.
    target
        hf://OWNER/NAME or ms://OWNER/NAME.
    public
        Let anyone download it.
    """
    from twinkle_mcore.checkpoint import upload

    names = upload.push(folder, target, public=public)
    print(f"Pushed {', '.join(names)} to {target}, which is {'public' if public else 'private'}.")
