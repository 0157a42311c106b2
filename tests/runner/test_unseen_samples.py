"""With --weights, the test split excludes the samples that the checkpoint was trained or validated on."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bench
from bench.config.specs import SplitRule, SplitStrategy
from bench.data.dataset import SeenSampleMasks, exclude_seen_samples
from bench.data.splits import RowMetadata, split_rows
from bench.storage.checkpoints import SampleHashes
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.run_directory import get_checkpoint_path
from bench.tasks import REGRESSION

pytestmark = pytest.mark.usefixtures("no_html_report")
HASH_ARRAYS = st.lists(st.integers(0, 2**64 - 1), max_size=50).map(lambda values: np.array(values, np.uint64))
TABLE_OPTIONS = {"target": "price", "split": "random", "no_boosting": True}


@given(HASH_ARRAYS, HASH_ARRAYS)
def test_hash_set_contains_only_its_members(initial_hashes, added_hashes):
    other_hashes = np.random.default_rng(0).integers(2**64, size=1000, dtype=np.uint64)
    hash_set = SampleHashes.encode(initial_hashes).union(added_hashes)
    assert hash_set.contains(initial_hashes).all()
    assert hash_set.contains(added_hashes).all()
    assert not hash_set.contains(other_hashes).any()


@given(st.integers(0, 10**6), st.sampled_from(SplitStrategy), st.sampled_from([None, 3]), st.floats(0.05, 0.6))
def test_adjusted_split_has_no_leakage(seed, strategy, fold_count, seen_fraction):
    rng = np.random.default_rng(seed)
    row_count = 600
    keys = rng.integers(2**63, size=row_count).astype(np.uint64)
    groups = np.arange(row_count) // 3 if strategy is not SplitStrategy.RANDOM else np.zeros(row_count, int)
    rows = RowMetadata(rng.normal(size=row_count), keys, np.zeros(row_count, np.int8), groups)
    info = DataInfo("any", DatasetType.TABLE, REGRESSION, [1], 1, split=SplitRule(strategy))
    random_values = rng.random(row_count) / seen_fraction
    masks = SeenSampleMasks(random_values < 0.4, random_values < 0.5)
    original_split = split_rows(info, rows, fold_count, 0)
    split = exclude_seen_samples(info, rows, original_split, masks, bool(fold_count))
    assert all(map(len, split))
    assert not masks.seen[split.test].any()
    assert len(np.unique(np.concatenate(split))) == sum(map(len, split))
    if strategy is not SplitStrategy.RANDOM:
        assert not np.isin(groups[split.test], groups[split.seen]).any()
    elif not fold_count:
        assert len(split.test) == len(original_split.test)


def read_test_rows(result):
    """Return the row indices in the test splits of all folds of the run `result`."""
    return {row for path in (result.folder / "samples").glob("*-seed0*.npz") for row in np.load(path)["row"]}


def get_linear_checkpoint(result):
    return get_checkpoint_path(result.folder, "linear-seed0")


@pytest.fixture(scope="module")
def truncated_table_run(shared_run, house_table):
    """Return a run on the first 230 of the 240 rows."""
    return shared_run(dataset=house_table[:230], epochs=2, **TABLE_OPTIONS)


@pytest.fixture(scope="module")
def full_table_run(shared_run, house_table):
    return shared_run(dataset=house_table, **TABLE_OPTIONS)


@pytest.mark.parametrize(
    "options", [{"epochs": 0}, {"epochs": 1, "folds": 2}, {"epochs": 1, "log_target": True}], ids=str
)
def test_extended_table_is_tested_on_unseen_rows(run, truncated_table_run, house_table, options):
    result = run(dataset=house_table, weights=get_linear_checkpoint(truncated_table_run), **TABLE_OPTIONS | options)
    test_rows = read_test_rows(result)
    assert test_rows <= read_test_rows(truncated_table_run) | set(range(230, 240))
    assert len(test_rows) >= 46
    (info,) = result.results.datasets.values()
    assert "samples were removed from the test split" in info.notes[-1]


def test_fine_tuned_checkpoint_inherits_seen_samples(run, house_table):
    options = TABLE_OPTIONS | {"epochs": 1}
    parent_run = run(dataset=house_table[:120], **options)
    child_run = run(dataset=house_table[120:], weights=get_linear_checkpoint(parent_run), **options)
    test_rows = read_test_rows(run(dataset=house_table, weights=get_linear_checkpoint(child_run), **options))
    assert test_rows
    assert test_rows <= read_test_rows(parent_run) | {row + 120 for row in read_test_rows(child_run)}


def test_seen_images_are_excluded_at_other_image_size(run):
    def build(outputs):
        return nn.Sequential(nn.Conv2d(1, outputs, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    original_run = run(build, epochs=1)
    resized_run = run(build, epochs=1, image_size=12, weights=get_checkpoint_path(original_run.folder, "build-seed0"))
    assert read_test_rows(resized_run) == read_test_rows(original_run) != set()


def test_dataset_without_unseen_samples_is_rejected(run, full_table_run, house_table):
    seen_rows = house_table.drop(index=list(read_test_rows(full_table_run)))
    with pytest.raises(bench.BadInputError, match="too few test samples remain"):
        run(dataset=seen_rows, weights=get_linear_checkpoint(full_table_run), epochs=1, **TABLE_OPTIONS)


def test_fine_tuning_adapts_to_log_target(run, full_table_run, house_table):
    result = run(dataset=house_table, weights=get_linear_checkpoint(full_table_run), log_target=True, **TABLE_OPTIONS)
    assert result.summary.test_score[0] < 0.2


def test_fine_tuning_adapts_to_classification_target(run, full_table_run, house_table):
    table = house_table.assign(price=pd.qcut(house_table.price, 2, labels=["low", "high"]))
    result = run(dataset=table, weights=get_linear_checkpoint(full_table_run), **TABLE_OPTIONS)
    assert result.summary.test_score[0] > 0.8
