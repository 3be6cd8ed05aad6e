"""Finding a network's weights among a checkpoint's keys, and loading all of them or none."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection

from torch import Tensor, nn

from fmx.core.errors import FmxError, some
from fmx.core.progress import log

Weights = dict[str, Tensor]

# What a training script keeps beside the network, and inference never reads.
_TRAINING_ONLY = re.compile(
    r"(?i)criterion|loss|metric|accuracy|precision|recall|auroc|confusion|n_averaged|"
    r"(?<![a-z])(acc|auc|f1|ce|bce|aux\d?|auxlogits|class_weights?|pos_weight|initted|step)(?![a-z])"
)
_FEW_CHANGES = 8  # keys
_AVERAGED = re.compile(r"(?i)(?<![a-z])(ema|swa|averaged?)(?![a-z])")


def is_averaged(name: str) -> bool:
    return bool(_AVERAGED.search(name))


def weights_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.float().numpy().tobytes() if tensor.is_floating_point() else tensor.numpy().tobytes())
    return digest.hexdigest()


def find_weight(weights: Weights, key: str) -> Tensor | None:
    """Look a key up under whatever prefix the checkpoint has."""
    found = [name for name in weights if name == key or name.endswith(f".{key}")]
    return weights[min(found, key=len)] if found else None


def layer_weights(weights: Weights, rank: int) -> list[Tensor]:
    return [w for key, w in weights.items() if "weight" in key and not nn.parameter.is_lazy(w) and w.ndim == rank]


def input_channels(weights: Weights) -> int | None:
    """Return the channels of the first convolution that can take a picture."""
    return next((weight.shape[1] for weight in layer_weights(weights, 4) if weight.shape[1] in (1, 3)), None)


def network_weights(weights: Weights, expected: Collection[str]) -> Weights:
    """Drop the prefix under which most of the `expected` keys lie, and what only training needed.

    Keys outside that prefix stay, unless they are another copy of the network: they may be layers that it needs.
    """
    votes = Counter(key[:at] for key in weights for at in _starts(key) if key[at:] in expected)
    copies = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    prefix = _chosen_copy(copies) if copies else ""
    others = tuple(each for each in copies if each and each != prefix)
    kept = {}
    for key, value in weights.items():
        name = key.removeprefix(prefix)
        is_other_copy = key.startswith(others) or (name == key and prefix and "" in copies)
        if not is_other_copy and (name in expected or not _TRAINING_ONLY.search(name)):
            kept[name] = value
    return kept


def _starts(key: str) -> list[int]:
    return [0, *(found.end() for found in re.finditer(r"\.", key))]


def _chosen_copy(prefixes: list[str]) -> str:
    averaged = [prefix for prefix in prefixes if is_averaged(prefix)]
    if len(prefixes) > 1 and len(averaged) != 1:
        raise FmxError(f"the checkpoint holds the network under each of {some(prefixes)}; choose one with --weights")
    if len(prefixes) > 1:
        log.info(f"using the averaged (EMA) weights under {averaged[0]!r}; --weights chooses others")
    return (averaged or prefixes)[0]


def load_strictly(module: nn.Module, weights: Weights, cure: str = "check --arch") -> None:
    expected = module.state_dict()
    # Inference reads neither a loss's buffers nor the counters that old checkpoints lack.
    optional = [key for key in expected if key.endswith("num_batches_tracked") or _is_loss_buffer(module, key)]
    found = {key: expected[key] for key in optional} | network_weights(weights, expected)
    problems = {
        "missing keys": [key for key in expected if key not in found],
        "unexpected keys": [key for key in found if key not in expected],
        "wrong shapes": [
            f"{key} is {tuple(found[key].shape)}, not {tuple(value.shape)}"
            for key, value in expected.items()
            if key in found and not nn.parameter.is_lazy(value) and found[key].shape != value.shape
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{kind}: {some(keys, 3)}" for kind, keys in problems.items() if keys)
        if sum(map(len, problems.values())) <= _FEW_CHANGES:
            cure += ", or pass --arch FILE.py:CLASS if you changed or added layers"
        raise FmxError(f"the checkpoint does not fit {type(module).__name__} ({details}); {cure}")
    module.load_state_dict(found)


def _is_loss_buffer(module: nn.Module, key: str) -> bool:
    return type(module.get_submodule(key.rpartition(".")[0])).__name__.endswith("Loss")
