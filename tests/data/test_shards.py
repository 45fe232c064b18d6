import gzip
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2rt.data.dataset import open_dataset
from gpt2rt.data.shards import ShardWriter, Tokens

IDS = np.arange(1000) * 50 + 7


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + np.asarray(ids, dtype).tobytes()


@pytest.mark.parametrize(
    ("vocab_size", "header"), [(65_536, (20240520, 1, "<u2")), (65_537, (20240801, 7, "<u4"))], ids=["narrow", "wide"]
)
def test_shards_are_written_in_llm_cs_formats(tmp_path, vocab_size, header):
    ids = np.array([0, 1, vocab_size - 1, 2, 3], np.uint32)
    writer = ShardWriter(tmp_path, "train", vocab_size, shard_tokens=3)
    writer.write(ids)
    assert [path.read_bytes() for path in writer.finish()] == [llm_c(ids[:3], *header), llm_c(ids[3:], *header)]
    assert open_dataset(tmp_path).train.read(0, 5).tolist() == ids.tolist()


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), max_size=6))
def test_writes_and_truncations_act_as_on_a_list(tmp_path_factory, operations):
    folder, expected = tmp_path_factory.mktemp("shards"), []
    writer = ShardWriter(folder, "train", 1000, shard_tokens=5)
    for number, (written, taken_back) in enumerate(operations):
        writer.write(np.arange(written) + 100 * number)
        expected += range(100 * number, 100 * number + written)
        del expected[max(len(expected) - taken_back // 2, 0) :]
        writer.truncate(len(expected))
    tokens = Tokens(writer.finish())
    assert len(tokens.shards) == len(list(folder.iterdir()))
    for start in range(len(expected)):
        assert tokens.read(start, len(tokens) - start).tolist() == expected[start:]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("train.bin", lambda path: IDS.astype("<u2").tofile(path)),
        ("fineweb_train_000001.bin", lambda path: path.write_bytes(llm_c(IDS))),
        ("edufineweb_train_000001.npy", lambda path: np.save(path, IDS.astype("<u2"))),
        ("tokens.npy", lambda path: np.save(path, IDS.astype(">i8").reshape(10, 100))),
    ],
)
def test_other_tools_shards(tmp_path, name, write):
    write(tmp_path / name)
    for path in (tmp_path, tmp_path / name):
        dataset = open_dataset(path)
        assert dataset.train.read(0, len(dataset.train)).tolist() == IDS.tolist()
        assert dataset.tokenizer is None and not len(dataset.val)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "train.bin")
    with pytest.raises(ValueError, match="not a regular file"):
        open_dataset(tmp_path)


def test_names_decide_the_split(tmp_path):
    names = ["train_2", "train_10", "train_1", "medieval", "Val", "train_set_valid", "test", ".hidden"]
    for number, name in enumerate(names):
        (tmp_path / f"{name}.bin").write_bytes(llm_c([number]))
    dataset = open_dataset(tmp_path)
    assert dataset.train.read(0, len(dataset.train)).tolist() == [3, 2, 1, 0]
    assert dataset.val.read(0, len(dataset.val)).tolist() == [4, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (llm_c(IDS)[:-2], "promises 1,000 tokens"),
        (llm_c(IDS, magic=20240326, version=3), "no token shard we know"),
        (b"", "is empty"),
        (bytes(12) + llm_c(IDS)[12:], "no magic number"),
        (b"\1\2\3", "odd number of bytes"),
        (IDS.astype("<u4").tobytes(), "wider than uint16"),
        (IDS.astype("<i8").tobytes(), "wider than uint16"),
        (gzip.compress(llm_c(IDS)), "archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x93NUMPY\1\0", "damaged"),
        (b"\x93NUMPY\1\0\6\0{[]:1}", "damaged"),
        (b"\x93NUMPY\1\0\6\0{1:(2,", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "train.bin").write_bytes(content)
    with pytest.raises(ValueError, match=rf"train\.bin.*{message}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("array", [IDS * 1.0, IDS.astype(object), IDS.reshape(10, 100).T])
def test_an_array_that_is_not_rows_of_ids_is_refused(tmp_path, array):
    np.save(tmp_path / "train.npy", array)
    with pytest.raises(ValueError, match=r"train\.npy"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("bad", [-1, 300])
def test_an_id_outside_the_vocabulary_is_located(tmp_path, bad):
    np.save(tmp_path / "train.npy", [1, 2, 299, bad, 4])
    with pytest.raises(ValueError, match=rf"train\.npy: token 3 has id {bad}"):
        open_dataset(tmp_path).train.read(1, 4, vocab_size=300)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"version": None}, "no format version"),
        ({"shards": {"train": ["../train.bin"], "val": []}}, "damaged"),
        ({"shards": None}, "damaged"),
        ({"statistics": {}}, "damaged"),
        ({"shards": {"train": ["train.bin", "train.bin"], "val": []}}, "counts 1,000 train tokens.* hold 2,000"),
        ({"shards": {"train": ["bare.bin"], "val": []}}, "lost its header"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, manifest, message):
    (tmp_path / "train.bin").write_bytes(llm_c(IDS))
    IDS.astype("<u2").tofile(tmp_path / "bare.bin")
    statistics = {"train_tokens": 1000, "val_tokens": 0, "dropped": {}}
    whole = {"version": 1, "shards": {"train": ["train.bin"], "val": []}, "statistics": statistics}
    (tmp_path / "dataset.json").write_text(json.dumps(whole | manifest))
    with pytest.raises(ValueError, match=message):
        open_dataset(tmp_path)
