"""How far a picture's features lie from those of the model's own pictures.

It is the Mahalanobis distance of the normalised features that the classifier reads. Only the directions that vary most
keep their own variance, and the rest share one, so that the distance costs two thin matrix products.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fmx.core.errors import FmxError
from fmx.graph import graphs
from fmx.graph.appending import Appender
from fmx.optimizer.least_squares import Moments

_CLASSIFIERS = ("Gemm", "MatMul", "Conv", "QGemm", "QLinearMatMul", "QLinearConv", "MatMulInteger", "FusedGemm")
# Tuned on ResNet-18, MobileNetV3 and ViT-Tiny, fine-tuned on flowers, against every other one of 500 ImageNet photos.
_MOST_DIRECTIONS, _MOST_WEIGHTS, _RIDGE = 128, 70_000, 0.01
_RECTIFIED = 0.2  # features whose least is no further below zero than this share of their greatest
_MOST_FEATURES = 4096


def features_of(logits: ir.Value, add: Appender) -> ir.Value:
    """Return the row that the last layer with weights reads."""
    node = logits.producer()
    while node is not None and node.op_type not in _CLASSIFIERS:
        node = next(filter(None, (each.producer() for each in graphs.operands(node))), None)
    if node is None:
        raise FmxError("calibrate needs a network that ends in a linear layer or a convolution")
    features = graphs.operand(node)
    value = add.cast(features, ir.DataType.FLOAT)
    if "Conv" in node.op_type:
        value = add("GlobalAveragePool", value)
    elif graphs.channel_count(features) > _MOST_FEATURES:
        value = add("Slice", value, [0], [graphs.channel_count(features)], [1], [_stride(features)])
    return value if "Gemm" in node.op_type else add("Flatten", value)


def _stride(features: ir.Value) -> int:
    return -(-graphs.channel_count(features) // _MOST_FEATURES)


@dataclass(frozen=True)
class Strangeness:
    takes_roots: bool  # rectified features are skewed, and their square roots are nearer to a normal distribution
    mean: np.ndarray
    directions: np.ndarray  # each scaled by the root of how much it is shortened
    scale: float = 1.0
    shift: float = 0.0

    @classmethod
    def fitted(cls, features: np.ndarray) -> "Strangeness":
        takes_roots = bool(-features.min() < _RECTIFIED * features.max())
        moments = Moments().add(_normalised(features, takes_roots))
        variances, directions = np.linalg.eigh(moments.covariance)
        variances = variances.clip(0) + _RIDGE * variances.mean() + 1e-12
        width = len(variances)
        count = max(1, min(_MOST_DIRECTIONS, _MOST_WEIGHTS // width, width - 1, len(features) // 4))
        discounts = np.sqrt((1 - np.sqrt(variances[: max(1, width - count)].mean() / variances[-count:])).clip(0))
        return cls(takes_roots, moments.mean, directions[:, -count:] * discounts)

    def scaled_for(self, features: np.ndarray, percentile: float) -> "Strangeness":
        """Make it 0 for the median of these, and 1 at that percentile, so that two networks can share a limit."""
        centred = _normalised(features, self.takes_roots) - self.mean
        distances = np.square(centred - centred @ self.directions @ self.directions.T).sum(axis=1)
        median, high = np.percentile(distances, (50, percentile))
        scale = 1 / max(float(high - median), 1e-9)
        return replace(self, scale=scale, shift=-scale * float(median))

    def column(self, features: ir.Value, add: Appender, threshold: float) -> ir.Value:
        """Add the steps that give each picture's strangeness, less the threshold."""
        if self.takes_roots:
            features = add("Sqrt", add("Relu", features))
        centred = add("Sub", add("LpNormalization", features, axis=1, p=2), self.mean)
        # A difference of two sums of squares would need one product fewer, but would not survive 16-bit arithmetic.
        whitened = add("Sub", centred, add("MatMul", add("MatMul", centred, self.directions), self.directions.T))
        return add("Gemm", add("ReduceSumSquare", whitened, [1]), [[self.scale]], [self.shift - threshold])


def _normalised(features: np.ndarray, takes_roots: bool) -> np.ndarray:
    features = np.sqrt(features.clip(0)) if takes_roots else features
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-30)
