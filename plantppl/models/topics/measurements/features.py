"""The standardized inputs and targets of the Gaussian processes."""

import numpy as np

from plantppl.models.topics.measurements.data import MeasurementData

MIN_BANDS_FOR_DERIVATIVE = 12
DERIVATIVE_WINDOW = 7  # bands, of the quadratic Savitzky-Golay filter
LOG_OFFSET = 0.01  # of the median reflectance; it limits the noise of dark bands
MIN_RELATIVE_SD = 1e-3  # of a feature, over the mean of its block


def count_feature_blocks(band_count: int) -> int:
    """Return the number of blocks that `FeatureScaler` gives for `band_count` bands."""
    return 1 + (band_count >= MIN_BANDS_FOR_DERIVATIVE)


class FeatureScaler:
    """Maps statistics (case, statistic, band) to blocks of features (case, feature) of about unit length.

    The first block is the statistics. From `MIN_BANDS_FOR_DERIVATIVE` bands up, the second is the derivative of
    the log spectrum. The features of a block are in the order (statistic, band).
    """

    def __init__(self, data: MeasurementData) -> None:
        self.unit = float(np.median(abs(data.statistics[:, 0]))) or 1.0
        blocks = self._compute_raw_blocks(data.statistics)
        self.means = [block.mean(0) for block in blocks]
        sds = [block.std(0) for block in blocks]
        self.scales = [sd.clip(MIN_RELATIVE_SD * sd.mean() + 1e-9) * np.sqrt(len(sd)) for sd in sds]

    def transform(self, statistics: np.ndarray) -> list[np.ndarray]:
        """Return the blocks for finite `statistics`."""
        blocks = zip(self._compute_raw_blocks(statistics), self.means, self.scales, strict=True)
        return [(block - mean) / scale for block, mean, scale in blocks]

    def _compute_raw_blocks(self, statistics: np.ndarray) -> list[np.ndarray]:
        from scipy.signal import savgol_filter

        relative = statistics.astype(float) / self.unit
        blocks = [relative.reshape(len(relative), -1)]
        if count_feature_blocks(relative.shape[-1]) > 1:
            blocks.append(
                savgol_filter(np.log(relative[:, 0].clip(0) + LOG_OFFSET), DERIVATIVE_WINDOW, 2, deriv=1)
            )
        return blocks


class TargetScaler:
    """Standardizes the measurement `index` of `data`.

    The error of a rating grows with its value, so values of cubes that are all positive are square-rooted first.
    """

    def __init__(self, data: MeasurementData, index: int) -> None:
        values = data.values[:, index]
        values = values[np.isfinite(values)]
        self.uses_root = data.is_per_cube and bool(values.min() > 0)
        self.lower_bound = 0.0 if values.min() >= 0 else -np.inf
        warped = np.sqrt(values) if self.uses_root else values
        self.mean, self.sd = float(warped.mean()), float(warped.std())

    def transform(self, values: np.ndarray) -> np.ndarray:
        return ((np.sqrt(values.clip(0)) if self.uses_root else values) - self.mean) / self.sd

    def invert(self, standardized: np.ndarray) -> np.ndarray:
        warped = (self.mean + self.sd * standardized).clip(self.lower_bound)
        return warped**2 if self.uses_root else warped

    def invert_sd(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return the sd in the measurement's units of a standardized normal variable, ignoring the bound."""
        mean, sd = self.mean + self.sd * mean, self.sd * sd
        return np.sqrt(4 * mean**2 * sd**2 + 2 * sd**4) if self.uses_root else sd
