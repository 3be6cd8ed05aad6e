import contextlib
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fmx.core.errors import FmxError
from fmx.server.inference_protocol import Signature, parse_request

SIGNATURE = Signature("m", "input", (1, 2, 2), "logits", ("a", "b"))
TENSORS = arrays("<f4", st.integers(1, 4).map(lambda n: (n, 1, 2, 2)), elements=st.floats(-1e6, 1e6, width=32))
JSON = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=6)


def message(tensor, **fields):
    return json.dumps({"inputs": [{"name": "input", "datatype": "FP32", "shape": tensor.shape} | fields]}).encode()


@given(TENSORS)
def test_binary_flat_and_nested_tensors_are_the_same(tensor):
    header = message(tensor, parameters={"binary_data_size": tensor.nbytes})
    bodies = [(header + tensor.tobytes(), str(len(header)))]
    bodies += [(message(tensor, data=data), None) for data in (tensor.tolist(), tensor.ravel().tolist())]
    for body, length in bodies:
        np.testing.assert_array_equal(parse_request(body, length, SIGNATURE, 4)[0], tensor)


@given(
    TENSORS,
    st.sampled_from(["name", "datatype", "shape", "data", "parameters"]),
    JSON,
    st.binary(),
    st.none() | st.text(),
)
def test_a_damaged_request_is_refused_or_well_formed(tensor, field, value, tail, length):
    header = message(tensor, **{"parameters": {"binary_data_size": tensor.nbytes}, field: value})
    for body, claimed in ((header, None), (header + tail, str(len(header))), (header + tensor.tobytes(), length)):
        with contextlib.suppress(FmxError):
            parsed = parse_request(body, claimed, SIGNATURE, 4)[0]
            assert parsed.shape[1:] == (1, 2, 2) and parsed.dtype == np.float32 and np.isfinite(parsed).all()
