"""Transformers: attention with less copying, and tokens that merge as they go deeper."""

from dataclasses import replace

from fmx.core.progress import log
from fmx.graph.layer_table import total_flops
from fmx.graph.passes.runner import Decline
from fmx.graph.shrinking import scaled_size, shrunk, spelt
from fmx.graph.transformers.reading import has_attention
from fmx.graph.transformers.writing import lean, with_merged_tokens
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import AFTER_PRUNING, most_promising
from fmx.optimizer.workbench import Proposals, Workbench

_LEAN = "lean-attention"
# A share of the picture's side; and at which share of the depth, what share of its patches is left.
# Tuned on ViT-Tiny, fine-tuned on flowers. The first two can answer close calls, and the others be a first stage.
_SCHEDULES = (
    (1, {0.35: 0.6, 0.6: 0.33}),
    (1, {0.1: 0.65, 0.3: 0.37, 0.45: 0.2, 0.6: 0.12}),
    (5 / 7, {0.2: 0.5, 0.45: 0.2}),
    (4 / 7, {0.2: 0.5, 0.45: 0.2}),
)


def lean_attention(bench: Workbench, draft: Draft) -> Proposals:
    if not has_attention(draft.graph):
        return draft
    try:
        rewritten = draft.changed(lean(draft.graph, _tokens_first(bench)), _LEAN)
    except Decline as reason:
        log.info(f"leaving the transformer's blocks as they are: {reason}")
        return draft
    candidate = bench.candidate("FP32, lean attention", rewritten.graph, "fp32", rewritten.steps, "rounded")
    yield candidate
    return replace(rewritten, candidate=candidate)


def merged_tokens(bench: Workbench, draft: Draft) -> Proposals:
    if not bench.prune or _LEAN not in draft.steps:
        return draft
    plain, drafts = draft.earlier[0].graph, [draft]
    assert plain is not None
    for scale, schedule in _SCHEDULES:
        try:
            sized = plain if scale == 1 else shrunk(plain, scaled_size(plain, scale))
            graph = with_merged_tokens(sized, schedule, _tokens_first(bench))
        except Decline:
            break
        share = f"{total_flops(graph) / total_flops(plain):.0%}"
        size = "" if scale == 1 else f"{spelt(scaled_size(plain, scale))}, "
        step = f"merge tokens ({size}{share} of FLOPs kept)"
        drafts.append(finished(bench, draft.changed(graph, step, name=f"{size}tokens merged to {share}")))
        yield drafts[-1].candidate
    return most_promising(bench, drafts, AFTER_PRUNING)


def _tokens_first(bench: Workbench) -> bool:
    """OpenVINO's own kernel for attention wants the pictures first."""
    return bench.card.target != "openvino"
