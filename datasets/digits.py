"""The handwritten digits dataset bundled with scikit-learn. It runs the full pipeline without a download."""

from pathlib import Path

from bench import DatasetEntry, Images, Source


def read(_: list[Path]) -> Images:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype("uint8")
    return Images(pixels, digits.target, ["train"] * len(pixels), [str(name) for name in digits.target_names])


DIGITS = DatasetEntry(
    name="digits",
    description="1,797 handwritten digits of 8 x 8; embedded, so no download",
    credit="E. Alpaydin and C. Kaynak (1998), UCI, as shipped with scikit-learn",
    shape=(1, 8, 8),
    outputs=10,
    sources=(Source(patterns=(), read=read),),
)
