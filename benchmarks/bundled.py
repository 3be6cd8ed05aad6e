"""The two bundled models, beside OpenVINO + NNCF INT8 on the bundled GoogLeNet."""

from types import SimpleNamespace

from benchmarks import subjects
from benchmarks.engines import Fmx
from benchmarks.googlenet import against_openvino
from fmx.runtime.model_file import EDGE_MODEL


def run(settings):
    model = subjects.googlenet(SimpleNamespace(work=settings.work, checkpoint=None))
    return against_openvino(model, settings, {"The edge model": Fmx(EDGE_MODEL)})
