"""Ways to learn features from two views of each image, by their names in the group `ssl`."""

from client_app.objectives.base import Objective
from client_app.objectives.byol import Byol
from client_app.objectives.fedema import FedEma
from client_app.objectives.moco import Moco
from client_app.objectives.simclr import SimClr
from client_app.objectives.simsiam import SimSiam

OBJECTIVES: dict[str, type[Objective]] = {
    "byol": Byol,
    "simclr": SimClr,
    "simsiam": SimSiam,
    "moco_v1": Moco,
    "moco_v2": Moco,
    "fedema": FedEma,
}
