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
        self.recipe = json.loads(self.session.get_modelmeta().custom_metadata_map["fmx"])["preprocessing"]
        self.mean, self.std = (255 * np.array(self.recipe[key], np.float32)[:, None, None] for key in ("mean", "std"))

    def pixels(self, body):
        """As torchvision's transforms do it, without loading PyTorch."""
        image, side = Image.open(io.BytesIO(body)), self.recipe["size"][0]
        if self.recipe["channels"] == 1:
            return np.asarray(image.convert("L").resize((side, side), Image.Resampling.BILINEAR))[None]
        scale = int(side / self.recipe["crop"]) / min(image.size)
        width, height = (int(each * scale) for each in image.size)
        left, top = (width - side) // 2, (height - side) // 2
        resized = image.resize((width, height), Image.Resampling[self.recipe["filter"].upper()])
        return np.asarray(resized.crop((left, top, left + side, top + side))).transpose(2, 0, 1)

    def __call__(self, bodies):
        batch = (np.stack([self.pixels(body) for body in bodies]) - self.mean) / self.std
        logits = self.session.run(["logits"], {"input": batch})[0]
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
