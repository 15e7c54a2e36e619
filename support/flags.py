"""The command line: the settings that both methods share, a flag for each field, short errors."""

import argparse
import dataclasses
import inspect
import io
import math
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    Literal,
    NoReturn,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import data
from support.files import InputError

Count = Annotated[int, 0, math.inf]  # a type, then the least and the most that its flag accepts
Positive = Annotated[int, 1, math.inf]
Weight = Annotated[float, 0, math.inf]
Share = Annotated[float, 0, 1]


@dataclass
class Settings:
    """A field's comment is its line in --help, and a comment that ends in a colon a heading."""

    # What to run:
    data: str = "synthetic"  # synthetic, acdc, isic, isic2017, isic2018, rsna, or your own folder
    preset: Literal["demo", "fast", "paper"] = "paper"  # demo: a minute; fast: for a laptop
    root: str | None = None  # where a named data set lies (unset: datasets/NAME)
    download: bool = False  # fetch a named data set from its official address into --root
    out: str | None = None  # the run folder (unset: under runs/, named after settings and data)
    predict: str | None = None  # segment this file or folder with the model in --out
    seed: Count = 0  # of the weights, batches and augmentation
    split_seed: Count = 0  # of the splits, where the data set has no standard ones
    # Your own folder:
    classes: list[str] | None = None  # the masks' values, background first; `0 rest`: all but 0
    groups: str = "auto"  # who shares a split: auto, none, or a pattern that finds a case's patient
    blank_slices: Literal["background", "ignore"] | None = None  # ignore: they were not drawn
    # The network:
    encoder: Literal["scratch", "imagenet"] = "scratch"  # imagenet: a pretrained ConvNeXt (ours)
    init: str | None = None  # start from this model.pt, even if its classes are others
    fold: bool = False  # the U-Net works at half size, with 2 x 2 pixels as channels (ours)
    # The device:
    device: str = "auto"  # cpu, cuda, cuda:N or mps
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of training; scoring is float32
    compile: bool = False  # fuse the training step with torch.compile: for a long run on a GPU
    # Images, their augmentation, and the final masks:
    size: tuple[int, int] = (256, 256)  # a slice is resized to N, or H W; multiples of 16
    crop: tuple[int, int] | None = None  # the network sees windows of this size, at one mm scale
    foreground: Share = 0.0  # at least this share of the labelled images drawn hold some (nnU-Net)
    grey: bool = False  # turn colour images grey
    norm: Literal["min-max", "z-score"] = "min-max"  # of each case's intensities
    flips: Literal["auto", "all", "horizontal", "none"] = "auto"  # all: quarter turns too (BCP)
    rotate: Weight = 20.0  # the largest random rotation, in degrees (BCP)
    zoom: Share = 0.0  # strength of random scaling and shifts (ours)
    jitter: Share = 0.0  # strength of random gamma, contrast and noise (ours)
    views: bool = False  # a final prediction is the mean over the flips seen in training (ours)
    blend: Weight = 0.0  # sigma, in mm, of a mean of the probabilities across slices (ours)
    one_region: bool = False  # a case's mask keeps only its largest connected region (ours)

    given = frozenset[str]()  # no field: the names of those that a flag has set
    unsettled = frozenset[str]()  # and of those that support/fit.py is yet to take from the data


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _argument(kind: Any) -> dict[str, Any]:
    """How argparse should read a field of this type."""
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) in (tuple, list):
        return {"nargs": "+", "metavar": "N"}
    if kind is str:
        return {"metavar": "TEXT"}
    base, least, most = get_args(kind) or (kind, -math.inf, math.inf)

    def number(text: str) -> Any:
        with suppress(ValueError):
            if max(least, -(2**62)) <= base(text) <= min(most, 2**62):
                return base(text)
        limits = f" from {least} to {most}" if most < math.inf else f" of {least} or more"
        wanted = f"a {'whole ' * (base is int)}number{limits * (least > -math.inf)}"
        raise argparse.ArgumentTypeError(f"expected {wanted}, not '{text}'")

    return {"type": number, "metavar": "N" if base is int else "X"}


def _size(name: str, words: Sequence[str]) -> tuple[int, int]:
    sides = [int(s) if s.isdecimal() else 0 for s in re.split("[x, ]+", " ".join(words))]
    if len(sides) > 2 or not all(32 <= side <= 2048 and side % 16 == 0 for side in sides):
        raise InputError(
            f"--{name} takes one or two multiples of 16 from 32 to 2048, as in 96 128."
        )
    return sides[0], sides[-1]


def _comments(kind: type) -> dict[str, tuple[str, str]]:
    """Each field's heading and help, from the source. A class made in a notebook may have none."""
    found, heading = {}, ""
    for base in kind.__mro__[::-1]:
        with suppress(OSError, TypeError):
            for line in inspect.getsource(base).splitlines():
                if match := re.fullmatch(r"    # (.*):", line):
                    heading = match[1]
                elif match := re.match(r"    (\w+): [^#]*#? ?(.*)", line):
                    found[match[1]] = heading, match[2]
    return found


def parse[Config: Settings](
    kind: type[Config], preset: Callable[[Config], dict[str, Any]], argv: Sequence[str] | None
) -> Config:
    """The dataclass's defaults, then the preset's values, then the flags."""
    parser = _Parser(description=kind.__doc__, argument_default=argparse.SUPPRESS, add_help=False)
    parser.add_argument("-h", "--help", action="store_true", help="show this, and stop")
    comments, hints = _comments(kind), get_type_hints(kind, include_extras=True)
    groups: dict[str, Any] = {}
    actions = {}
    for name in (field.name for field in dataclasses.fields(kind)):
        heading, text = comments.get(name, ("Other", ""))
        groups[heading] = groups.get(heading) or parser.add_argument_group(heading)
        text = text.replace("%", "%%")
        actions[name] = groups[heading].add_argument(
            flag(name), help=text, **_argument(hints[name])
        )
    # In a notebook, sys.argv holds the kernel's own flags.
    given = vars(parser.parse_args([] if argv is None and "ipykernel" in sys.modules else argv))
    asked = given.pop("help", False)
    given |= {name: _size(name, given[name]) for name in ("size", "crop") if name in given}
    source = given.get("data", "synthetic")
    usual = "demo" if source == "synthetic" else "paper" if source in data.NAMED else "fast"
    typed: dict[str, Any] = {"preset": usual} | given
    draft = kind(**typed)
    draft.given = frozenset(given)
    values = preset(draft)
    unsettled = frozenset(values.pop("unsettled", ())) - draft.given
    cfg = kind(**values | typed | {"data": values["data"]})  # `isic` stands for one of its years
    cfg.given, cfg.unsettled = draft.given, unsettled
    if asked:
        for name, action in actions.items():
            value = "unset" if getattr(cfg, name) is None else getattr(cfg, name)
            value = "fitted to the data" if name in unsettled else value
            action.help += (
                f" [{value:.4g}]" if isinstance(value, float) else f" [{value}]".replace("%", "%%")
            )
        parser.usage = "%(prog)s [flags]"
        parser.epilog = (
            "In square brackets: what this very command would use. To see another's values, add "
            "its flags, as in `--data acdc --help`."
        )
        parser.print_help()
        parser.exit()
    return cfg


class Finished(Exception):
    """The run was complete already, and has been reported."""


@contextmanager
def short_errors() -> Iterator[None]:
    """Around a script's `main`: what the user can mend ends in one message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows pipes cannot spell every name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except Finished:
        return
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:  # only CUDA's has a type of its own
        full = re.search("out of memory|(can't|not enough) (allocate )?memory", str(error))
        if not (full or isinstance(error, MemoryError)):
            raise
        sys.exit("Error: out of memory. Lower --size or --batch.")
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
