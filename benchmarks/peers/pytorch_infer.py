"""What `fmx infer` does, in PyTorch, with no import that it can do without: CHECKPOINT PICTURE."""

import sys

import numpy as np
import torch
from PIL import Image

from fmx.models.googlenet import GoogLeNet

with torch.device("meta"):
    network = GoogLeNet()
network.load_state_dict(torch.load(sys.argv[1], mmap=True), assign=True)
picture = Image.open(sys.argv[2]).convert("L").resize((224, 224), Image.Resampling.BILINEAR)
with torch.inference_mode():
    print(network.eval()(torch.from_numpy(np.asarray(picture) / np.float32(255))[None, None]).softmax(1).topk(5))
