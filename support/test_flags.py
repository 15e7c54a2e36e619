"""Flags, presets and --help."""

import dataclasses
import io
import re
import sys

import pytest
import torch

import dsal
import sadt
from support import (
    flags,
    presets,
)
from support.conftest import config, refusal
from support.files import InputError


@pytest.mark.parametrize(
    "script, words, message",
    [
        (sadt, "--data acdc", "Add --download"),
        (dsal, "--data rsna", "masks are not public"),
        (sadt, "--data acdd", "neither a data set"),
        (sadt, "--ratio 2", "from 0 to 1"),
        (sadt, "--ratio 0.001", "labels none. Use 0.01 or more"),
        (sadt, "--lr nan", "--lr"),
        (sadt, "--size 100", "multiples of 16"),
        (sadt, "--batch 6", "multiple of 4"),
        (sadt, "--classes 0 x", "background first"),
        (sadt, "--fold --method bcp", "Raise --size or --batch"),
        (sadt, "--fold --method bcp --size 64 --grow", "Raise --size or --batch"),
        (sadt, "--device tpu", "not available"),
        (sadt, "--stepz 3", "--help"),
        (sadt, "--predict x.png", "needs --out"),
        (dsal, "--initial 999", "must be from 3 to"),
        (dsal, "--oracle human", "needs --data FOLDER"),
    ],
)
def test_a_bad_flag_says_what_to_do(script, words, message):
    assert message in refusal(script, *words.split())


def test_a_missing_crf_library_names_the_flag(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydensecrf", None)
    message = refusal(dsal, "--crf", "--weak-from", 1)
    assert "--no-crf" in message and "--no-build-isolation pydensecrf2" in message


@pytest.mark.parametrize("script", [sadt, dsal])
def test_help_explains_every_field(script, capsys):
    with pytest.raises(SystemExit):
        script.main(["--help"])
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out)[1:]
    assert len(entries) == len(dataclasses.fields(script.Config))
    assert all(re.search(r"\S\s{2,}[^[\s].*\[.*\]", entry, re.DOTALL) for entry in entries)


def test_presets_follow_the_data_and_yield_to_flags():
    presets = [config(sadt, "--data", name).preset for name in ("synthetic", "acdc", "mine")]
    assert presets == ["demo", "paper", "fast"]
    cfg = config(sadt, "--data", "acdc", "--method", "bcp", "--ema", "0.5", "--size", "64", "96")
    assert (cfg.ema, cfg.weight_decay, cfg.size, cfg.steps) == (0.5, 1e-4, (64, 96), 30_000)
    cfg = config(dsal, "--preset", "fast", "--epochs", "15")
    assert [dsal.schedule(cfg, t, slices=80) for t in (0, 1)] == [150, 400]


def test_help_is_grouped_and_shows_the_values_of_that_very_command(capsys):
    for words, batch in ([], 8), (["--data", "acdc"], 24), (["--data", "mine"], 12):
        with pytest.raises(SystemExit):
            sadt.main([*words, "--help"])
        text = capsys.readouterr().out
        assert "\nCopy-paste:\n" in text and re.search(rf"--batch N[^[]*\[{batch}\]", text)


def test_a_plain_field_is_a_flag_also_in_a_notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    fields = [("warm", int, 3), ("gain", float, 1.0), ("loud", bool, False)]
    kind = dataclasses.make_dataclass("Mine", fields, bases=(sadt.Config,))
    assert flags.parse(kind, presets.sadt, None).warm == 3
    cfg = flags.parse(kind, presets.sadt, "--warm -2 --gain 0.5 --loud".split())
    assert (cfg.warm, cfg.gain, cfg.loud) == (-2, 0.5, True)
    with pytest.raises(InputError, match="expected a whole number, not '1.5'"):
        flags.parse(kind, presets.sadt, ["--warm", "1.5"])


@pytest.mark.parametrize("script", [sadt, dsal])
def test_a_demo_differs_from_the_paper_only_in_size_steps_ema_and_optimizer(script):
    demo, paper = (dataclasses.asdict(config(script, "--preset", p)) for p in ("demo", "paper"))
    may = """preset size width batch ema optimizer lr lr_end weight_decay pretrain_steps steps
    round_steps epochs round_epochs initial rounds k_strong k_weak weak_from crf_trials"""
    assert {key for key in demo if demo[key] != paper[key]} <= set(may.split())


def test_running_out_of_memory_is_one_line_and_any_name_can_be_printed(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="out of memory"), flags.short_errors():
        print("心臓")
        torch.empty(2**60, dtype=torch.uint8)
