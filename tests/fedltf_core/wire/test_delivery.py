import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedltf_core.wire.flower_internals import LARGEST_PIECE, packed, unpacked


@given(st.lists(st.sampled_from([0, 3, LARGEST_PIECE // 10, LARGEST_PIECE // 4]), max_size=4))
def test_packing_keeps_every_record_and_no_piece_outgrows_a_slow_link(sizes):
    arrays = {
        f"a{n}": ArrayRecord({"x": Array(np.arange(size, dtype="f4"))})
        for n, size in enumerate(sizes)
    }
    content = RecordDict({**arrays, "report": ConfigRecord({"notes": [], "data": "", "images": 3})})

    sent = packed(content)

    assert len(sent["packed"]["records"]) < LARGEST_PIECE + 1000
    assert dict(unpacked(sent)) == dict(content)


@given(st.binary(max_size=20) | st.integers(0, 9))
def test_a_damaged_pack_raises_nothing(damaged):
    content = RecordDict({"packed": ConfigRecord({"records": damaged}), "large": ArrayRecord()})
    assert "large" in unpacked(content)
