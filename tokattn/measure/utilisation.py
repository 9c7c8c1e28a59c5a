"""The formulas' FLOPs and bytes over the measured times: as shares of the ceilings, and as a roofline."""

from collections.abc import Mapping

from tokattn.devices.device import Device
from tokattn.measure.ceilings import Ceilings
from tokattn.measure.quantities import Row, Timing

PHASES = {"attention": "attention", "prefill": "prefill", "decode": "decode_per_token"}


def columns(row: Row, timed: Mapping[str, Timing], ceilings: Ceilings, device: Device) -> Row:
    """`row` has the formulas' columns.

    A pass that beats a ceiling shows that the probe fell short, so what rests on that ceiling is left empty.
    """
    found: Row = {"ceiling_flops_per_s": ceilings.flops_per_s, "ceiling_bytes_per_s": ceilings.bytes_per_s}
    beaten = False
    for phase, name in PHASES.items():
        flops, traffic = row[f"{phase}_flops"], row.get(f"{phase}_traffic_bytes", 0)
        if flops is None or traffic is None:
            continue
        least_s = {"compute": flops / ceilings.flops_per_s, "bandwidth": traffic / ceilings.bytes_per_s}
        shares = {bound: one / timed[name].seconds for bound, one in least_s.items()} if name in timed else {}
        holds = all(share <= 1 for share in shares.values())
        beaten |= not holds
        found[f"{name}_roofline_s"] = max(least_s.values()) if holds else None
        if traffic:
            found |= {f"{phase}_{bound}_share": one if one <= 1 else None for bound, one in shares.items()}
    traffic = row["decode_traffic_bytes"]
    fits = device.cache_bytes and traffic and traffic <= device.cache_bytes
    return found | {"beats_ceiling": beaten, "fits_processor_cache": fits}
