"""The report content of `Segmentation`."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from plantppl.evaluate.families.segmentation import has_several_series
from plantppl.models.segmentation import Segmentation
from plantppl.models.segmentation.frames import FrameCollection, FrameData
from plantppl.models.subsets import select_evenly_spaced
from plantppl.names import find_name
from plantppl.plots.segmentation import overlays
from plantppl.reporting.families import Gallery, Reporter
from plantppl.reporting.figures import embed_figure

PLOTTED_FRAME_COUNT = 4


class SegmentationReporter(Reporter[Segmentation]):
    """The title, text and figures of `Segmentation`."""

    description = "A segmentation model: it learns to classify the pixels of an image from measured numbers."

    def get_title(self, model: Segmentation) -> str:
        return f"Masks of {', '.join(model.classes)}"

    def get_fold_unit(self, data: FrameData) -> str:
        return "series" if has_several_series(FrameCollection.from_data(data)) else "images"

    def build_galleries(self, model: Segmentation, data: FrameData, interval: float) -> Iterator[Gallery]:
        frames = FrameCollection.from_data(data)
        indices = select_evenly_spaced(len(frames), PLOTTED_FRAME_COUNT)
        subset = _select_flat_indices(frames, indices)
        measured_columns = filter(None, (find_name(name, subset.variables) for name in model.measures))
        subset = subset.drop_vars(list(measured_columns))
        result = model.predict(subset, interval, images=False)
        # A few slices do not represent their volume. `overlays` omits a measurement that has no lower bound.
        volume_names = [
            name if measure.whole else f"{name}_whole" for name, measure in model.measures.items()
        ]
        result = result.drop_vars([f"{name}_lower" for name in volume_names], errors="ignore")
        text = (
            f"{len(indices)} of {len(frames):,} images, without their measurements. Under each mask are its "
            f"predicted measurements, with {interval:.0%} intervals. The last row is bright where the class is "
            "uncertain."
        )
        figure = overlays(result, subset, range(len(indices)))
        yield Gallery("Masks", text, [embed_figure(figure, "Images, masks and their uncertainty")])


ADAPTER = SegmentationReporter()


def _select_flat_indices(frames: FrameCollection, indices: np.ndarray) -> xr.Dataset:
    """Return the data of the frames at `indices`, on the one dimension `frame`."""
    sizes = frames.frame_sizes
    indexers = np.unravel_index(indices, tuple(sizes.values())) if sizes else ()
    return frames.data.isel(
        {dim: xr.Variable("frame", indexer) for dim, indexer in zip(sizes, indexers, strict=True)}
    )
