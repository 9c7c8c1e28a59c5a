"""The formulas' FLOPs and bytes over the measured times: as shares of the ceilings, and as a roofline."""

from tokattn.measure.device import Ceilings, Device
from tokattn.measure.point import Row
from tokattn.theory.hardware import Hardware


def columns(row: Row, ceilings: Ceilings, device: Device) -> Row:
    dtype = row["dtype"]
    hardware = Hardware(device.kind, device.memory_bytes, ceilings.bytes_per_s, {dtype: ceilings.flops_per_s})
    shares: Row = {"ceiling_flops_per_s": ceilings.flops_per_s, "ceiling_bytes_per_s": ceilings.bytes_per_s}
    for phase, timed in [("prefill", "prefill"), ("decode", "decode_per_token")]:
        flops, traffic = row[f"{phase}_flops"], row[f"{phase}_traffic_bytes"]
        if flops and traffic:
            shares[f"{timed}_roofline_s"] = hardware.roofline(flops, traffic, dtype)[0]
            shares[f"{phase}_compute_share"] = flops / ceilings.flops_per_s / row[f"{timed}_s"]
            shares[f"{phase}_bandwidth_share"] = traffic / ceilings.bytes_per_s / row[f"{timed}_s"]
    traffic = row["decode_traffic_bytes"]
    return shares | {
        "attention_roofline_s": hardware.roofline(row["attention_flops"], 0, dtype)[0],
        "fits_processor_cache": device.cache_bytes and traffic and traffic <= device.cache_bytes,
    }
