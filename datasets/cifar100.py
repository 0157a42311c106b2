"""CIFAR-100, with its 100 fine labels or its 20 coarse ones."""

from bench import DatasetEntry, Download, cifar_sources, hub_source

HUB_SHA256 = {
    "train": "694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23",
    "test": "98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68",
}
ARCHIVE = Download("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85")
ARCHIVE_MD5 = {
    "train": "16019d7e3df5f24257cddd939b257f8d",
    "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
    "meta": "7973b15100ade9c7d40fb424638fde48",
}


def _make_entry(name: str, num_classes: int, label_column: str, coarse_label_column: str | None) -> DatasetEntry:
    revision = "aadb3af77e9048adbea6b47c21a81e47dd092ae5"
    return DatasetEntry(
        name=name,
        description=f"60,000 colour photographs of 32 x 32 in {num_classes} classes",
        credit="Alex Krizhevsky, Vinod Nair and Geoffrey Hinton (2009)",
        shape=(3, 32, 32),
        outputs=num_classes,
        per_class={"train": 50_000 // num_classes, "test": 10_000 // num_classes},
        folders=("cifar100", "cifar100/cifar100", "cifar-100", "CIFAR100"),
        mirror=True,
        sources=(
            hub_source("uoft-cs/cifar100", revision, "cifar100", HUB_SHA256, label_column, coarse_label_column),
            *cifar_sources(ARCHIVE, "cifar-100-python", ARCHIVE_MD5, label_column, coarse_label_column),
        ),
    )


FINE = _make_entry("cifar100", 100, "fine_label", "coarse_label")
COARSE = _make_entry("cifar100-coarse", 20, "coarse_label", None)
