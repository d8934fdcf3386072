"""The content of diagnostics.json: what a report shows beyond summary.json and metrics.jsonl.

It holds no image and no path.
"""

from pydantic import BaseModel

from fedltf_core.storage.files import JsonFile
from server_app.records.run_folder import RunFolder


class Embedding(BaseModel):
    """Test images laid out by t-SNE. `phases` are those that ended with these features."""

    phases: list[str]
    points: list[tuple[float, float]]
    labels: list[int]


class Diagnostics(JsonFile):
    """The content of diagnostics.json.

    Attributes:
        given_counts, true_counts: Each site's images by class.
        holdout: `ClassCounts.counts` of the held-out images.
        label_confusion: The same images by given label (rows) and predicted class (columns).
        confidences: `confidence_histogram` of the images behind the headline figure.
        measured: The fields after this one are filled in, as far as the data allows.
        confusion: The test images by true class (rows) and predicted class (columns).
    """

    given_counts: dict[str, list[int]] = {}
    holdout: list[list[float]] = []
    label_confusion: list[list[int]] = []
    confidences: list[list[float]] = []
    measured: bool = False
    true_counts: dict[str, list[int]] = {}
    confusion: list[list[int]] = []
    embeddings: list[Embedding] = []

    @classmethod
    def of(cls, folder: RunFolder) -> "Diagnostics":
        return cls.read(folder.diagnostics) or cls()
