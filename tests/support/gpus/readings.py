"""What a free, healthy H100 reads, and DCGM's id and name for each reading."""

NVLINKS = 18
MILLIWATTS = 100_000
"""How fast every energy counter rises."""

READINGS = {
    "engine_ratio": (0, 1001, "PROF_GR_ENGINE_ACTIVE"),
    "sm_ratio": (0, 1002, "PROF_SM_ACTIVE"),
    "tensor_ratio": (0, 1004, "PROF_PIPE_TENSOR_ACTIVE"),
    "dram_ratio": (0, 1005, "PROF_DRAM_ACTIVE"),
    "fp64_ratio": (0, 1006, "PROF_PIPE_FP64_ACTIVE"),
    "fp32_ratio": (0, 1007, "PROF_PIPE_FP32_ACTIVE"),
    "fp16_ratio": (0, 1008, "PROF_PIPE_FP16_ACTIVE"),
    "integer_ratio": (0, 1016, "PROF_PIPE_INT_ACTIVE"),
    "pcie_tx_bytes_per_second": (0, 1009, "PROF_PCIE_TX_BYTES"),
    "pcie_rx_bytes_per_second": (0, 1010, "PROF_PCIE_RX_BYTES"),
    "memory_used_mib": (0, 252, "DEV_FB_USED"),
    "memory_total_mib": (81559, 250, "DEV_FB_TOTAL"),
    "gpu_util_percent": (0, 203, "DEV_GPU_UTIL"),
    "encoder_percent": (0, 206, "DEV_ENC_UTIL"),
    "decoder_percent": (0, 207, "DEV_DEC_UTIL"),
    "power_watts": (70, 155, "DEV_POWER_USAGE"),
    "power_limit_watts": (700, 164, "DEV_ENFORCED_POWER_LIMIT"),
    "energy_millijoules": (5_000_000_000, 156, "DEV_TOTAL_ENERGY_CONSUMPTION"),
    "temperature_celsius": (35, 150, "DEV_GPU_TEMP"),
    "slowdown_celsius": (95, 158, "DEV_SLOWDOWN_TEMP"),
    "throttle_reasons": (0, 112, "DEV_CLOCKS_EVENT_REASONS"),
    "pcie_replays": (0, 202, "DEV_PCIE_REPLAY_COUNTER"),
    "ecc_corrected_volatile": (0, 310, "DEV_ECC_SBE_VOL_TOTAL"),
    "ecc_uncorrected_volatile": (0, 311, "DEV_ECC_DBE_VOL_TOTAL"),
    "ecc_corrected_lifetime": (0, 312, "DEV_ECC_SBE_AGG_TOTAL"),
    "ecc_uncorrected_lifetime": (0, 313, "DEV_ECC_DBE_AGG_TOTAL"),
    "rows_remapped_uncorrected": (0, 393, "DEV_UNCORRECTABLE_REMAPPED_ROWS"),
    "rows_remapped_corrected": (0, 394, "DEV_CORRECTABLE_REMAPPED_ROWS"),
    "row_remap_failed": (0, 395, "DEV_ROW_REMAP_FAILURE"),
    "row_remap_pending": (0, 396, "DEV_ROW_REMAP_PENDING"),
    "xid_gauge": (0, 230, "DEV_XID_ERRORS"),
    "memory_reserved_mib": (0, 253, "DEV_FB_RESERVED"),
    "margin_celsius": (None, 153, "DEV_GPU_TEMP_LIMIT"),
    "sm_clock_mhz": (345, 100, "DEV_SM_CLOCK"),
    "sm_clock_max_mhz": (1980, 113, "DEV_MAX_SM_CLOCK"),
    "pcie_link_width": (16, 238, "DEV_PCIE_LINK_WIDTH"),
    "pcie_link_width_max": (16, 236, "DEV_PCIE_MAX_LINK_WIDTH"),
    "pages_retired_corrected": (None, 390, "DEV_RETIRED_SBE"),
    "pages_retired_uncorrected": (None, 391, "DEV_RETIRED_DBE"),
    "page_retirement_pending": (None, 392, "DEV_RETIRED_PENDING"),
    "recovery_action": (0, 1523, "DEV_GET_GPU_RECOVERY_ACTION"),
}
PER_INSTANCE = tuple(READINGS)[:12]
NOT_UNDER_MIG = (*PER_INSTANCE, "gpu_util_percent", "encoder_percent", "decoder_percent")
