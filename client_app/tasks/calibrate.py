"""Measure the encoder's BatchNorm statistics on plain images.

Those that stage 1 leaves describe augmented views, which the later stages never see.
"""

import math

from torch.optim.swa_utils import update_bn

from client_app.job import Job
from fedltf_core.hardware import inference_batch_size
from fedltf_core.training.loop import shuffled_rows
from fedltf_core.wire.protocol import TaskResult

_ENOUGH_IMAGES = 512


def calibrate(job: Job) -> TaskResult:
    """Send the encoder back with the statistics of up to 512 of the site's images."""
    encoder = job.models.load(job.models.new_backbone, job.models.weights["encoder"])
    batch_size = inference_batch_size(job.order.model.image_size)
    enough = batch_size * (_ENOUGH_IMAGES // batch_size)
    rows = shuffled_rows(len(job.train_set), job.generator("batches"))[:enough]
    # Every batch counts the same in the average, so none may be a small remainder.
    batches = rows.tensor_split(math.ceil(len(rows) / batch_size))
    with job.hardware.autocast():
        update_bn(map(job.train_set.pixels, batches), encoder)
    return job.result({"encoder": encoder})
