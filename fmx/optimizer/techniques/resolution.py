"""A smaller working resolution, inside the graph: the cheapest way to remove arithmetic."""

from fmx.core.progress import log
from fmx.graph.passes.runner import Decline
from fmx.graph.shrinking import shrunk, size_step
from fmx.optimizer.candidates import Draft
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import promised_ms
from fmx.optimizer.workbench import Proposals, Workbench

# Of the side; from 224, these are 192, 160, 128, 112 and 96. Tuned on six networks that were fine-tuned on flowers.
_SCALES = (6 / 7, 5 / 7, 4 / 7, 1 / 2, 3 / 7)
_SMALLEST_SIDE = 16
_HOPELESS = 25  # percent of the answers changed: the network does not carry over to other sizes


def smaller_sizes(bench: Workbench, draft: Draft) -> Proposals:
    """Go down while it pays, and settle on the size that promises the least time."""
    recipe = bench.card.preprocessing
    if not bench.prune or recipe is None:
        return draft
    step, drafts = size_step(draft.graph), [draft]
    sizes = (
        (step * round(recipe.size[0] * scale / step), step * round(recipe.size[1] * scale / step)) for scale in _SCALES
    )
    for size in dict.fromkeys(size for size in sizes if _SMALLEST_SIDE <= min(size) < min(recipe.size)):
        try:
            graph = shrunk(draft.graph, size)
        except Decline as reason:
            log.info(f"not lowering the resolution: {reason}")
            break
        name = f"{size[0]} px" if size[0] == size[1] else f"{size[0]}x{size[1]} px"
        drafts.append(finished(bench, draft.changed(graph, f"shrink ({name})", name=name)))
        yield drafts[-1].candidate
        if bench.trials.loss(drafts[-1].candidate, "choice").changed > _HOPELESS:
            break
    bench.trials.retime([each.candidate for each in drafts])
    singles = [*draft.earlier, *(each.candidate for each in drafts[1:])]
    return min(drafts, key=lambda each: promised_ms(bench, each.candidate, singles))
