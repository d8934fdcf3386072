"""Use a trained model."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fedltf.deploy.layout import latest_site_run
from fedltf_core.errors import DataError, SettingsError, suggestion
from fedltf_core.hardware import choose_hardware, inference_batch_size
from fedltf_core.images.decoding import ImageSource, decode
from fedltf_core.images.formats import image_files
from fedltf_core.storage.model_file import read_calibration, read_model
from fedltf_core.storage.page import interval_text
from fedltf_core.thresholds import FEWEST_IMAGES, Curves, probability_text

Images = ImageSource | Iterable[ImageSource]


class Answer(NamedTuple):
    """What the model makes of one image. With `is_alarm`, a threshold gave it its class."""

    number: int
    probabilities: NDArray[np.float32]
    is_unfamiliar: bool
    is_alarm: bool


class Classifier:
    """A trained model, as `load_model` returns it.

    Attributes:
        classes: The class names, in the order of the module's outputs.
        predicts: `class`, `grade` or `findings`.
        thresholds: By finding, the probability from which it is named.
        module: The plain network, in eval mode. It takes floats from 0 to 1 of shape
            (batch, channels, image_size, image_size) and returns logits.
        even_classes: Whether the probabilities assume that all classes are equally common; None
            if the file does not say.
    """

    def __init__(self, path: Path, device: str) -> None:
        network, spec = read_model(path := latest_site_run(path) or path)
        self._calibration = read_calibration(path)
        self._hardware = choose_hardware(device, "fp32")
        self._hardware.warn_of_fallback()
        self._network = self._hardware.place(network)
        self.module: torch.nn.Module = self._network
        self.classes, self.even_classes = list(spec.classes), self._calibration.even_classes
        self.target, self.predicts = spec.target, spec.predicts
        self.thresholds = dict(zip(spec.classes, spec.thresholds or (), strict=False))
        self.channels, self.image_size = spec.channels, spec.image_size
        self._preprocessing = spec.preprocessing

    def predict(
        self,
        paths_or_images: Images,
        *,
        sensitivity: Mapping[str, float] | None = None,
        answer_all: bool = False,
    ) -> list[str | None]:
        """Return the class of each image file, PIL image or array, or of each image in a folder.

        Findings come as `a|b`, or as `No Finding`.

        Args:
            sensitivity: By class, the share of its images that must get its name.
            answer_all: Label unfamiliar images too. They otherwise get None.
        """
        answers = self.answers(map(self.pixels, _each_image(paths_or_images)), sensitivity)
        return [self.label(each, answer_all=answer_all) for each in answers]

    def predict_proba(self, paths_or_images: Images) -> NDArray[np.float32]:
        """Return probabilities of shape (images, classes); a row sums to 1, unless of findings.

        A model trained on noisy labels is less sure than it is right: compare these values
        between images, and do not read them as calibrated probabilities.
        """
        answers = self.answers(map(self.pixels, _each_image(paths_or_images)))
        rows = [each.probabilities for each in answers]
        return np.array(rows, np.float32).reshape(-1, len(self.classes))

    def threshold(self, name: str, sensitivity: float) -> float:
        """Return the class's probability from which that share of its images is found."""
        return (
            self._curves_for(name, sensitivity).at(self.classes.index(name), sensitivity).threshold
        )

    def describe_threshold(self, name: str, sensitivity: float) -> str:
        curves, number = self._curves_for(name, sensitivity), self.classes.index(name)
        point, found = curves.at(number, sensitivity), curves.interval(number, sensitivity)
        return (
            f"An image is {self.target.alarm_name(number)} from a probability of "
            f"{probability_text(point.threshold)}. Going by {curves.images(number):,.0f} images of "
            f"it, that finds {interval_text(found, 0)} of them, and raises an alarm for "
            f"{point.false_alarms:.0%} of the others."
        )

    def _curves_for(self, name: str, sensitivity: float) -> Curves:
        if name not in self.classes:
            raise SettingsError(f"The model has no class {name}. {suggestion(name, self.classes)}")
        if not 0 < sensitivity < 1:
            raise SettingsError(
                f"A sensitivity of {sensitivity:g} is not between 0 and 1. Give one such as 0.95."
            )
        curves, number = self._calibration.curves, self.classes.index(name)
        if self.predicts == "grade" and not number:
            raise SettingsError(f"Every image is {name} or worse. Name a higher grade.")
        if not (curves and curves.has_curve(number)):
            raise DataError(
                f"The model has no threshold for {name}. That needs {FEWEST_IMAGES} images of the "
                "class and of others that were scored by folds or a holdout, without "
                "privacy.epsilon. Train again, with more images or with data.holdout=0.1."
            )
        return curves

    def pixels(self, source: ImageSource) -> NDArray[np.uint8]:
        return decode(source, self._preprocessing)

    def answers(
        self, images: Iterable[NDArray[np.uint8]], sensitivity: Mapping[str, float] | None = None
    ) -> Iterator[Answer]:
        """Judge the `pixels` of images, a batch at a time."""
        thresholds, axes = (
            torch.full((len(self.classes),), torch.nan).double(),
            self._calibration.axes,
        )
        for name, share in (sensitivity or {}).items():
            threshold = self.threshold(name, share)
            thresholds[self.classes.index(name)] = threshold
        images = iter(images)
        while batch := list(islice(images, inference_batch_size(self.image_size))):
            features = self._hardware.outputs(self._network.backbone, np.stack(batch))
            logits = self._network.head(features.to(self._hardware.device)).detach().cpu()
            numbers, alarms = self.target.with_alarms(logits, thresholds)
            kinds = self.target.kinds(numbers)
            strange = (
                axes.are_unfamiliar(features, kinds).tolist() if axes else [False] * len(batch)
            )
            shown = self.target.probabilities(logits).numpy()
            yield from map(Answer, numbers.tolist(), shown, strange, alarms.tolist())

    def label(self, answer: Answer, *, answer_all: bool) -> str | None:
        """An alarm stands even for an unfamiliar image, since a rare defect may look so."""
        is_given = answer_all or answer.is_alarm or not answer.is_unfamiliar
        return self.target.text(answer.number) if is_given else None


def load_model(path: str | os.PathLike[str], *, device: str = "cpu") -> Classifier:
    """Load a model file, or the model of a run or of a site. Raises DataError if it is none."""
    return Classifier(Path(path).expanduser(), device)


def _each_image(given: Images) -> Iterator[ImageSource]:
    for each in _as_images(given):
        is_folder = isinstance(each, str | os.PathLike) and os.path.isdir(each)
        yield from image_files([Path(str(each))]) if is_folder else [each]


def _as_images(given: Images) -> Iterable[ImageSource]:
    """Tell one image from a batch of them."""
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu().numpy()
    if not isinstance(given, np.ndarray):
        return [given] if isinstance(given, str | os.PathLike | Image.Image) else given
    if given.dtype.kind in "OU":
        return list(given.flat)
    if given.ndim == 3 and given.shape[0] == 3 and given.shape[2] not in (1, 3, 4):
        raise DataError(
            f"An array of shape {given.shape} could be one colour image or three grey ones. "
            "Give a list of images."
        )
    one_image = given.ndim < 3 or (given.ndim == 3 and given.shape[2] in (1, 3, 4))
    return [given] if one_image else list(given)
