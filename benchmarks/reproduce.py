"""Make the runs behind docs/results.md, then its tables and figures.

    python benchmarks/reproduce.py --list       # every run, its state and its command
    python benchmarks/reproduce.py 'short-*'    # the runs with such names
    python benchmarks/reproduce.py              # all but the `paper` preset's, which take hours

A run's scores are kept in benchmarks/scores/NAME.json. It is skipped if they are there and its
settings have not changed since, or if they name the earlier commit that they were measured at:
delete such a file to measure again. A stopped run resumes. The data sets must lie in datasets/,
and Kvasir-SEG as datasets/kvasir/images and masks. docs/results.md says what datasets/few/ holds.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from scipy import stats

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import data  # noqa: E402
import dsal  # noqa: E402
import plots  # noqa: E402
import sadt  # noqa: E402
from support import presets, scans, scoring  # noqa: E402
from support.flags import parse  # noqa: E402
from support.identity import settings_of  # noqa: E402
from support.stored import load_model  # noqa: E402

SCORES, PAGE = ROOT / "benchmarks/scores", ROOT / "docs/results.md"
FOUR = ("dice", "jaccard", "hd95", "asd")
Scores = dict[str, list[dict[str, Any]]]  # each experiment's finished seeds
Table = Iterator[list[str]]  # the heading, then the rows

# The experiments ---------------------------------------------------------------------------------

# The baselines' steps are cheaper, so they take more of them in SADT's time.
SAME_TIME = {"supervised": " --steps 18000", "bcp": " --steps 15000", "sadt": ""}
NAMES = {"supervised": "Labelled only", "bcp": "BCP", "sadt": "SADT"}
PUBLISHED = {5: (47.83, 87.59, 88.68), 10: (79.41, 88.84, 90.10)}  # in the order of NAMES
MORE = {  # further rows of that table. The pretrained encoder's steps are slower, so it has fewer.
    "acdc1-sadt": (1, "SADT", ""),
    "acdc5-imagenet": (5, "SADT, pretrained encoder", "--encoder imagenet --steps 6000"),
    "acdc10-imagenet": (10, "SADT, pretrained encoder", "--encoder imagenet --steps 6000"),
}
SHORT = (
    "sadt.py --data acdc --ratio 0.05 --preset fast --size 160 --no-grow "
    "--pretrain-steps 300 --steps 1200"
)
RECIPE = {
    "sgd": ("The paper's SGD", "--optimizer sgd --lr 0.01 --lr-end 0.1 --weight-decay 5e-4"),
    "adamw": ("AdamW alone", "--optimizer adamw"),
    "ema": ("The paper's EMA", "--ema 0.999"),
    "class": ("One entropy threshold", "--no-filter-per-class"),
    "regions": ("Eq. 3-4 as printed", "--no-pool-regions"),
}
BRIEF = "sadt.py --data acdc --ratio 0.05 --preset fast --steps 3333"  # a third of them
VIEW = {"bcp": "--second-view --zoom 0.4 --jitter 0.3"}
VIEW["sadt"] = f"{VIEW['bcp']} --beta-0 0.05 --lambda-sup 0.25 --lambda-d 0.125 --lambda-s 0.125"
LEADS = {
    "imagenet": ("The pretrained encoder", "--encoder imagenet"),
    "view": ("A second view, less filter and lighter losses", VIEW["sadt"]),
}
# The paper's losses, weights and U-Net. Only Muon, a quicker EMA and a smaller size are borrowed.
READING = (
    "--data acdc --ratio 0.05 --size 96 --pretrain-steps 200 --steps 600 "
    "--optimizer muon --lr 3e-3 --lr-end 0.02 --weight-decay 0.01 --ema 0.99"
)
READINGS = {
    "sadt": ("SADT as we read it", "sadt.py"),
    "bcp": ("BCP", "sadt.py --method bcp"),
    "contra": ("No contrastive loss", "sadt.py --lambda-d 0 --lambda-s 0"),
    "within": ("Eq. 6 within one image", "sadt.py --no-cross-batch --patch 16 --patches 16"),
    "beta": ("The filter starts at 20%", "sadt.py --beta-0 0.2"),
    "decoded": ("The student decodes a perturbed map", "benchmarks/readings.py decoded"),
    "specks": ("Removed specks pass the filter", "benchmarks/readings.py specks"),
    "majority": ("Deep labels by majority", "benchmarks/readings.py majority"),
}
TENTH = "--pretrain-steps 1000 --steps 3000"
ISIC_SHORT = "--pretrain-steps 300 --steps"
ISIC = {
    "supervised": ("Labelled only", "--preset fast --method supervised --steps 22000"),
    "sadt": ("SADT", "--preset fast"),
    "short": ("SADT, short", f"--preset fast {ISIC_SHORT} 1200"),
    "shrunk": ("`paper`, cut to that time", f"--size 80 --batch 12 --ema 0.99 {ISIC_SHORT} 1450"),
}
FOLDERS = {  # the title, the labelled, unlabelled and test cases, and our aim
    "kvasir": ("Kvasir-SEG, polyps", "50 / 750 / 200", "85"),
    "drive": ("DRIVE, retinal vessels", "20 / 0 / 20", "80"),
    "hippocampus": ("Hippocampus, MRI", "5 / 203 / 52", "85"),
}
ACTIVE = "dsal.py --data isic2017 --preset fast --rounds 10"  # from 40 labels to 240, or 15%
LONGER = "--steps 2000 --round-steps 400"
STRATEGIES = {name: (f"`{name}`", f"--strategy {name}") for name in get_args(dsal.Strategy)}
STRATEGIES["full"] = ("`full`: all 1,600 labels", f"--strategy full {LONGER}")
VARIANTS = {
    "strong": ("No pseudo-labels (Table IV)", "--k-weak 0"),
    "uncertainty": ("No confidence criterion or CRFs (Table IV)", "--bins 1 --no-crf"),
    "confidence": ("No CRFs (Table IV)", "--no-crf"),
    "blocks": ("The paper's heads, in blocks", "--no-smooth-heads"),
}
# With the pretrained encoder: flags, and the labels to show. Each seed has its own splits.
SAVING = {
    "isic": ("--data isic2017 --preset fast --encoder imagenet", (40, 120, 140, 240)),
    "kvasir": ("--data datasets/kvasir --initial 20", (20, 60, 120)),
}
SAVERS = {
    "random": ("Random queries", "--strategy random"),
    "dsal": ("DSAL", ""),
    "full": ("All 1,600 labels", "--strategy full --steps 4000 --rounds 0"),
}


def experiments() -> Iterator[tuple[str, str, int]]:
    """Each one's name, command and number of seeds."""
    for percent in PUBLISHED:
        for method, steps in SAME_TIME.items():
            command = f"sadt.py --data acdc --ratio {percent / 100} --method {method}"
            seeds = 3 if (percent, method) == (5, "sadt") else 1
            yield f"acdc{percent}-{method}", f"{command} --preset fast{steps}", seeds
            if percent == 5 and method in VIEW:
                yield f"acdc5-view-{method}", f"{command} --preset fast{steps} {VIEW[method]}", 3
            if method != "supervised":
                yield f"paper{percent}-{method}", command, 1
    for name, (percent, _, flags) in MORE.items():
        yield name, f"sadt.py --data acdc --ratio {percent / 100} --preset fast {flags}", 1
    for name, (_, flags) in ISIC.items():
        seeds = 3 if ISIC_SHORT in flags else 1
        yield f"isic-{name}", f"sadt.py --data isic2017 --ratio 0.05 {flags}", seeds
    for method in ("bcp", "sadt"):
        command = f"sadt.py --ratio 0.05 --method {method}"
        yield f"paper-isic-{method}", f"{command} --data isic2017", 1
        yield f"tenth-{method}", f"{command} --data acdc {TENTH}", 1
    yield "paper-dsal", "dsal.py --data isic2017", 1
    for name, (_, command) in READINGS.items():
        yield f"reading-{name}", f"{command} {READING}", 3
    yield "short", SHORT, 3
    for name, (_, flags) in RECIPE.items():
        yield f"short-{name}", f"{SHORT} {flags}", 1
    yield "brief", BRIEF, 3
    for name, (_, flags) in LEADS.items():
        yield f"brief-{name}", f"{BRIEF} {flags}", 3
    for name in FOLDERS:
        command = f"sadt.py --data datasets/few/{name}/scans"
        yield f"folder-{name}-sadt", command, 3
        if name != "drive":  # all its images have masks
            yield f"folder-{name}-supervised", f"{command} --method supervised", 3
    for name, (_, flags) in (STRATEGIES | VARIANTS).items():
        seeds = {"dsal": 3, "random": 3, "entropy": 3}.get(name, 1)
        yield f"active-{name}", f"{ACTIVE} {flags}", seeds
    for source, (common, _) in SAVING.items():
        for name, (_, flags) in SAVERS.items():
            seeds = int(source == "isic") if name == "full" else 3
            yield f"saving-{source}-{name}", f"dsal.py {common} --rounds 10 {flags}", seeds


RUNS = {
    f"{name}-{seed}": f"{command} --seed {seed}"
    + f" --split-seed {seed}" * name.startswith("saving")
    for name, command, seeds in experiments()
    for seed in range(seeds)
}


# Running -----------------------------------------------------------------------------------------


def settings(command: str) -> dict[str, Any]:
    script = dsal if command.startswith("dsal.py") else sadt
    cfg = parse(
        script.Config, getattr(presets, script.__name__), command[command.index("--") :].split()
    )
    return {k: v for k, v in settings_of(cfg).items() if k not in ("compile", *cfg.unsettled)}


def stored(name: str) -> dict[str, Any] | None:
    """A run's scores, unless its command would now mean other settings."""
    if not (path := SCORES / f"{name}.json").exists():
        return None
    scores, now = json.loads(path.read_bytes()), settings(RUNS[name])
    same = all(now.get(key, value) == value for key, value in scores["settings"].items())
    return scores if same or "commit" in scores else None


def make(name: str, threads: int, compiled: bool) -> bool:
    # New settings, a new folder.
    digest = zlib.crc32(json.dumps([settings(RUNS[name]), compiled]).encode())
    out = ROOT / f"runs/reproduce/{name}-{digest:08x}"
    print(f"{name}: python {RUNS[name]}", flush=True)
    command = [sys.executable, *RUNS[name].split(), "--out", str(out), *["--compile"] * compiled]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "TQDM_DISABLE": "1"}
    if subprocess.call(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL):
        return False
    keep(name, out)
    return True


def plain_dice(out: Path, split: str) -> float:
    """An ACDC run's Dice as the published ones are scored: one view, and every region."""
    net, encoding = load_model(out / "model.pt", CPU := torch.device("cpu"))
    encoding = replace(encoding, views="none", one_region=False)
    cfg = sadt.Config(data="acdc", root=str(ROOT / "datasets/acdc"), size=encoding.size)
    cases = scans.load(cfg, {split: data.split(cfg, data.find(cfg), 0)[split]}, CPU, encoding)[0]
    return scoring.average(scoring.evaluate(net, cases[split], encoding, full=False))["dice"]


def outside_dice(out: Path, source: str) -> float:
    """A folder run's Dice by --predict, on cases that lay outside its folder."""
    sadt.main(["--predict", str(ROOT / f"datasets/few/{source}/test"), "--out", str(out)])
    with (out / "predictions/cases.csv").open(encoding="utf-8") as file:
        new = [row for row in csv.DictReader(file) if row["trained_on"] == "0"]
    return float(np.mean([float(row["dice"]) for row in new]))


def keep(name: str, out: Path) -> None:
    """Copy what the tables need from a finished run folder."""
    scores = json.loads((out / "results.json").read_bytes())
    scores["settings"] = json.loads((out / "config.json").read_bytes())["settings"]
    if re.match(r"acdc|brief|tenth|paper\d", name):
        rows = defaultdict(list)  # a patient's two frames are not independent cases
        with (out / "cases.csv").open(encoding="utf-8") as file:
            for row in csv.DictReader(file):
                if row["split"] == "test":
                    rows[row["case"].split("_")[0]].append([float(row[key]) for key in FOUR])
        scores["patients"] = {p: np.mean(rows[p], axis=0).round(3).tolist() for p in sorted(rows)}
        helped = scores["settings"]["views"] or scores["settings"]["one_region"]
        for key, split in ("plain", "test"), ("plain_val", "val"):
            scores[key] = {"dice": plain_dice(out, split) if helped else scores[split]["dice"]}
    if name.startswith("folder"):
        scores["outside"] = {"dice": outside_dice(out, name.split("-")[1])}
    SCORES.mkdir(exist_ok=True)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in scores.items())
    (SCORES / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def finished() -> Scores:
    found: Scores = defaultdict(list)
    for name in RUNS:
        if scores := stored(name):
            found[name.rsplit("-", 1)[0]].append(scores)
    return found


# Tables ------------------------------------------------------------------------------------------


def cell(values: list[float], digits: int = 2) -> str:
    """The mean and, of several seeds, the standard deviation."""
    spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}" if values else ""


def of(runs: list[dict[str, Any]], split: str, key: str = "dice") -> str:
    return cell([one[split][key] for one in runs])


def seeds(runs: list[dict[str, Any]]) -> str:
    return str(len(runs) or "not run")


def spent(runs: list[dict[str, Any]], key: str = "seconds", unit: int = 60) -> str:
    """The mean for each kind of hardware that they were spent on."""
    times = defaultdict(list)
    for one in runs:
        threads = f"{one['threads']} thread{'s' * (one['threads'] > 1)}"
        where = threads if one["device"] == "cpu" else one["device"]
        times[where + ", float32" * (one["precision"] == "float32")].append(one[key] / unit)
    return ", ".join(f"{np.mean(values):.3g} ({where})" for where, values in times.items())


def paper(found: Scores) -> Table:
    rows = {}
    for method in ("sadt", "bcp"):
        title, column = NAMES[method], [*NAMES].index(method)
        rows[f"tenth-{method}"] = ["ACDC 5%, a tenth of the steps", title, ""]
        for percent, published in PUBLISHED.items():
            rows[f"paper{percent}-{method}"] = [
                f"ACDC {percent}%",
                title,
                f"{published[column]:.2f}",
            ]
        rows[f"paper-isic-{method}"] = ["ISIC 2017 5%", title, "81.16" * (method == "sadt")]
    rows["paper-dsal"] = ["ISIC 2017, 915 labels", "DSAL", "81.97"]
    yield [
        "Data",
        "Method",
        "Published",
        "Dice %",
        "Jaccard %",
        "95HD",
        "ASD",
        "Val. Dice %",
        "Seconds a step",
    ]
    for name in sorted(rows, key=lambda name: rows[name][0].replace("10%", "x")):
        dice, *rest = (of(found[name], "test", key) for key in FOUR)
        yield [
            *rows[name],
            dice or "not run",
            *rest,
            of(found[name], "val"),
            spent(found[name], "seconds_per_step", 1),
        ]


def acdc(found: Scores) -> Table:
    scores = ["Dice %", "Plain Dice %", "Published", "Jaccard %", "95HD", "ASD", "Val. Dice %"]
    yield ["Labels", "Method", "Seeds", *scores, "Minutes", "Code"]
    rows = [
        (percent, title, f"{theirs:.2f}", found[f"acdc{percent}-{method}"])
        for percent, published in PUBLISHED.items()
        for (method, title), theirs in zip(NAMES.items(), published, strict=True)
    ]
    rows += [(percent, title, "", found[name]) for name, (percent, title, _) in MORE.items()]
    for percent, title, theirs, runs in sorted(rows, key=lambda row: row[0]):
        dice, *rest = (of(runs, "test", key) for key in FOUR)
        scores = [dice, of(runs, "plain"), theirs, *rest, of(runs, "val")]
        code = ", ".join(sorted({one.get("commit", "today's") for one in runs}))
        yield [f"{percent}%", title, seeds(runs), *scores, spent(runs), code]


def second_view(found: Scores) -> Table:
    yield ["Method", "Flags", "Seeds", "Dice %", "Plain Dice %", "Val. Dice %", "Minutes"]
    for method, flags in VIEW.items():
        runs = found[f"acdc5-view-{method}"]
        scores = (of(runs, split) for split in ("test", "plain", "val"))
        yield [NAMES[method], f"`{flags}`", seeds(runs), *scores, spent(runs)]


def readings(found: Scores) -> Table:
    yield ["", "Command", "Seeds", "Validation Dice %", "Each seed"]
    for name, (title, command) in READINGS.items():
        runs = found[f"reading-{name}"]
        each = ", ".join(f"{one['val']['dice']:.1f}" for one in runs)
        yield [title, f"`{command}`", seeds(runs), of(runs, "val"), each]


def pairs(found: Scores) -> dict[str, dict[str, np.ndarray]]:
    """BCP's and SADT's scores, (patients, 4), as means over seeds, wherever both have run."""
    return {
        f"{percent}%, {preset}": {
            NAMES[method]: np.mean([[*one["patients"].values()] for one in runs], axis=0)
            for method, runs in two.items()
        }
        for percent in PUBLISHED
        for prefix, preset in (("acdc", "fast"), ("paper", "paper"))
        for two in [{method: found[f"{prefix}{percent}-{method}"] for method in ("bcp", "sadt")}]
        if all(two.values())
    }


def t_test(found: Scores) -> Table:
    yield ["SADT less BCP", "Dice %", "Jaccard %", "95HD", "ASD"]
    for title, two in pairs(found).items():
        gains = (two["SADT"] - two["BCP"]).mean(axis=0)
        p_values = stats.ttest_rel(two["SADT"], two["BCP"]).pvalue
        yield [title, *(f"{g:+.2f} (p = {p:.2g})" for g, p in zip(gains, p_values, strict=True))]
    if not pairs(found):
        yield ["not run", "", "", "", ""]


def isic(found: Scores) -> Table:
    columns = ["Dice %", "Jaccard %", "95HD", "ASD", "Val. Dice %"]
    yield ["Method", "Flags", "Seeds", *columns, "Minutes"]
    for name, (title, flags) in ISIC.items():
        runs = found[f"isic-{name}"]
        scores = (of(runs, "test", key) for key in FOUR)
        yield [title, f"`{flags}`", seeds(runs), *scores, of(runs, "val"), spent(runs)]


def folders(found: Scores) -> Table:
    yield [
        "Data",
        "Labelled / unlabelled / test",
        "Seeds",
        "SADT",
        "Labelled only",
        "Aim",
        "Minutes",
    ]
    for name, (title, cases, aim) in FOLDERS.items():
        ours, alone = (found[f"folder-{name}-{method}"] for method in ("sadt", "supervised"))
        yield [
            title,
            cases,
            seeds(ours),
            of(ours, "outside"),
            of(alone, "outside"),
            aim,
            spent(ours),
        ]


def changes(found: Scores, prefix: str, tried: dict[str, tuple[str, str]]) -> Table:
    yield ["Change", "Flags", "Seeds", "Validation Dice %"]
    for name, (title, flags) in {"": ("None", ""), **tried}.items():
        runs = found[f"{prefix}-{name}".rstrip("-")]
        yield [title, flags and f"`{flags}`", seeds(runs), of(runs, "val")]


def by_round(runs: list[dict[str, Any]], key: str) -> dict[int, list[float]]:
    """Each seed's `key`, under the number of labels at the end of its round."""
    values = defaultdict(list)
    for row in (row for one in runs for row in one["rounds"] if key in row):
        values[row["labelled"]].append(row[key])
    return values


def over_rounds(runs: list[dict[str, Any]]) -> str:
    """Of each seed's mean Dice after round 0."""
    return cell([float(np.mean([row["dice"] for row in one["rounds"][1:]])) for one in runs])


def active(found: Scores, group: dict[str, tuple[str, str]]) -> Table:
    columns = ["40 labels", "140", "240", "Mean of rounds 1-10", "Seconds a query"]
    yield ["", "Seeds", *columns, "Minutes"]
    for name, (title, flags) in group.items():
        runs = found[f"active-{name}"]
        curve, rounds = by_round(runs, "dice"), [one["rounds"][1:] for one in runs]
        seconds = [row["query_seconds"] for rows in rounds for row in rows]
        query = f"{np.mean(seconds):.0f}" if seconds else ""
        scores = [*(cell(curve[n]) for n in (40, 140, 240)), over_rounds(runs), query]
        if name.endswith("full"):
            scores = ["", "", of(runs, "test"), "", ""]
        yield [title + f": `{flags}`" * (name in VARIANTS), seeds(runs), *scores, spent(runs)]


def saving(found: Scores, source: str) -> Table:
    curves = {name: by_round(found[f"saving-{source}-{name}"], "dice") for name in SAVERS}
    shown, random = SAVING[source][1], curves["random"]
    goal = np.mean(random[shown[-1]] or np.inf)
    columns = [*(f"{n} labels" for n in shown), "Mean of rounds 1-10", "Labels to match random"]
    yield ["", "Seeds", *columns, "Minutes"]
    for name in (name for name in SAVERS if f"saving-{source}-{name}-0" in RUNS):
        runs, curve = found[f"saving-{source}-{name}"], curves[name]
        if name == "full":
            scores = [*[""] * (len(shown) - 1), of(runs, "test"), "", ""]
        else:
            enough = [str(n) for n, dice in curve.items() if np.mean(dice or 0) >= goal]
            scores = [*(cell(curve[n]) for n in shown), over_rounds(runs), "".join(enough[:1])]
        yield [SAVERS[name][0], seeds(runs), *scores, spent(runs)]


def criterion(found: Scores) -> Table:
    rounds = {1: 60, 3: 100, 5: 140, 10: 240}  # and the labels at their ends
    yield ["Round", *map(str, rounds)]
    for title, key, digits in (
        ("Mean-DSC's rank correlation with the true Dice", "correlation_with_dice", 2),
        ("and with the predicted area", "correlation_with_area", 2),
        ("True Dice % of the queries", "queried_dice", 1),
        ("of the pool", "pool_dice", 1),
        ("of the pseudo-labels, before the CRFs", "pseudo_dice_before_crf", 1),
        ("and after them", "pseudo_dice_after_crf", 1),
    ):
        values = by_round(found["active-dsal"], key)
        yield [title, *(cell(values[labels], digits) for labels in rounds.values())]


def page(found: Scores) -> str:
    """docs/results.md, with each marked table written afresh."""
    tables = {
        "paper": paper(found),
        "readings": readings(found),
        "acdc": acdc(found),
        "t-test": t_test(found),
        "second-view": second_view(found),
        "isic": isic(found),
        "folders": folders(found),
        "recipe": changes(found, "short", RECIPE),
        "leads": changes(found, "brief", LEADS),
        "active": active(found, STRATEGIES | VARIANTS),
        "criterion": criterion(found),
        **{f"saving-{source}": saving(found, source) for source in SAVING},
    }

    def write(match: re.Match[str]) -> str:
        head, *rows = tables[match[1]]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])
        return f"<!-- {match[1]} -->\n\n{lines}\n<!-- end -->"

    text = PAGE.read_text(encoding="utf-8")
    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", write, text, flags=re.DOTALL)


def draw(found: Scores) -> None:
    if pairs(found):
        plots.boxes(ROOT / "docs/boxes.png", pairs(found), [scoring.COLUMNS[key] for key in FOUR])
    for source in SAVING:
        curves = {
            title: [one["rounds"] for one in runs]
            for name, (title, _) in SAVERS.items()
            if name != "full" and (runs := found[f"saving-{source}-{name}"])
        }
        if curves:
            plots.label_curves(ROOT / f"docs/saving-{source}.png", curves)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["[!pt]*"], metavar="PATTERN")
    parser.add_argument("--list", action="store_true", help="show the runs, and make none")
    parser.add_argument("--threads", type=int, default=1, help="for each run [%(default)s]")
    parser.add_argument("--jobs", type=int, help="runs at once [as many as fill the cores]")
    parser.add_argument("--compile", action="store_true", help="pass it to each run")
    arguments = parser.parse_args(argv)
    options = arguments.threads, arguments.compile
    if arguments.list:
        for name, command in RUNS.items():
            print(f"{name:24}{'done' if stored(name) else 'not run':9}python {command}")
        return
    names = dict.fromkeys(n for pattern in arguments.patterns for n in RUNS if fnmatch(n, pattern))
    if not names:
        sys.exit("Error: no run has such a name. See --list.")
    with ThreadPoolExecutor(
        arguments.jobs or max(1, torch.get_num_threads() // arguments.threads)
    ) as pool:
        made = list(pool.map(lambda n: bool(stored(n)) or make(n, *options), names))
    found = finished()
    PAGE.write_text(page(found), encoding="utf-8")
    draw(found)
    if failed := [name for name, ok in zip(names, made, strict=True) if not ok]:
        sys.exit(f"Error: these runs failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
