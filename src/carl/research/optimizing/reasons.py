"""A decision, in words."""

from typing import Any

from carl.research.optimizing.record import Decision, Profile


def of_speed(speed: dict[str, Any], min_speedup: float, steps: int) -> str:
    ratio = f"{speed['speedup']:.2f}x (95% interval {speed['low']:.2f} to {speed['high']:.2f})"
    if speed["faster"]:
        return f"Faster: {ratio}."
    once = speed["one_off_seconds"]
    if speed["step_speedup"] > min_speedup > speed["speedup"] and once >= 1:
        return (
            f"Its steps ran at {speed['step_speedup']:.2f}x, but it costs {once:.0f} s once, so "
            f"over {steps} steps it is {ratio}."
        )
    if speed["high"] < 1:
        return f"Slower: {ratio}."
    more = " More --rounds, or a quieter machine, may show it." * (speed["speedup"] > min_speedup)
    return f"Not shown to be over {min_speedup:g}x: {ratio}.{more}"


def of_quality(found: dict[str, Any], more_rows: str) -> tuple[Decision, str]:
    rows, measure = f"{found['n']} dev rows", found["measure"]
    if found["unscored"] or not found["n"]:
        return "unproven", f"{found['unscored'] or 'All'} dev rows got no score from {measure}."
    if found["same"]:
        return "kept", f"No worse: the {measure} on {rows} is the same, but for rounding."
    gain, low, high = (f"{found[key]:+z.3g}" for key in ("gain", "low", "high"))
    told = f"on {rows}, the gain in {measure} is {gain} (95% interval {low} to {high})"
    if found["no_worse"]:
        return "kept", f"No worse: {told}."
    if found["verdict"] == "worse" and found["gain"] < -found["margin"]:
        return "worse", f"But worse: {told}."
    needed = f" About {found['rows_needed']} rows would tell." * bool(found["rows_needed"])
    margin = f"{found['margin']:.3g}"
    return "unproven", f"But not shown to be within {margin}: {told}.{needed} {more_rows}"


def blind_spots(profile: Profile) -> list[dict[str, str]]:
    if all("backward" in stage.shares for stage in profile.stages if stage.method == "grpo"):
        return []
    message = (
        "Steps are timed on the starting model, and in those that were profiled every GRPO group "
        "was tied, so there was no backward pass. The real run may spend its time differently."
    )
    return [{"code": "carl.optimize.sampling_only", "message": message}]


def doubts(tried: list[dict[str, Any]]) -> list[dict[str, str]]:
    """The trainings weren't timed in turn, so they can only cast doubt on the timing that was."""
    kept = [each["quality"]["train_seconds"] for each in tried if each["decision"] == "kept"]
    if not kept or kept[-1][1] < kept[-1][0]:
        return []
    message = (
        f"In real training the steps took {kept[-1][1]:.3g} s with the kept changes, and "
        f"{kept[-1][0]:.3g} s without. The machine may have been busy; --fresh measures again."
    )
    return [{"code": "carl.optimize.not_borne_out", "message": message}]
