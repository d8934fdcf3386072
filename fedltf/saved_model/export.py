"""`fedltf export`: the model as one ONNX file."""

import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedltf.deploy.layout import latest_site_run
from fedltf.saved_model.output import refuse_image_or_model, write_out
from fedltf_core.errors import RunError, SettingsError, import_extra, suggestion
from fedltf_core.models import ModelSpec, Network
from fedltf_core.storage.model_file import MODEL_VERSION, Calibration, read_calibration, read_model

_SENSITIVITIES = (*(percent / 100 for percent in range(1, 100)), 0.995, 0.999)


def export_model(model: Path, file_format: str, out: Path) -> None:
    """Write the ONNX file, but only if its logits match the model's on random images."""
    if file_format.lower() != "onnx":
        raise SettingsError(
            f"There is no --format {file_format}. {suggestion(file_format, ['onnx'])}"
        )
    refuse_image_or_model(out, ".onnx")
    network, spec = read_model(model := latest_site_run(model) or model)
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    content = _as_onnx(network, spec, read_calibration(model))

    trial = torch.rand(3, *spec.preprocessing.shape, generator=torch.Generator().manual_seed(0))
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = network(trial).numpy()
    difference = np.abs(session.run(None, {"pixels": trial.numpy()})[0] - expected).max()
    if not difference <= 1e-3 * max(1, np.abs(expected).max()):
        raise RunError(
            f"The ONNX graph's logits are up to {difference:.3g} from the model's, so nothing was "
            "written. Use fedltf.load_model, or try with newer torch and onnxscript."
        )
    write_out(out, content)
    shape = ", ".join(map(str, ("batch", *spec.preprocessing.shape)))
    print(f"Wrote {out}: pixels from 0 to 1 of shape ({shape}) in, logits out.", file=sys.stderr)


def _as_onnx(network: Network, spec: ModelSpec, calibration: Calibration) -> bytes:
    for name in ("torch.onnx", "torch.fx.experimental.symbolic_shapes"):
        logging.getLogger(name).setLevel(logging.ERROR)
    inputs = (torch.zeros(2, *spec.preprocessing.shape),)
    shapes = ({0: torch.export.Dim("batch", max=2**31)},)  # PyTorch 2.6 needs a bound for slices.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network if torch.__version__ >= "2.9" else _decomposed(network, inputs, shapes),
                inputs,
                input_names=["pixels"],
                output_names=["logits"],
                dynamic_shapes=shapes,
                dynamo=True,  # Neither of these two is the default in PyTorch 2.6.
                optimize=True,
                verbose=False,
            )
    except RuntimeError as error:  # Both exporters' errors derive from it.
        raise RunError(
            f"PyTorch cannot export this network ({error.__cause__ or error!s:.300}). "
            "Use fedltf.load_model instead."
        ) from error
    assert program is not None
    # The exporter notes on every node the source lines, and so this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props.update(
        format_version=str(MODEL_VERSION),
        classes=json.dumps(spec.classes),
        predicts=json.dumps(spec.predicts),
        finding_thresholds=json.dumps(spec.thresholds),
        preprocessing=json.dumps(spec.preprocessing.as_dict()),
        even_classes=json.dumps(calibration.even_classes),
        thresholds=json.dumps(_thresholds(spec, calibration)),
    )
    return bytes(program.model_proto.SerializeToString())


def _thresholds(spec: ModelSpec, calibration: Calibration) -> dict[str, dict[str, float]]:
    """Give, by class and then by sensitivity, the probability from which to raise an alarm."""
    curves = calibration.curves
    return {
        name: {f"{share:g}": curves.at(number, share).threshold for share in _SENSITIVITIES}
        for number, name in enumerate(spec.classes)
        if curves and curves.has_curve(number)
    }


def _decomposed(network: Network, inputs: tuple[torch.Tensor], shapes: Any) -> Any:
    """Spell BatchNorm out as arithmetic, since the early ONNX exporter miscounts its outputs."""
    from torch._decomp import get_decompositions

    aten = torch.ops.aten
    norms = [aten._native_batch_norm_legit_no_training, aten._native_batch_norm_legit]
    exported = torch.export.export(network, inputs, dynamic_shapes=shapes, strict=False)
    return exported.run_decompositions(get_decompositions(norms))
