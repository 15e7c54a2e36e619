"""DSAL's rounds, with a simulated oracle and with a person."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import dsal
import metrics
from support import formats, pairing
from support.campaign import verdict
from support.conftest import (
    LEARNS,
    SHORT,
    WITH_CRF,
    folder,
    label,
    needs_crf,
    same_weights,
    save,
    scan,
    table,
    train,
)
from support.oracle import Oracle


@pytest.mark.parametrize("strategy", dsal.Strategy.__args__)
def test_every_strategy_spends_its_budget(strategy):
    words = ["--data", folder(24, 0), "--initial", 5, "--weak-from", 2, "--strategy", strategy]
    spent = [row["labelled"] for row in train(dsal, *words)["rounds"]]
    pool = len(json.loads(Path("out/config.json").read_text())["cases"]["pool"])
    assert spent == ([5 + pool] * 3 if strategy == "full" else [5, 7, 9])


def test_the_pool_runs_out(capsys):
    results = train(dsal, "--data", folder(), "--initial", 5, "--k-strong", 99, "--rounds", 5)
    assert len(results["rounds"]) == 2 and results["finished"]
    printed = capsys.readouterr()
    assert "pool has run out" in printed.err and "round   labelled images" in printed.out


def test_dsal_records_how_well_mean_dsc_ranks_the_pool():
    train(dsal, "--data", folder(24, 0), *LEARNS[dsal])
    query = torch.load("out/checkpoint.pt", weights_only=True)["once"]["query 1"]
    scores, row = query["scores"], table("out/rounds.csv")[1]
    dsc, area, dice = ([s[k] for s in scores.values()] for k in ("mean_dsc", "area", "true_dice"))
    expected = {
        "correlation_with_area": np.corrcoef(stats.rankdata([dsc, area], axis=1))[0, 1],
        "correlation_with_dice": np.corrcoef(stats.rankdata([dsc, dice], axis=1))[0, 1],
        "pool_dice": 100 * np.mean(dice),
        "queried_dice": 100 * np.mean([scores[name]["true_dice"] for name in query["strong"]]),
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected)
    assert metrics.rank_correlation([1, 2, 3], [5, 5, 5]) is None


@needs_crf
def test_dsal_sees_only_the_labels_that_it_paid_for():
    first = train(dsal, "--data", folder(24, 0), *WITH_CRF, out="a")
    assert [row["pseudo_labelled"] for row in first["rounds"]] == [0, 3, 3] and first["crfs"]
    once = torch.load("a/checkpoint.pt", weights_only=True)["once"]
    cases = json.loads(Path("a/config.json").read_text())["cases"]
    asked = once["query 1"]["strong"] + once["query 2"]["strong"]
    assert set(once["weak Dice 1"]) <= set(once["query 2"]["scores"])  # still in the pool
    assert not once["weak labels 1"], "a round's masks leave the checkpoint with it"
    for name in {*cases["pool"], *cases["test"]} - set(asked):
        save(f"own/masks/{name}.png", 255 * scan(99)[1])
    assert train(dsal, "--data", "own", *WITH_CRF, out="b")["crfs"] == first["crfs"]
    assert same_weights("a", "b")


def test_pseudo_labels_fill_their_share_of_a_batch_however_many_they_are(monkeypatch):
    def spy(self, pseudo, *share):
        found = batches(self, pseudo, *share)
        if pseudo:
            pseudo_labelled = self.pool.of(pseudo).flatten(1).float()
            found.flips, found.degrees, found.zoom = "none", 0, 0
            drawn = found.sample(1000)[0].flatten(1)
            shares.append((torch.cdist(drawn, pseudo_labelled).amin(dim=1) < 0.5).float().mean())
        return found

    shares, batches = [], Oracle.training_set
    monkeypatch.setattr(Oracle, "training_set", spy)
    train(dsal, "--data", folder(24, 0), *LEARNS[dsal], "--weak-share", 0.8)
    assert shares == pytest.approx([0.8, 0.8], abs=0.05)


def test_rsna_protocol_stops_early():
    folder(19, 0, "datasets/rsna")
    words = "--data rsna --rounds 1 --lr 0 --patience 2 --steps 99 --round-steps 99".split()
    assert [row["labelled"] for row in train(dsal, *words)["rounds"]] == [10, 12]
    assert [row["step"] for row in table("out/log.csv")] == "2 4 6 3 6 9".split()


@pytest.mark.parametrize("kind, depth", [("png", 1), ("nii.gz", 3)])
def test_a_person_labels_round_by_round(kind, depth, capsys):
    root = folder(labelled=5, unlabelled=15, kind=kind)
    words = [*SHORT[dsal], "--data", "own", "--oracle", "human", "--k-strong", "6"]

    def call():
        before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
        dsal.main(words)
        assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}
        (out,) = Path("runs").iterdir()
        results = json.loads((out / "results.json").read_text())
        return out, [row["labelled"] // depth for row in results["rounds"]], results["finished"]

    out, *progress = call()
    assert progress == [[5], False] and "Your turn" in capsys.readouterr().out
    queue = table(out / "queue/round-1/queue.csv")
    assert [row["rank"] for row in queue] == list("123456")
    for row in queue:
        assert formats.measure(Path(row["draft"])).shape == (depth, 40, 48)
        assert Image.open(row["overlay"]).mode == "RGB"
        shutil.move(row["draft"], "own/masks")
    assert call()[1:] == ([5], False) and "copies of drafts" in capsys.readouterr().err

    for row in queue[:5]:  # now 10 masks, which would give a new run a test set
        label(int(row["case"][1:]), kind=kind)
    assert call()[1:] == ([5, 10], False)
    second = [row["case"] for row in table(out / "queue/round-2/queue.csv")]
    assert not set(second) & {row["case"] for row in queue[:5]}
    label(int(second[0][1:]), kind=kind)
    assert call()[1:] == ([5, 10, 11], True)
    assert {row["split"] for row in table(out / "cases.csv")} == {"val"}


def campaign(*words):
    """One call. The labels of each round, and the cases now queued."""
    dsal.main([*SHORT[dsal], "--data", "own", "--oracle", "human", *map(str, words)])
    (out,) = Path("runs").iterdir()
    rounds = json.loads((out / "results.json").read_text())["rounds"]
    queue = out / f"queue/round-{len(rounds)}/queue.csv"
    return [row["labelled"] for row in rounds], table(queue) if queue.exists() else []


def test_the_queue_is_what_remains_and_keeps_a_draft_that_was_worked_on():
    folder(5, 6)
    first, second = campaign()[1]
    corrected = save(second["draft"], 255 * scan(99)[1]).read_bytes()
    Path(first["image"]).unlink()
    queue = campaign()[1]
    assert len(queue) == 2 and first["case"] not in [row["case"] for row in queue]
    assert not Path(first["draft"]).exists() and not Path(first["overlay"]).exists()
    assert Path(second["draft"]).read_bytes() == corrected
    shutil.rmtree(Path(first["draft"]).parents[2])
    assert campaign()[1] == queue and all(Path(row["draft"]).exists() for row in queue)


def test_a_campaign_goes_on_after_its_pool_or_its_rounds_have_run_out(capsys):
    folder(5, 1, kind="nii.gz")
    shutil.copy(campaign()[1][0]["draft"], "own/masks")
    assert campaign()[0] == [15]
    Path("own/accepted.list").write_text("c05")
    assert campaign() == ([15, 18], [])
    (
        Path("own").rename("moved"),
        folder(8, 1, kind="nii.gz"),
        shutil.copy("moved/accepted.list", "own"),
    )
    assert campaign()[0] == [15, 18, 24]
    label(8, kind="nii.gz")
    folder(0, 11, kind="nii.gz")
    assert campaign() == ([15, 18, 24, 27], []) and "add --rounds 4" in capsys.readouterr().out
    assert len(campaign("--rounds", 4, "--k-strong", 1)[1]) == 1


def test_a_campaign_keeps_held_out_patients_and_later_lists_out_of_training():
    folder(5, 3)
    campaign()
    cases = json.loads(next(Path("runs").glob("*/config.json")).read_text())["cases"]
    for kind, pixels in zip(("images", "masks"), scan(60), strict=True):
        save(f"own/{kind}/{min(cases['val'])}_visit2.png", pixels)
    label(5), label(6), Path("own/test.list").write_text("c06")
    assert campaign()[0] == [5, 6]
    Path("own/test.list").write_text("c05")
    with pytest.raises(SystemExit, match="'c05' is listed for test"):
        campaign()


def test_a_campaign_is_found_after_a_field_is_added_and_a_default_changed(monkeypatch):
    folder(5, 3)
    campaign(), label(5)
    fields = [("novel", int, 1), ("alpha_l", float, 0.2)]
    monkeypatch.setattr(
        dsal, "Config", dataclasses.make_dataclass("C", fields, bases=(dsal.Config,))
    )
    seen, loss = set(), dsal.deep_loss
    monkeypatch.setattr(dsal, "deep_loss", lambda cfg, *a: seen.add(cfg.alpha_l) or loss(cfg, *a))
    assert campaign()[0] == [5, 6] and seen == {0.1}


def test_what_the_lists_leave_out_never_joins_a_campaign():
    folder(8, 2)
    for split, names in dict(train="c00 c01 c02", val="c03", test="c04").items():
        Path(f"own/{split}.list").write_text("\n".join(names.split()))
    assert campaign()[0] == campaign()[0] == [4]
    label(8)
    assert campaign()[0] == [4, 5]


def test_from_no_masks_validation_is_drawn_by_lot_and_never_trained_on(monkeypatch, capsys):
    def answer(queue):
        for row in table(f"out/queue/{queue}/queue.csv"):
            assert Path(row["copy"]).read_bytes() == Path(row["image"]).read_bytes()
            label(int(row["case"][1:]))
            asked[row["for"]].add(row["case"])

    folder(0, 60)
    asked, trained, batches = {"training": set(), "validation": set()}, set(), Oracle.training_set

    def spy(self, pseudo, *share):
        trained.update(self.run.scans["labelled"].cases, self.labels, pseudo)
        return batches(self, pseudo, *share)

    monkeypatch.setattr(Oracle, "training_set", spy)
    words = [
        *SHORT[dsal],
        *LEARNS[dsal],
        *"--data own --oracle human --initial 10 --k-strong 5 --steps 40 --out out".split(),
    ]
    for queue in "round-0", "round-1", "round-2":
        dsal.main(words), answer(queue)
    dsal.main(words)
    results = json.loads(Path("out/results.json").read_text())
    assert [row["labelled"] for row in results["rounds"]] == [10, 15, 20] and results["finished"]
    by_lot = sorted((case.lot(0), case.name) for case in pairing.cases_in(Path("own")))
    assert asked["validation"] == {name for _, name in by_lot[:4]}
    assert asked["validation"] == {row["case"] for row in table("out/cases.csv")}
    assert asked["training"] <= trained and not asked["validation"] & trained
    scores = [
        float(row["mean_dsc"])
        for row in table("out/queue/round-1/queue.csv")
        if row["for"] == "training"
    ]
    assert len(scores) == 4 and all(0 <= score <= 1 for score in scores)

    # The gain is that of the last model over round 0's, on the same cases.
    Path("first").mkdir(), shutil.copy("out/rounds/0.pt", "first/model.pt")
    dsal.main("--predict own --out first".split())
    before = {row["case"]: float(row["dice"]) for row in table("first/predictions/cases.csv")}
    gains = [float(row["dice"]) - before[row["case"]] for row in table("out/cases.csv")]
    low, high = stats.ttest_1samp(gains, 0).confidence_interval(0.9)
    expected = dict(dice=np.mean(gains), low=low, high=high, cases=4, since=10)
    assert results["gain"] == pytest.approx(expected, abs=1e-3)
    by_round = [float(row["val_dice"]) for row in table("out/rounds.csv")]
    assert by_round[-1] - by_round[0] == pytest.approx(np.mean(gains), abs=1e-3)
    assert "From 10 labels to 20" in capsys.readouterr().out


@pytest.mark.parametrize(
    "low, high, cases, words",
    [
        (-1, 1.5, 30, "stopped"),
        (-1, 1.5, 4, "uncertain"),
        (-1, 4, 30, "uncertain"),
        (1, 5, 30, "still pay."),
    ],
)
def test_labels_have_stopped_paying_only_where_a_real_gain_is_ruled_out(low, high, cases, words):
    assert words in verdict(dict(low=low, high=high, cases=cases))


def test_a_corrected_mask_makes_a_round_once_even_with_nothing_left_to_ask(capsys):
    folder(5, 1)
    campaign(), label(5)
    assert campaign()[0] == [5, 6]
    save("own/masks/c05.png", 255 * scan(5)[1], compress_level=0)  # only saved again
    assert campaign()[0] == [5, 6]
    (out,) = Path("runs").iterdir()
    shutil.copytree(out, "before"), save("own/masks/c05.png", 255 * scan(99)[1])
    assert (
        campaign()[0] == [5, 6, 6] and "corrected mask(s), such as 'c05'" in capsys.readouterr().out
    )
    assert not same_weights(out, "before") and campaign()[0] == [5, 6, 6]


def test_spread_takes_one_case_from_each_cluster_and_never_one_twice():
    features = torch.eye(2).repeat_interleave(torch.tensor([20, 3]), dim=0) + 0.01 * torch.randn(
        23, 2
    )
    assert [n >= 20 for n in dsal.spread(features, 2)] == [False, True]
    assert len({*dsal.spread(torch.ones(5, 3), 4)}) == 4
