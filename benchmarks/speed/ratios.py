"""Some times, each against another one from the same run. Nothing else may be running."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measure import machine, verdict

_FEDLTF = (sys.executable, "-m", "fedltf")
_SHORT = ("run", "device=cpu", "pretrain.rounds=1", "probe.rounds=2", "finetune.rounds=1")
_PLUS = ("run", "device=cpu", "method=fedltf_plus", "preset=cpu", "noise.rate=0.7")
_BACKBONE = "timm/resnet18.a1_in1k"
_TEN_LINES = f"""
import sys, timm, torch, torchvision
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
model = timm.create_model("hf-hub:{_BACKBONE}", pretrained=True, num_classes=0).eval()
transform = timm.data.create_transform(128, crop_pct=1)  # The size that `fedltf train` takes.
images = torchvision.datasets.ImageFolder(sys.argv[1], transform)
with torch.inference_mode():
    features = torch.cat([model(x) for x, _ in torch.utils.data.DataLoader(images, 32)])
print(cross_val_predict(LogisticRegression(max_iter=1000), features, images.targets))
LogisticRegression(max_iter=1000).fit(features, images.targets)
"""


def seconds(*command: object, out: Path, checkout: Path | None = None, **variables: str) -> float:
    """Time a command with an empty cache of images and features, and the usual threads."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    own = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_", "MKL_"))}
    own |= {"FEDLTF_CACHE": str(out / "cache"), "PYTHONPATH": str(checkout or Path.cwd())}
    own |= variables
    started = time.monotonic()
    with (out / "log").open("w") as log:
        subprocess.run(list(map(str, command)), cwd=out, env=own, stdout=log, check=True)
    print(f"{out.name}: {(took := time.monotonic() - started):.1f} s", flush=True)
    return took


def beside_a_busy_process(out: Path, earlier: Path) -> dict[str, tuple[float, float]]:
    short = *_FEDLTF, *_SHORT, "report.draw=false"
    before = seconds(*short, out=out / "earlier", checkout=earlier)
    alone = seconds(*short, out=out / "alone")
    spinning = seconds(*short, out=out / "spinning", GOMP_SPINCOUNT="300000")  # libgomp's own.
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            beside = seconds(*short, out=out / "beside")
        finally:
            busy.kill()
    return {
        "beside a busy process": (beside / alone, 2.5),
        "alone, against threads that spin": (alone / spinning, 1.05),
        "alone, against the earlier checkout": (alone / before, 1.05),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.ratios", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["busy", "train", "plus"])
    parser.add_argument("--images", type=Path, required=True, help="photographs in class folders")
    parser.add_argument("--earlier", type=Path, required=True, help="a checkout of 4c30670")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    given = parser.parse_args()
    out, images, earlier = given.out.resolve(), given.images.resolve(), given.earlier.resolve()
    print(machine(), flush=True)
    ratios = beside_a_busy_process(out, earlier) if "busy" in given.parts else {}
    if "train" in given.parts:
        frozen = "device=cpu", f"model.name={_BACKBONE}", "finetune.rounds=0"
        ours = seconds(*_FEDLTF, "train", images, *frozen, out=out / "train")
        script = seconds(sys.executable, "-c", _TEN_LINES, images, out=out / "ten-lines")
        ratios["fedltf train"] = ours / script, 0.9
    if "plus" in given.parts:
        ours = seconds(*_FEDLTF, *_PLUS, out=out / "plus")
        before = seconds(*_FEDLTF, *_PLUS, out=out / "plus-earlier", checkout=earlier)
        ratios["fedltf_plus"] = ours / before, 0.75
    return verdict({f"{k}: at most {most}: {x:.2f}": x <= most for k, (x, most) in ratios.items()})


if __name__ == "__main__":
    sys.exit(main())
