"""`fmx inspect`. It works on a device too: only a file that does not carry its own tables needs the onnx package."""

from dataclasses import dataclass
from importlib.util import find_spec

from fmx.core.card import Card
from fmx.core.extras import install_line
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.runtime.model_file import BLOCKS_KEY, Block, Layer, ModelFile
from fmx.runtime.stages import SECOND_STAGE


@dataclass(frozen=True)
class Inspection:
    model: str
    card: Card | None
    size_bytes: int
    layers: list[Layer]
    blocks: list[Block]

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def flops(self) -> int:
        """Of the slowest picture, if there are two stages."""
        return sum(layer.flops for layer in self.layers)

    @property
    def second_stage_flops(self) -> int:
        return sum(layer.flops for layer in self.layers if layer.name.startswith(SECOND_STAGE))


def inspect(model: StrPath | None = None) -> Inspection:
    """Describe a model file. FLOPs count two for each multiply-add of a convolution or matrix product, per picture."""
    file = ModelFile.read(model)
    return Inspection(str(file.path), file.card, len(file.content), *_tables(file))


def _tables(file: ModelFile) -> tuple[list[Layer], list[Block]]:
    if BLOCKS_KEY not in file.header.metadata and find_spec("onnx_ir"):
        from fmx.graph import graphs, layer_table

        return layer_table.describe(graphs.tidy(graphs.deserialize(file.content)))
    if file.layers:
        return file.layers, file.blocks
    log.warning(
        f"{file.path} has no layer table, so its shapes and counts need an extra. Run: {install_line('export')}"
    )
    return [Layer(node.name, node.op_type, (), 0, 0) for node in file.header.nodes()], []
