"""What fmx knows about each ONNX operator. Supporting another means adding a row."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir


@dataclass(frozen=True, kw_only=True)
class Operator:
    replay: str = ""  # a PyTorch function that takes the same inputs, or else a builder in replay.py
    keeps_channels: bool = False  # each output channel comes from the same input channel alone
    is_elementwise: bool = False
    commutes_with_scaling: bool = False  # scaling an input channel up scales that output channel alike
    is_monotonic: bool = False  # elementwise and never decreasing, so it commutes with Concat, Split and MaxPool
    int8: Literal["moves bytes", "has a kernel"] | None = None  # among operators without weights


OPERATORS = {
    "Conv": Operator(replay="windowed"),
    "Gemm": Operator(replay="gemm"),
    "MatMul": Operator(replay="torch.matmul"),
    "BatchNormalization": Operator(replay="batch_norm"),
    "Add": Operator(replay="torch.add", is_elementwise=True, int8="has a kernel"),
    "Sub": Operator(replay="torch.sub", is_elementwise=True),
    "Mul": Operator(replay="torch.mul", is_elementwise=True),
    "Div": Operator(replay="torch.div", is_elementwise=True),
    "Pow": Operator(replay="torch.pow", is_elementwise=True),
    "Sqrt": Operator(replay="torch.sqrt", is_elementwise=True),
    "Exp": Operator(replay="torch.exp", is_elementwise=True),
    "Log": Operator(replay="torch.log", is_elementwise=True),
    "Min": Operator(replay="min", is_elementwise=True),
    "Neg": Operator(replay="torch.neg", is_elementwise=True),
    "Identity": Operator(replay="torch.clone", is_elementwise=True, keeps_channels=True),
    "Relu": Operator(
        replay="torch.relu",
        is_elementwise=True,
        keeps_channels=True,
        commutes_with_scaling=True,
        is_monotonic=True,
        int8="has a kernel",
    ),
    "Clip": Operator(
        replay="torch.clamp", is_elementwise=True, keeps_channels=True, is_monotonic=True, int8="has a kernel"
    ),
    "Sigmoid": Operator(replay="torch.sigmoid", is_elementwise=True, keeps_channels=True, is_monotonic=True),
    "Tanh": Operator(replay="torch.tanh", is_elementwise=True, keeps_channels=True, is_monotonic=True),
    "LeakyRelu": Operator(replay="leaky_relu", is_elementwise=True, keeps_channels=True, commutes_with_scaling=True),
    "Elu": Operator(replay="elu", is_elementwise=True, keeps_channels=True),
    "Erf": Operator(replay="torch.erf", is_elementwise=True, keeps_channels=True),
    "HardSwish": Operator(replay="torch.nn.functional.hardswish", is_elementwise=True, keeps_channels=True),
    "HardSigmoid": Operator(replay="hard_sigmoid", is_elementwise=True, keeps_channels=True),
    "Softmax": Operator(replay="softmax"),
    "MaxPool": Operator(replay="windowed", keeps_channels=True, commutes_with_scaling=True, int8="moves bytes"),
    "AveragePool": Operator(replay="windowed", keeps_channels=True, commutes_with_scaling=True, int8="has a kernel"),
    "GlobalAveragePool": Operator(
        replay="global_pool", keeps_channels=True, commutes_with_scaling=True, int8="has a kernel"
    ),
    "GlobalMaxPool": Operator(replay="global_pool", keeps_channels=True, commutes_with_scaling=True),
    "Concat": Operator(replay="concat", commutes_with_scaling=True, int8="moves bytes"),
    "Split": Operator(int8="moves bytes"),
    "Slice": Operator(replay="slice", commutes_with_scaling=True, int8="moves bytes"),
    "LayerNormalization": Operator(replay="layer_norm"),
    "Resize": Operator(replay="resize"),
    "SpaceToDepth": Operator(replay="space_to_depth"),
    "Transpose": Operator(replay="transpose"),
    "Gather": Operator(replay="gather"),
    "Shape": Operator(replay="shape"),
    "Range": Operator(replay="range"),
    "Expand": Operator(replay="expand"),
    "Squeeze": Operator(replay="squeeze"),
    "Unsqueeze": Operator(replay="unsqueeze"),
    "ReduceMean": Operator(replay="reduce"),
    "ReduceSum": Operator(replay="reduce"),
    "ReduceMax": Operator(replay="reduce"),
    "LpNormalization": Operator(replay="normalize"),
    "TopK": Operator(replay="top_k"),
    "GatherND": Operator(replay="chosen_rows"),
    "Pad": Operator(replay="pad"),
    "Flatten": Operator(replay="flatten"),
    "Reshape": Operator(replay="reshape"),
}
_UNKNOWN = Operator()


def operator_of(node: ir.Node | None) -> Operator:
    return OPERATORS.get(node.op_type, _UNKNOWN) if node is not None and node.domain == "" else _UNKNOWN
