"""CIFAR-10."""

from bench import DatasetEntry, Download, cifar_sources, hub_source

HUB_SHA256 = {
    "train": "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
    "test": "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
}
ARCHIVE = Download("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a")
ARCHIVE_MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
    "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
}

CIFAR10 = DatasetEntry(
    name="cifar10",
    description="60,000 colour photographs of 32 x 32 in 10 classes",
    credit="Alex Krizhevsky, Vinod Nair and Geoffrey Hinton (2009)",
    shape=(3, 32, 32),
    outputs=10,
    per_class={"train": 5000, "test": 1000},
    folders=("cifar10", "cifar10/plain_text", "cifar-10", "CIFAR10"),
    mirror=True,
    sources=(
        hub_source("uoft-cs/cifar10", "0b2714987fa478483af9968de7c934580d0bb9a2", "plain_text", HUB_SHA256, "label"),
        *cifar_sources(ARCHIVE, "cifar-10-batches-py", ARCHIVE_MD5, "label"),
    ),
)
