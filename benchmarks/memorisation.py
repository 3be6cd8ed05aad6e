"""How much less a model loses on its training pictures than on unseen ones, beside what `optimize` allows for that."""

from benchmarks.flowers import exports
from fmx.data.data_folders import DataFolder
from fmx.graph.packing import pack
from fmx.graph.shrinking import shrunk
from fmx.optimizer.budget import Reference
from fmx.optimizer.standard_form import standardised
from fmx.runtime.classifier import Classifier

PICTURES, SIZE = 640, (160, 160)


def run(settings):
    return [{"Model": name, **compare(model, DataFolder(settings.flowers))} for name, model in exports(settings)]


def compare(model, data):
    original = Classifier(model)
    graph, card = standardised(original.model)
    smaller, figures = Classifier(pack(shrunk(graph, SIZE), card, model)), []
    for pictures in (data.training(), data.held_out("val")):
        pictures = pictures.matched_to(card).shuffled().select(slice(PICTURES))
        reference = Reference(original.pool.outputs(pictures), pictures.targets, original.scoring, trained_on=True)
        logits = smaller.pool.outputs(pictures)
        figures.append((reference.loss(logits), reference.risk(reference.lead_errors(logits))))
    (seen, seen_risk), (unseen, unseen_risk) = figures
    return {
        "Top-1, training": f"{seen.original_top1:.1f}%",
        "Top-1, val": f"{unseen.original_top1:.1f}%",
        "Changed, val / training": f"{unseen.changed / seen.changed:.1f}",
        "Forecast loss, val / training": f"{unseen_risk / seen_risk:.1f}",
        "Allowed": f"{seen.doubt:.1f}",
    }
