"""Fashion-MNIST. Its file names match those of MNIST, but only Fashion-MNIST has balanced classes."""

from bench import DatasetEntry, hub_source, idx_sources

HUB_REVISION = "531be5e2ccc9dba0c201ad3ae567a4f3d16ecdd2"
HUB_SHA256 = {
    "train": "a5769a70af055b15ada8bd3dad9057557554fdd30e17cba45e7ef0f8bf79c5bb",
    "test": "fb36d8b5b74a491bce99357dcee62a32d347a356ea2a35d1c9057e7a7435ca5a",
}
IDX_MD5 = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")

FASHION_MNIST = DatasetEntry(
    name="fashion-mnist",
    description="70,000 grey pictures of clothes, 28 x 28, in 10 classes",
    credit="Zalando Research (2017), MIT licence",
    shape=(1, 28, 28),
    outputs=10,
    per_class={"train": 6000, "test": 1000},
    # The last path is the install directory of the Debian package dataset-fashion-mnist.
    folders=(
        "fashion-mnist",
        "fashion_mnist",
        "fashion_mnist/fashion_mnist",
        "FashionMNIST/raw",
        "/usr/share/datasets/fashion-mnist",
    ),
    mirror=False,  # No horizontal flip, because all shoes have the same orientation.
    sources=(
        hub_source("zalando-datasets/fashion_mnist", HUB_REVISION, "fashion_mnist", HUB_SHA256, "label"),
        *idx_sources("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com", IDX_MD5, CLASSES),
    ),
)
