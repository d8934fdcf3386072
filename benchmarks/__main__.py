"""List the benchmarks, or run the one that is named with the arguments that follow."""

import runpy
import sys

BENCHMARKS = {
    "paper": "Accuracy beside the FedLTF paper's, on MNIST, Fashion-MNIST and CIFAR",
    "plus": "fedltf_plus beside baselines that get its network and its time",
    "methods": "Every method on the bundled sample",
    "tuning": "Score candidate settings without the test set",
    "probe": "`fedltf train` on real sites, beside scikit-learn",
    "release": "Thresholds, unfamiliar images and a site's own layer",
    "review": "What reviews and spot checks gain",
    "findings": "Several findings and grades, beside scikit-learn and cleanlab",
    "photographs.fine_tuned": "Fine-tuning a pretrained ResNet-18 on CIFAR-10N",
    "privacy.leakage": "What the coordinator can learn",
    "privacy.accuracy": "What differential privacy costs",
    "speed.ratios": "Times against a busy machine, a short script and an earlier release",
    "speed.byol_step": "A BYOL step against a plain loop",
    "speed.scaling": "Time and memory for ten times the images",
    "speed.memory": "Memory as sites grow",
    "speed.review_page": "The review page with 100,000 images",
    "deployment.newcomer": "The README's deployment, against `fedltf train`",
    "deployment.drill": "A deployed run under cut links and killed processes",
    "gpu": "Check and time the GPU path",
    "compatibility": "Whether this checkout trains bit for bit as an earlier one did",
}

if __name__ == "__main__":
    if (name := "".join(sys.argv[1:2])) not in BENCHMARKS:
        print("Usage: python -m benchmarks NAME [--help]. docs/benchmarks.md names the data.\n")
        print("\n".join(f"{each:<24}{about}" for each, about in BENCHMARKS.items()))
        sys.exit(0 if name in ("", "-h", "--help") else 2)
    del sys.argv[1]
    runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
