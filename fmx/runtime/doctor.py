"""Which providers really load, found by running a model on each."""

from dataclasses import dataclass

from fmx.core.errors import FmxError
from fmx.runtime.engines.devices import DEVICES, open_session
from fmx.runtime.engines.onnx_runtime.providers import PROVIDERS
from fmx.runtime.engines.openvino import PROVIDER
from fmx.runtime.model_file import ModelFile

# A serialized ONNX graph of one 1x1 convolution; tests/runtime/test_devices.py builds the same bytes.
ONE_CONVOLUTION = bytes.fromhex(
    "080a3a670a110a01780a01771201792204436f6e763a001201672a13080108010801080110012204000000404201775a1c0a"
    "017812170a15080112110a0312014e0a0208010a0208040a020804621c0a017912170a15080112110a0312014e0a0208010a"
    "0208040a02080442040a001012"
)


@dataclass(frozen=True)
class Diagnosis:
    device: str
    provider: str
    works: bool
    problem: str | None = None  # the cause and the cure


def diagnose() -> list[Diagnosis]:
    model = ModelFile.from_bytes(ONE_CONVOLUTION, "the test model")
    results = []
    for device in DEVICES:
        provider = PROVIDERS.get(device, PROVIDER)
        try:
            open_session(model, device).warm_up(1)
            results.append(Diagnosis(device, provider, True))
        except FmxError as error:
            results.append(Diagnosis(device, provider, False, str(error).removesuffix("; see fmx doctor")))
    return results
