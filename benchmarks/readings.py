"""sadt.py under another reading of the paper, for the table "Which reading?" of docs/results.md.

    python benchmarks/readings.py READING [the flags of sadt.py] --out FOLDER

A run folder does not record the reading, so give each its own --out.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import data  # noqa: E402
import sadt  # noqa: E402


def majority(dsscl_loss):
    """A deep pixel takes the commonest label of its 4 x 4 cell, not that of one point in it."""

    def changed(cfg, student, teacher2, maps, teacher_maps, Y):
        side, values = Y.shape[1] // maps[0].shape[1], Y.unique()
        votes = F.avg_pool2d((Y[:, None] == values[:, None, None]).float(), side)
        cells = values[votes.argmax(dim=1)].repeat_interleave(side, 1).repeat_interleave(side, 2)
        rest = student, teacher2, maps, teacher_maps
        deep = dsscl_loss(replace(cfg, lambda_s=0), *rest, cells)
        return deep + dsscl_loss(replace(cfg, lambda_d=0), *rest, Y)

    return changed


def specks(entropy_filter):
    """What the largest-component rule turned into background is never filtered."""

    def changed(probs, beta_t):
        Y_hat = probs.argmax(dim=1).byte()
        removed = data.largest_components(Y_hat, probs.shape[1]) != Y_hat
        return entropy_filter(probs, beta_t) | removed

    return changed


def decoded(self_train):
    """The pool also disturbs the deep map that the student goes on to decode, as in UniMatch."""

    def changed(cfg, run, student, *rest):
        def disturb(_, inputs):
            if inputs[0].requires_grad:  # not in a teacher, nor in validation
                pixels = inputs[0].permute(0, 2, 3, 1)
                f = sadt.perturb(pixels.flatten(1, 2).float(), cfg.k)
                return f.view(pixels.shape).permute(0, 3, 1, 2).to(pixels.dtype)

        with student.unet.trunk.enlarge[2].register_forward_pre_hook(disturb):
            return self_train(cfg, run, student, *rest)

    return changed


READINGS = {  # each one's change, and the function that it changes
    "majority": (majority, "dsscl_loss"),
    "specks": (specks, "entropy_filter"),
    "decoded": (decoded, "self_train"),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in READINGS or "--out" not in sys.argv:
        sys.exit(f"{__doc__}\nThe readings: {', '.join(READINGS)}.")
    change, name = READINGS[sys.argv[1]]
    setattr(sadt, name, change(getattr(sadt, name)))
    sadt.main(sys.argv[2:])
