"""What the orders and replies of a run with secure sums carry, beside an Order or a result."""

import json
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt

from fedltf_core.privacy.masks import Words
from fedltf_core.privacy.secret_files import BinaryModel
from fedltf_core.privacy.signing import Key
from fedltf_core.privacy.sum_layout import SumLayout
from fedltf_core.privacy.sum_protocol import EncryptedShare, SignedKey
from fedltf_core.wire.protocol import Models

KEYS_TASK, UNMASK_TASK = "sum_keys", "unmask"  # Neither reads the site's data.
_OWN_FIELDS = ("site", "data_digest", "state_rounds", "inherited_state")  # Of an Order.
PartT = TypeVar("PartT", bound=BaseModel)


class SiteSet(BinaryModel):
    """The run's sites, with their public signing keys. Every order has it, except one for keys."""

    sites: dict[str, Key]


class Keys(BinaryModel):
    """The reply to an order for keys. `min_peers` is the least that the site accepts."""

    signing_key: Key
    next_key: SignedKey
    min_peers: NonNegativeInt


class UploadRequest(BinaryModel):
    """Makes an order's task part of a sum. `keys` are all the sites', for this attempt."""

    layout: SumLayout
    keys: dict[str, SignedKey]


class Upload(BinaryModel):
    """Goes with the masked words. `shares` are by holder; `images` and `notes` are a result's."""

    images: NonNegativeInt
    notes: list[str]
    shares: dict[str, EncryptedShare]
    next_key: SignedKey


class UnmaskRequest(BinaryModel):
    """The server's request for a site's shares.

    `key` is the site's own in the attempt that is meant, and `shares` are by sender.
    """

    key: Key
    shares: dict[str, EncryptedShare]


class Revealed(BinaryModel):
    """The site's share of each site's seed."""

    shares: dict[str, bytes]


class Declined(BinaryModel):
    """Why a site cannot go on with this attempt. `output` names a model or a statistic."""

    cause: Literal["used_key", "overflow", "not_finite"]
    output: str = ""


def with_parts(content: Mapping[str, Any], *parts: BaseModel) -> RecordDict:
    """Return the content with a record for each part, under the name of its class."""
    records = {type(x).__name__: ConfigRecord({"json": x.model_dump_json()}) for x in parts}
    return RecordDict({**content, **records})


def read_part(content: RecordDict, kind: type[PartT]) -> PartT | None:
    """Return None if the message has no such part."""
    record = content.config_records.get(kind.__name__)
    return None if record is None else kind.model_validate_json(str(record["json"]))


def common_order(content: RecordDict) -> str:
    """Return the order as it was sent, without the fields that may differ from site to site."""
    fields = json.loads(str(content.config_records["order"]["json"]))
    return json.dumps({name: value for name, value in fields.items() if name not in _OWN_FIELDS})


def upload_content(upload: Upload, words: Words) -> RecordDict:
    masked = ArrayRecord({name: Array(part) for name, part in words._asdict().items()})
    return with_parts({"masked": masked}, upload)


def read_words(content: RecordDict) -> Words:
    masked = content.array_records["masked"]
    return Words(masked["narrow"].numpy(), masked["wide"].numpy())


def flat_arrays(models: Models) -> dict[str, NDArray[Any]]:
    """Key the models' arrays `name/dtype`, as a SumLayout does."""
    return {f"{name}/{dtype}": x for name, parts in models.items() for dtype, x in parts.items()}


def as_models(arrays: Mapping[str, NDArray[Any]]) -> Models:
    """Undo `flat_arrays`."""
    models: Models = {}
    for key, array in arrays.items():
        name, _, dtype = key.rpartition("/")
        models.setdefault(name, {})[dtype] = array
    return models
