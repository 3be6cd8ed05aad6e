"""A smaller working resolution, inside the graph: the cheapest way to remove arithmetic."""

from fmx.core.progress import log
from fmx.graph.passes.runner import Decline
from fmx.graph.shrinking import Size, scaled_size, shrunk, spelt
from fmx.optimizer.candidates import Candidate, Draft
from fmx.optimizer.techniques.refitting import finished
from fmx.optimizer.techniques.two_stages import AFTER_EVERY_CUT, most_promising
from fmx.optimizer.workbench import Proposals, Workbench

_SCALES = (4 / 7, 5 / 7, 3 / 7, 6 / 7, 2 / 7)  # of the side; from 224, these are 128, 160, 96, 192 and 64
_CENTRE = 6 / 7  # things look nearer to the size that the network knows; tuned on ResNet-18 and MobileNetV3
_SMALLEST_SIDE = 16
_LEFT_AT_BEST = 0.25  # of the time, after every cut; measured on EfficientNet and ResNet-50
_WITHIN_REACH = 3  # times the budget; one size up roughly halves the loss


def smaller_sizes(bench: Workbench, draft: Draft) -> Proposals:
    """Try the first size with and without the picture's edges, and then the sizes next to the most promising."""
    recipe = bench.card.preprocessing
    if not bench.prune or recipe is None or draft.uncut:  # a transformer's size was chosen with its tokens
        return draft
    sizes = [scaled_size(draft.graph, scale) for scale in _SCALES]
    sizes = [size for size in dict.fromkeys(sizes) if _SMALLEST_SIDE <= min(size) < min(recipe.size)]
    if not sizes:
        return draft
    ladder, drafts = [*sorted(sizes), recipe.size], {draft: recipe.size}

    def tried(size: Size, centre: Size | None) -> Candidate:
        name = f"{spelt(size)} of the centre" if centre else spelt(size)
        graph = shrunk(draft.graph, size, centre, fold=not draft.int8)
        cut = finished(bench, draft.changed(graph, f"shrink ({name})", name=name))
        drafts[cut] = size
        return cut.candidate

    try:
        yield (whole := tried(sizes[0], None))
        centre = None if recipe.garment else scaled_size(draft.graph, _CENTRE)  # a garment reaches the edges
        if centre:
            yield (centred := tried(sizes[0], centre))
            # They are as fast as each other, whatever the clock says.
            riskier = max(centred, whole, key=bench.trials.risk)
            centre = None if riskier is centred else centre
            del drafts[next(each for each in drafts if each.candidate is riskier)]
        for size in sizes[1:]:
            leader = _leader(bench, *drafts)
            best = drafts[leader]
            if size == ladder[-2] and bench.forecast(leader.candidate) > _WITHIN_REACH * bench.budget:
                continue  # it is too slow for a first stage, and would not do alone
            if abs(ladder.index(size) - ladder.index(best)) == 1 or (best == recipe.size and size > sizes[0]):
                yield tried(size, centre if centre and size < centre else None)
    except Decline as reason:
        log.info(f"going no lower in resolution: {reason}")
    return _leader(bench, *drafts)


def _leader(bench: Workbench, full_size: Draft, *smaller: Draft) -> Draft:
    """The full size makes no first stage. So it leads only if no other would pay, however well the later cuts go."""
    if most_promising(bench, [full_size, *smaller], _LEFT_AT_BEST) is full_size:
        return full_size
    # To fit in the latency bound, cutting deeper loses less than going smaller does.
    return most_promising(bench, smaller, AFTER_EVERY_CUT, least=_LEFT_AT_BEST)
