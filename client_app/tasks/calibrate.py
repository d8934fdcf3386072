"""Measure the encoder's BatchNorm statistics on plain images.

Those that stage 1 leaves describe augmented views, which the later stages never see.
"""

from itertools import islice

from torch.optim.swa_utils import update_bn

from client_app.job import Job
from fedltf_core.hardware import inference_batch_size
from fedltf_core.protocol import Report
from fedltf_core.training import shuffled_batches

_ENOUGH_IMAGES = 512


def calibrate(job: Job) -> Report:
    encoder = job.loaded(lambda: job.network().backbone, job.models["encoder"])
    batch_size = inference_batch_size(job.order.model.image_size)
    batches = shuffled_batches(len(job.data), batch_size, 1, job.generator("batches"))
    with job.hardware.autocast():
        update_bn(map(job.pixels, islice(batches, _ENOUGH_IMAGES // batch_size)), encoder)
    return job.report({"encoder": encoder})
