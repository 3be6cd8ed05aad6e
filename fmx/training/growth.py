"""Carry what a narrow network has learned into a wider one of the same kind."""

import torch
from torch import Tensor, nn

from fmx.models.googlenet import Inception

_INCEPTION_PATHS = (("p1_1",), ("p2_1", "p2_2"), ("p3_1", "p3_2"), ("p4_2",))


@torch.no_grad()
def embed(narrow: nn.Module, wide: nn.Module) -> None:
    """Make `wide` compute what `narrow` does. In both, a BatchNorm must follow each convolution.

    The added channels keep their random weights, and the old channels start out ignoring them.
    """
    _embed(narrow, wide, None)


def _embed(narrow: nn.Module, wide: nn.Module, places: Tensor | None) -> Tensor | None:
    """`places` says where a Concat put the old input channels; None means first. Return the same for the output."""
    if isinstance(narrow, Inception):
        return _embed_inception(narrow, wide, places)
    if isinstance(narrow, nn.Conv2d | nn.Linear):
        assert isinstance(wide, nn.Conv2d | nn.Linear)
        outputs, inputs = narrow.weight.shape[:2]
        # The optimizer's steps are relative, so added channels must weigh as much as old ones.
        wide.weight *= narrow.weight.flatten(1).norm(dim=1).mean() / wide.weight.flatten(1).norm(dim=1).mean()
        wide.weight[:outputs] = 0
        wide.weight[:outputs, slice(inputs) if places is None else places] = narrow.weight
        if narrow.bias is not None and wide.bias is not None:
            wide.bias[:outputs] = narrow.bias
        return None
    if isinstance(narrow, nn.BatchNorm2d):
        for name in ("weight", "bias", "running_mean", "running_var"):
            getattr(wide, name)[: narrow.num_features] = getattr(narrow, name)
    for narrow_child, wide_child in zip(narrow.children(), wide.children(), strict=True):
        places = _embed(narrow_child, wide_child, places)
    return places


def _embed_inception(narrow: nn.Module, wide: nn.Module, places: Tensor | None) -> Tensor:
    offset, outputs = 0, []
    for names in _INCEPTION_PATHS:
        narrow_path, wide_path = (nn.Sequential(*map(block.get_submodule, names)) for block in (narrow, wide))
        _embed(narrow_path, wide_path, places)
        outputs.append(offset + torch.arange(_width(narrow_path)))
        offset += _width(wide_path)
    return torch.cat(outputs)


def _width(path: nn.Module) -> int:
    return [layer.out_channels for layer in path.modules() if isinstance(layer, nn.Conv2d)][-1]
