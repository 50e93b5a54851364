"""Importing the file of --reward FILE.py:FUNCTION."""

import atexit
import importlib
import shutil
import sys
import tempfile
import traceback
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from run.refusal import Refusal

STUB = """__file__ = {path!r}
with open(__file__, "rb") as _source:
    exec(compile(_source.read(), __file__, "exec"))
"""


def load_functions(specs: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """The function of each FILE.py:FUNCTION. A file that holds several is run once."""
    modules: dict[str, ModuleType] = {}
    functions = {}
    for spec in specs:
        file, _, name = spec.rpartition(":")
        if not file.endswith(".py"):
            raise Refusal(f"--reward takes FILE.py:FUNCTION, not {spec!r}")
        try:
            modules[file] = modules.get(file) or import_file(Path(file).absolute())
            functions[spec] = getattr(modules[file], name)
        except (Exception, SystemExit) as error:
            raise Refusal(f"can't load the reward {spec}: {located(error, spec)}") from error
        if not callable(functions[spec]):
            raise Refusal(f"the reward {spec} is not a function")
    return functions


def import_file(path: Path) -> ModuleType:
    """A pool's workers import a function's module again, by its name. So the file must be a real module.

    Its own name may be taken, as reward.py is, so a stub with a name of its own runs it.
    """
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    name = f"own_reward_{uuid.uuid4().hex}"
    Path(folder, f"{name}.py").write_text(STUB.format(path=str(path)), encoding="utf-8")
    sys.path += [folder, str(path.parent)]  # the second, so that it can import its neighbours
    return importlib.import_module(name)


def located(error: BaseException, spec: str) -> str:
    """The error, after the last line that it passed through in the file of `FILE.py:FUNCTION`."""
    file = Path(spec.rpartition(":")[0]).name
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name == file]
    return (f"line {lines[-1]}: " if lines else "") + f"{type(error).__name__}: {error}"
