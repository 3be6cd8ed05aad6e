"""Which providers really load, found by running a model on each."""

from dataclasses import dataclass

import numpy as np

from fmx.core.errors import FmxError
from fmx.runtime.engines.devices import DEVICES, open_session
from fmx.runtime.engines.onnx_runtime.providers import PROVIDERS
from fmx.runtime.engines.openvino import PROVIDER
from fmx.runtime.engines.session import DeviceError, random_batch
from fmx.runtime.model_file import ModelFile

# A serialized graph of sin(conv(x)) + x; tests/runtime/test_devices.py builds the same bytes. A convolution runs
# inside cuDNN, so only the other two show whether ONNX Runtime has kernels of its own for this GPU.
TEST_MODEL = bytes.fromhex(
    "080a3a88010a110a01780a01771201632204436f6e763a000a0d0a0163120173220353696e3a000a100a01730a0178120179"
    "22034164643a001201672a13080108010801080110012204000000404201775a1c0a017812170a15080112110a0312014e0a"
    "0208010a0208040a020804621c0a017912170a15080112110a0312014e0a0208010a0208040a02080442040a001012"
)


@dataclass(frozen=True)
class Diagnosis:
    device: str
    provider: str
    works: bool
    problem: str | None = None  # the cause and the cure


def diagnose() -> list[Diagnosis]:
    model = ModelFile.from_bytes(TEST_MODEL, "the test model")
    x, results = random_batch(model, 1), []
    for device in DEVICES:
        provider = PROVIDERS.get(device, PROVIDER)
        try:
            if not np.allclose(open_session(model, device).run(x), np.sin(2 * x) + x, atol=0.05):
                raise DeviceError(device, "it computes a wrong result", "use another --device")
            results.append(Diagnosis(device, provider, True))
        except FmxError as error:
            results.append(Diagnosis(device, provider, False, str(error).removesuffix("; see fmx doctor")))
    return results
