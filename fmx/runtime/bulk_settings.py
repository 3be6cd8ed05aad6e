"""How bulk work is laid out on a machine: by default, or as `fmx profile --tune` found best."""

import hashlib
import math
from pathlib import Path
from typing import Annotated

import msgspec

from fmx.core.files import cache_folder, write_atomically
from fmx.core.machine import describe_machine
from fmx.core.progress import log
from fmx.runtime.engines.session import Session

Positive = Annotated[int, msgspec.Meta(ge=1)]

_PIXELS_PER_CPU_BATCH = 100_000  # keeps a batch's activations near a 1 MB cache; tuned on the GoogLeNets


class Plan(msgspec.Struct, frozen=True):
    batch: Positive
    threads: Positive  # of each session
    sessions: Positive  # running in parallel
    nhwc: bool = False


def plan_for(session: Session, threads: int | None = None) -> Plan:
    """Return the tuned plan for this model, device, machine and thread budget, or else the default."""
    try:
        plan = msgspec.json.decode(_plan_path(session, threads).read_bytes(), type=Plan)
    except (OSError, msgspec.DecodeError):
        return default_plan(session)
    log.info(f"tuned plan: batch {plan.batch}, {plan.sessions} session(s) of {plan.threads} thread(s)")
    return plan


def default_plan(session: Session) -> Plan:
    if session.is_gpu:
        return Plan(64, session.threads, 1, session.nhwc)
    # Cores that each take whole batches never wait for one another, unlike cores that share each layer.
    pixels = math.prod(sorted(session.model.input_shape)[-2:])
    return Plan(min(32, max(1, _PIXELS_PER_CPU_BATCH // pixels)), 1, session.threads)


def save_plan(session: Session, plan: Plan) -> Path:
    path = _plan_path(session)
    write_atomically(path, msgspec.json.encode(plan))
    return path


def _plan_path(session: Session, threads: int | None = None) -> Path:
    key = repr((session.model.sha256, session.device, threads or session.threads, describe_machine()))
    return cache_folder("plans") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
