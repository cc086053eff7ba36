"""From both sides' records to one row a case."""

from benchmarks.accelerator.protocol import Case, Record


def row(case: Case, records: list[Record]) -> Record:
    """A case that failed its check has no figures, of either side."""
    own = [record for record in records if record["case"] == case.name]
    ours = next((record for record in own if record["side"] == "ours"), {"failure": "not reached"})
    result = {"case": case.name, "peer": None} | {key: ours.get(key) for key in ("seconds", "errors", "failure")}
    if not (seconds := result["seconds"]):
        return result
    if peers := [record for record in own if record["side"] == "peer" and "seconds" in record]:
        best = min(peers, key=lambda record: record["seconds"])
        result |= {"peer": best["setting"], "peer_seconds": best["seconds"], "speedup": best["seconds"] / seconds}
    result["estimated_seconds"] = next((record.get("estimated_seconds") for record in records_of("plan", own)), None)
    if case.flops:
        result["tflops"] = case.flops / seconds / 1e12
    if case.least_bytes and (rate := records_of("device", records)[0].get("bytes_a_second")):
        result["bandwidth_share"] = case.least_bytes / seconds / rate
    return result


def records_of(side: str, records: list[Record]) -> list[Record]:
    return [record for record in records if record["side"] == side]


def line(result: Record) -> str:
    """Of a row, or of a single record."""
    parts = [result.get("setting"), result.get("failure") and f"FAILED, {result['failure']}"]
    for key, text in {
        "bytes_a_second": lambda rate: f"a copy moves {rate / 1e9:,.0f} GB/s",
        "seconds": lambda seconds: f"{seconds * 1e3:.3f} ms",
        "estimated_seconds": lambda seconds: f"plan estimates {seconds * 1e3:.3f} ms",
        "tflops": "{:.3g} TFLOP/s".format,
        "bandwidth_share": "{:.0%} of a copy's bandwidth".format,
        "speedup": lambda ratio: f"{ratio:.2f}x the speed of {result['peer']} ({result['peer_seconds'] * 1e3:.3f} ms)",
    }.items():
        parts.append(result.get(key) and text(result[key]))
    if "peer" in result and not result["peer"]:
        parts.append("peer's time missing")
    parts += [f"error {error:.1e} against {name}" for name, error in (result.get("errors") or {}).items()]
    return f"{result['case']}: {'; '.join(filter(None, parts))}"
