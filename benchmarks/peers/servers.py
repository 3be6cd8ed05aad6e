"""The same model behind three other servers, each with a one-thread worker per core: KIND MODEL PORT."""

import io
import json
import os
import sys

import numpy as np
import onnxruntime as ort
from PIL import Image

# Worker processes import this file again, with other arguments.
KIND, MODEL, PORT = json.loads(os.environ.setdefault("PEER_ARGUMENTS", json.dumps(sys.argv[1:4])))
WORKERS = len(os.sched_getaffinity(0))


class Model:
    def __init__(self):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort.InferenceSession(MODEL, options)
        self.size = self.session.get_inputs()[0].shape[2:]

    def __call__(self, bodies):
        pictures = [
            Image.open(io.BytesIO(body)).convert("L").resize(self.size, Image.Resampling.BILINEAR) for body in bodies
        ]
        logits = self.session.run(None, {"input": np.stack(pictures)[:, None] / np.float32(255)})[0]
        scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        return [
            {"top": [{"index": int(i), "confidence": float(row[i])} for i in np.argsort(-row)[:5]]} for row in scores
        ]


if KIND == "fastapi":
    import uvicorn
    from fastapi import FastAPI, Request

    app, model = FastAPI(), Model()

    @app.post("/predict")
    async def predict(request: Request):
        return model([await request.body()])[0]

    def main():
        uvicorn.run("servers:app", host="127.0.0.1", port=int(PORT), workers=WORKERS, log_level="error")

elif KIND == "litserve":
    import litserve
    from fastapi import UploadFile

    class Api(litserve.LitAPI):
        def setup(self, device):
            self.model = Model()

        def decode_request(self, request: UploadFile):
            return request.file.read()

        def predict(self, bodies):
            return self.model(bodies)

    def main():
        server = litserve.LitServer(
            Api(max_batch_size=16, batch_timeout=0.001), accelerator="cpu", workers_per_device=WORKERS
        )
        server.run(host="127.0.0.1", port=int(PORT), log_level="error", generate_client_file=False)

else:
    import mosec

    class Worker(mosec.Worker):
        def __init__(self):
            self.model = Model()

        def deserialize(self, data):
            return data

        def forward(self, bodies):
            return self.model(bodies)

    def main():
        sys.argv[1:] = ["--address", "127.0.0.1", "--port", PORT, "--log-level", "error"]
        server = mosec.Server()
        server.append_worker(Worker, num=WORKERS, max_batch_size=16, max_wait_time=1, route="/predict")
        server.run()


if __name__ == "__main__":
    main()
