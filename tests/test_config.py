"""Config files as people write them, layouts by name, and their mistakes."""

import pytest
import torch
from helpers import ROOT

from nanolook import train
from nanolook.cli.summary import count_parameters, describe
from nanolook.config import ModelConfig
from nanolook.kvcache import CacheShape, KVCache
from nanolook.storage.config_file import KEYS, load_config

CONFIG = """model:
  num_hidden_layers: 4
  sharing: lckv
  layer_types: 0_1_1_2  # not the number 74
data:
  train: café 数据.txt
train:
  lr: 3e-4
"""


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        "\ufeff" + CONFIG,
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("\n", "\n\n"),
        CONFIG.strip(),
    ],
)
def test_a_config_as_people_save_it(tmp_path, text):
    path = tmp_path / "my run.yaml"
    path.write_bytes(text.encode())
    config = load_config(path)
    assert (config.model["layer_types"], config.train.lr) == ("0_1_1_2", 3e-4)
    assert (config.data.train, config.train.out_dir) == (("café 数据.txt",), "out/my run")


def test_overrides():
    overrides = ["model.layer_types=0_1_1_1_1_2", "train.lr=1e-5", "data.train=[a, b c]"]
    config = load_config("tiny_lckv", overrides)
    assert config.model["layer_types"] == "0_1_1_1_1_2"
    assert (config.train.lr, config.data.train) == (1e-5, ("a", "b c"))


@pytest.mark.parametrize(
    "content, named",
    [
        (b"train:\n  stpes: 3", "train.stpes; did you mean train.steps"),
        (b"model:\n  lr: 3", "did you mean train.lr"),
        (b"train:\n  lr: 1\n  lr: 2", "line 3: duplicate key lr"),
        (b"train:\n\tlr: 1", "not tabs"),
        ("train:\n  lr:\xa01".encode(), "line 2: a no-break space"),
        ("train:\n\xa0\xa0lr: 1".encode(), "line 2: a no-break space"),
        (b"train:\n  steps: many", "train.steps is 'many'"),
        (b"train:\n  lr: nan", "train.lr"),
        (b"train:\n  lr: 1\n  # caf\xe9", "line 3: not valid UTF-8"),
        ("train:\n  lr: 1".encode("utf-16"), "UTF-16"),
        (b"format_version: 2", "format version 2"),
        (b"train: " + b"[" * 5000, "nested"),
        (b"#" * 70000, "over 65,536 bytes"),
        (b"", "expected the sections"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_fails_before_any_work(tmp_path, monkeypatch, refusal, content, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_bytes(content)
    assert named in refusal(train, "run.yaml")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "overrides, named",
    [
        ("sharing=lckv layer_types=0_1_2", "3 entries but num_hidden_layers is 6"),
        ("sharing=lckv layer_types=0_1_3_1_2_0", "entry 2 is '3'"),
        ("sharing=index layer_types=0_1_2_3_4_6", "entry 5 is '6'"),
        ("sharing=lckv layer_types=0_2_1_1_2_0", "entries [1, 4]"),
        ("sharing=lckv layer_types=0_1_1_1_2_0 target_layer=-1", "set target_layer to 4"),
        ("sharing=lckv layer_types=0_1_1_1_1_0", "mark one layer with 2"),
        ("sharing=cla layer_types=1_2_1_2_1_2", "entry 0 is 1"),
        ("layer_types=0_1_1_1_2_0", "set sharing"),
        ("layer_types=sandwich-top", "number of producers"),
        ("layer_types=pizza-top-7", "1 to 6 producers"),
    ],
)
def test_a_wrong_layout(refusal, overrides, named):
    assert named in refusal(train, "tiny", *(f"model.{each}" for each in overrides.split()))


@pytest.mark.parametrize(
    "name, sources",
    {
        "pizza-bottom": "0_1_2_2_2_2_2_2_2_2_2_2",
        "pizza-middle": "0_1_6_6_6_6_6_6_6_6_6_6",
        "pizza-top": "0_1_11_11_11_11_11_11_11_11_11_11",
        "sandwich-bottom": "0_1_1_1_1_1_1_1_1_1_1_11",
        "sandwich-middle": "0_5_5_5_5_5_5_5_5_5_5_11",
        "sandwich-top": "0_10_10_10_10_10_10_10_10_10_10_11",
        "lasagna-bottom": "0_0_0_0_4_4_4_4_8_8_8_8",
        "lasagna-middle": "0_0_0_0_5_5_5_5_9_9_9_9",
        "lasagna-top": "0_0_0_0_7_7_7_7_11_11_11_11",
    }.items(),
)
def test_the_nine_names_and_their_cache(name, sources):
    config = ModelConfig(hidden_size=64, num_hidden_layers=12, layer_types=f"{name}-3")
    assert str(config.layout) == sources
    shared, standard = (
        sum(
            tensor.nbytes
            for tensor in KVCache(CacheShape(each, torch.float32, 2, 100)).storage.values()
        )
        for each in (config, config.with_layout())
    )
    assert shared * 12 == standard * 3
    assert "(25% of standard)" in describe(config, torch.float32)


def test_a_sliding_producer_keeps_only_its_sliding_window():
    config = ModelConfig(
        num_hidden_layers=3, sharing="index", layer_types="0s_1s_1", sliding_window=8
    )
    cache = KVCache(CacheShape(config, torch.float32, 1, 100, max_nodes=2, max_staged=2))
    assert [k.shape[2] for k, _ in cache.kv.values()] == [7 + 2, 100 + 2]


SIZED = [p for p in sorted((ROOT / "configs").glob("*.yaml")) if not load_config(p).train.init_from]


@pytest.mark.parametrize("path", SIZED, ids=lambda p: p.stem)
def test_a_bundled_config_has_the_size_in_its_name(path):
    low, high = {"50m": (48e6, 52e6), "1b": (1.07e9, 1.11e9)}.get(
        path.stem.split("_")[0], (1e6, 2e6)
    )
    assert low < count_parameters(ModelConfig(**load_config(path).model)) < high


def test_every_key_is_in_the_manual():
    manual = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    manual += (ROOT / "docs/layouts.md").read_text(encoding="utf-8")
    assert not [key for key in KEYS if f"`{key.split('.')[1]}`" not in manual]
