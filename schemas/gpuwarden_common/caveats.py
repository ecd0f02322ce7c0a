"""What is only a guess about a device, or cannot be judged for lack of a metric."""

from typing import Final

GUESSED_HOLDER: Final = "guessed_holder"
NO_ACTIVITY: Final = "no_activity"
NO_PROFILING: Final = "no_profiling"
NO_PIPES: Final = "no_pipes"
NO_POWER: Final = "no_power"
NO_TRANSFERS: Final = "no_transfers"
NO_TEMPERATURE: Final = "no_temperature"
NO_CLOCK_REASONS: Final = "no_clock_reasons"
NO_ECC: Final = "no_ecc"

CAVEATS: Final[dict[str, str]] = {
    GUESSED_HOLDER: (
        "Nothing names the holder, so it is only a guess from the readings. "
        "A guessed holder pages nobody and is never reclaimed."
    ),
    NO_ACTIVITY: "Neither engine activity nor GPU util is reported, so idle time cannot be found.",
    NO_PROFILING: "Tensor or DRAM activity is not reported, so a hung job cannot be found.",
    NO_PIPES: (
        "The FP32, FP16 and integer pipes are not all reported, so a small kernel that does real "
        "arithmetic can look stalled."
    ),
    NO_POWER: (
        "The device's own power, or its limit, is unknown, so a hung job cannot be found and "
        "a utilization counter that is stuck at 0 looks idle."
    ),
    NO_TRANSFERS: (
        "PCIe traffic is not reported, so loading weights or writing a checkpoint looks idle."
    ),
    NO_TEMPERATURE: "The temperature is not reported, so overheating may go unnoticed.",
    NO_CLOCK_REASONS: "Clock reasons are not reported, so hardware slowdowns may go unnoticed.",
    NO_ECC: "Uncorrectable ECC errors are not reported, so failing memory may go unnoticed.",
}
"""A sentence for each code in a device's `caveats`. A code never changes, but its words may."""
