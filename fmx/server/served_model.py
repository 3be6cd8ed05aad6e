"""A model as one worker runs it."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from fmx.data.data_folders import SAMPLE_PICTURE
from fmx.data.preprocess import Fitted, prepare
from fmx.runtime.bulk_settings import Plan, plan_for
from fmx.runtime.classifier import Classifier, Prediction
from fmx.runtime.engines.session import random_batch
from fmx.runtime.model_file import ModelFile, row_width
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.timing import take_turns
from fmx.server.board import PENDING, Board
from fmx.server.inference_protocol import Signature
from fmx.server.settings import Build, Settings

_HEAVY_MS = 2.0  # from here, it pays to give a lone request several cores
_MOST_SHARED_CORES = 8  # every worker keeps that many threads ready


class Question(NamedTuple):
    picture: Fitted
    top_k: int


class ServedModel:
    def __init__(self, build: Build, settings: Settings, board: Board) -> None:
        file, share = ModelFile.from_bytes(build.content, build.path), max(1, settings.threads // settings.workers)
        threads = max(share, min(settings.threads, _MOST_SHARED_CORES))
        self.classifier = classifier = Classifier(file.with_card(build.card), settings.device, threads)
        session, self._board = classifier.session, board
        plan = plan_for(session, settings.threads)
        if settings.workers > 1 and not session.is_gpu:
            plan = Plan(plan.batch, 1, share)
        self._pool, self.batch = SessionPool(session, plan), plan.batch
        self._pool.warm_up()
        one = random_batch(classifier.model, 1)
        self._is_heavy = not session.is_gpu and take_turns({1: lambda: self._pool.run(one)}, 0.05)[1].p50_ms > _HEAVY_MS
        self.is_light = not self._is_heavy and not session.is_gpu
        session.warm_up(1)
        model = classifier.model
        self.signature = Signature(
            build.path.stem,
            model.input.name,
            model.input_shape,
            model.output.name,
            classifier.labels,
            classifier.scoring,
        )

    def check(self) -> None:
        """Raise if the model's answers are not numbers."""
        self.classify([Question(prepare(SAMPLE_PICTURE, self.classifier.preprocessing), 1)])

    def classify(self, questions: Sequence[Question]) -> list[Prediction]:
        most = max(each.top_k for each in questions)
        answers = self.classifier.judge([each.picture for each in questions], self._run, most)
        return [
            answer if each.top_k == most else msgspec.structs.replace(answer, top=answer.top[: each.top_k])
            for each, answer in zip(questions, answers, strict=True)
        ]

    def score(self, tensors: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self._run(np.concatenate(tensors))
        scores = outputs[:, :-1] if self.classifier.model.unknown else outputs
        return np.split(scores, np.cumsum([len(each) for each in tensors[:-1]], dtype=int))

    def metadata(self) -> dict[str, object]:
        model, signature = self.classifier.model, self.signature

        def tensor(name: str, *shape: int) -> list[dict[str, object]]:
            return [{"name": name, "datatype": "FP32", "shape": [-1, *shape]}]

        return {
            "name": signature.model,
            "versions": ["1"],
            "platform": "onnx_onnxv1",
            "inputs": tensor(signature.input, *signature.shape),
            "outputs": tensor(signature.output, row_width(model.output) or len(signature.labels)),
            "sha256": model.sha256,
            "labels": signature.labels,
            "card": model.card,
        }

    def _run(self, batch: np.ndarray) -> np.ndarray:
        is_alone = self._is_heavy and self._board.total(PENDING) <= 1
        run = self.classifier.session.run_all if is_alone else self._pool.run_all
        if len(batch) <= self.batch:
            return run(batch)
        return np.concatenate([run(batch[start : start + self.batch]) for start in range(0, len(batch), self.batch)])
