"""A smaller working resolution, inside the graph: the cheapest way to remove arithmetic."""

from fmx.core.progress import log
from fmx.graph.passes.runner import Decline
from fmx.graph.shrinking import Size, scaled_size, shrunk, spelt
from fmx.optimizer.candidates import Candidate, Draft
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import most_promising
from fmx.optimizer.workbench import Proposals, Workbench

_SCALES = (6 / 7, 5 / 7, 4 / 7, 1 / 2, 3 / 7)  # of the side; from 224, these are 192, 160, 128, 112 and 96
_SMALLEST_SIDE = 16


def smaller_sizes(bench: Workbench, draft: Draft) -> Proposals:
    """Start at the second size, and go down while that promises less time. If it never does, try the first."""
    recipe = bench.card.preprocessing
    if not bench.prune or recipe is None or draft.names:  # a transformer's size was chosen with its tokens
        return draft
    drafts, scaled = [draft], (scaled_size(draft.graph, scale) for scale in _SCALES)
    sizes = list(dict.fromkeys(size for size in scaled if _SMALLEST_SIDE <= min(size) < min(recipe.size)))

    def tried(size: Size) -> Candidate:
        name = spelt(size)
        drafts.append(finished(bench, draft.changed(shrunk(draft.graph, size), f"shrink ({name})", name=name)))
        return drafts[-1].candidate

    try:
        for size in sizes[1:]:
            yield tried(size)
            if most_promising(bench, drafts) is not drafts[-1]:
                break
        if sizes and most_promising(bench, drafts) in drafts[:2]:
            yield tried(sizes[0])
    except Decline as reason:
        log.info(f"going no lower in resolution: {reason}")
    return most_promising(bench, drafts)
