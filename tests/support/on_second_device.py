"""Make whole runs on the make-believe GPU, in the folder that is named. Print each one's name."""

import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import fedltf
from fedltf_core.storage.reviews import Review, now, write_reviews
from server_app.records.checkpoints import Checkpoints
from tests.support.findings import joined, make_findings
from tests.support.second_device import GPU, GpuTensor, second_device
from tests.support.user_data import make_sites, write_table

HEAD_OF_ITS_OWN = """
from torch import nn
from torch.nn.functional import cross_entropy

def train(site):
    head = nn.Linear(3, 3)
    site.fit(lambda rows: cross_entropy(head(site.logits(rows)), site.labels[rows]), also=[head])
"""
OWN_METHOD = "{defaults: [fedavg, _self_], train: {type: own, code: own}}"


def main(root):
    (root / "methods/method").mkdir(parents=True)
    (root / "methods/method/own.yaml").write_text(OWN_METHOD)
    (root / "methods/method/own.py").write_text(HEAD_OF_ITS_OWN)
    reviews = [Review(f"north/bag/scan{n}.png", "boot" if n else "bag", time=now()) for n in (0, 1)]
    write_reviews(
        root / "reviews.csv", [*reviews, Review("south/bag/scan14.png", "bag", kind="spot_check")]
    )
    paths, marks = make_findings(root / "findings", 40)
    rows = [{"path": path, "label": joined(x)} for path, x in zip(paths, marks, strict=True)]
    table = write_table(root / "findings/labels.csv", rows)
    usual = "preset=smoke", "report.draw=false", "data.image_size=8", "precision=fp32"
    sites = (
        "data=sites",
        f"data.path={make_sites(root / 'images')}",
        f"data.reviews={root / 'reviews.csv'}",
    )
    cases = {
        **{name: (f"method={name}", *sites) for name in sys.argv[2:]},
        "coteaching": ("method=coteaching", "train.forget_rate=0.2", *sites),
        "own": (f"config_dir={root / 'methods'}", "method=own", *sites),
        "findings": (
            *("method=fedltf_plus", "finetune.rounds=0", "partition.sites=1"),
            *("data=table", f"data.labels={table}"),
        ),
    }
    save = Checkpoints.save

    def stop_at_the_second(self, checkpoint):
        save(self, checkpoint)
        if checkpoint.record.position.number == 2:
            raise KeyboardInterrupt

    with second_device():
        with pytest.raises(RuntimeError, match="mixes"):
            torch.ones(2).to(GPU) + torch.ones(2)
        for name, overrides in cases.items():
            before, run = GpuTensor.operations, root / name
            with (
                patch.object(Checkpoints, "save", stop_at_the_second),
                pytest.raises(KeyboardInterrupt),
            ):
                fedltf.run(*usual, *overrides, f"output_dir={run}", quiet=True)
            assert fedltf.resume(run, quiet=True).summary["status"] == "completed"
            assert GpuTensor.operations > before + 100
            on_gpu, on_cpu = (
                fedltf.load_model(run, device=x).predict_proba(root / "images")
                for x in ("auto", "cpu")
            )
            assert on_gpu == pytest.approx(on_cpu, abs=1e-4)
            print(name)


main(Path(sys.argv[1]))
