"""ResNet-18 with a stem for small images: one 3 x 3 convolution, and no early downsampling.

python -m bench run --models resnet18
"""

from torch import nn

from bench import ModelEntry


def build(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    import timm

    model = timm.create_model("resnet18", in_chans=input_shape[0], num_classes=outputs)
    model.conv1 = nn.Conv2d(input_shape[0], 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model


RESNET18 = ModelEntry(
    name="resnet18",
    build=build,
    description="timm's ResNet-18 with a stem for small images",
    images_only=True,
    altered="a 3 x 3 stem without stride or pooling",
)
