"""The model files that the suites compare. Each is built once, in the work folder."""

import subprocess
import sys

from fmx.core.files import sha256
from fmx.graph import graphs
from fmx.graph.simplification import PLAIN_BRANCHES, run_passes
from fmx.models.checkpoints import BUNDLED_CHECKPOINT

FMX = [sys.executable, "-m", "fmx"]


def built(path, *arguments):
    if not path.exists():
        subprocess.run([*FMX, *map(str, arguments), "-o", path], check=True, stdout=sys.stderr)
    return path


def googlenet(settings):
    """The export of --checkpoint, or else of the bundled GoogLeNet."""
    checkpoint = settings.checkpoint or BUNDLED_CHECKPOINT
    return built(settings.work / f"googlenet-{sha256(checkpoint)[:8]}.onnx", "export", checkpoint)


def pretrained(settings, name):
    return built(settings.work / f"{name.partition('.')[0]}.onnx", "export", "--arch", f"timm:{name}")


def optimized(model, data, target="cpu"):
    return built(model.with_suffix(f".{target}.onnx"), "optimize", "-m", model, "--data", data, "--target", target)


def quantized(model, data):
    return built(model.with_suffix(".int8.onnx"), "optimize", "-m", model, "--data", data, "--no-prune")


def for_peers(model):
    """Peers get each activation next to its convolution, as PyTorch exports it and as they fuse it best."""
    graph, path = graphs.deserialize(model.read_bytes()), model.with_suffix(".plain.onnx")
    run_passes(graph, PLAIN_BRANCHES)
    path.write_bytes(graphs.serialize(graph))
    return path


def stock(module, shape, path):
    """What `torch.onnx.export` gives, with none of fmx's passes."""
    from fmx.export.tracing import trace

    path.write_bytes(graphs.serialize(trace(module, shape)[0]))
    return path
