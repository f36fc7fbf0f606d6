"""The float64 record that each heatmap op keeps per map for its backward.

The ops take the records' sizes from here, and the Triton kernels their offsets. A record never leaves its
device, so the CPU kernels need no offsets: they see it as a struct, whose size they check.
Positions are in pixels, with axes counted from the fastest.
"""


class Layout:
    """Consecutive fields of the given widths. `layout[name]` is a field's offset."""

    def __init__(self, **widths: int) -> None:
        self.widths, self.size = widths, sum(widths.values())

    def __getitem__(self, name: str) -> int:
        return sum(list(self.widths.values())[: list(self.widths).index(name)])

    def extended(self, **widths: int) -> "Layout":
        return Layout(**self.widths, **widths)


# The maximum, and one over the total weight, which is 0 for a map that has no gradient.
SOFTMAX_RECORD = Layout(top=1, inverse_total=1)
CONFIDENCE_RECORD = SOFTMAX_RECORD.extended(confidence=1)
MEAN_RECORD = SOFTMAX_RECORD.extended(mean=3)
_PEAK_RECORD = MEAN_RECORD.extended(first=1)  # The index of the first maximum.
MOMENTS_RECORD = _PEAK_RECORD.extended(covariance=6)  # The lower triangle.
# `gap` is the maximum less the debias cut, and `finite` the number of finite entries. `offsets_above` sums,
# over the entries above the cut, their positions less the mean.
OPTIONS_RECORD = _PEAK_RECORD.extended(gap=1, finite=1, offsets_above=3)
# `target_norm` is the log of a Gaussian's sum over the grid, or the plain sum of a target map. The last two
# are the divergence's derivatives by p and by q, averaged under p and under q.
DIVERGENCE_RECORD = Layout(top=1, log_total=1, target_norm=1, expected_by_p=1, expected_by_q=1)
