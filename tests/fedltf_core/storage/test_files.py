import gzip

from fedltf_core.storage import files


def test_a_long_log_is_put_aside_and_loses_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LONGEST_LOG_BYTES", 20)
    for number in range(30):
        files.append_to_log(tmp_path / "sent.jsonl", str(number))

    current, *aside = sorted(tmp_path.iterdir())
    whole = b"".join(gzip.decompress(each.read_bytes()) for each in aside) + current.read_bytes()
    assert list(map(int, whole.split())) == list(range(30))
    assert current.stat().st_size < 25
    assert {each.stat().st_mode & 0o777 for each in (current, *aside)} == {0o600}


def test_a_folder_that_everyone_shares_is_not_closed(tmp_path):
    tmp_path.chmod(0o1777)
    assert files.private_folder(tmp_path).stat().st_mode & 0o777 == 0o777
