"""BatchNorm as scaffolding: added to a network that has none for training, and folded away afterwards."""

import copy

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class _Normalised(nn.Sequential):
    pass


def add_batch_norm(network: nn.Module) -> None:
    """Replace the bias of each convolution that has one with a BatchNorm."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            layer.bias = None
            network.set_submodule(name, _Normalised(layer, nn.BatchNorm2d(layer.out_channels)))


def fold_batch_norm(network: nn.Module) -> nn.Module:
    """Return a copy in the original layout that computes what `network` does in eval mode."""
    folded = copy.deepcopy(network).eval()
    for name, layer in list(folded.named_modules()):
        if isinstance(layer, _Normalised):
            convolution, norm = layer
            assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
            folded.set_submodule(name, fuse_conv_bn_eval(convolution, norm))
    return folded
