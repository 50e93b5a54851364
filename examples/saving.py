"""How finetune.py, reward_model.py and dpo.py save, so that nothing is overwritten and a stopped one can start over."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from run import Refusal


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A folder to write in. Its files reach `out` only once all of them are whole."""
    partial = out / ".partial"
    if out.is_file() or set(out.glob("*")) - {partial}:
        raise Refusal(f"--out {out} is taken: choose a new or empty folder")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    for path in list(partial.iterdir()):
        path.rename(out / path.name)
    partial.rmdir()
