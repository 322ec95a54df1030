"""What only the pages need: assets, shared models, and ways to show a module."""

from pathlib import Path

from d2py.utils.file import mkdir


def scratch(name: str) -> Path:
    """A folder of that name for a page's files, inside the one folder that pages write to."""
    import set_env  # here, so that building the site does not wait for PyTorch

    return mkdir(set_env.SCRATCH / name)
