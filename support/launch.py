"""The installed commands. Only they put the scripts' plain names, such as `data`, on the path."""

import importlib
import sys
from pathlib import Path


def _launch(script: str) -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent))
    importlib.import_module(script).main()


def sadt() -> None:
    _launch("sadt")


def dsal() -> None:
    _launch("dsal")
