"""`carl governor status` and `carl governor pin`."""

import time
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.cli.wording import counted


def _size(count: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(len(units) - 1, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f}".removesuffix(".0") + f" {units[power]}"


def _status(found: dict[str, Any], arguments: Arguments) -> Parts:
    machine, pinned, step = found["machine"], found["pinned"], found["step"]
    yield field("Policy", text(found["policy"], "bold"), ", pinned" * bool(pinned["policy"]))
    if keys := found["overlay"]["keys"]:
        yield field("Overlay", f"{found['overlay']['path']} sets {', '.join(keys)}")
    else:
        yield field("Overlay", f"none; it would be {found['overlay']['path']}")
    ram = f"{_size(machine['available_bytes'])} of {_size(machine['ram_bytes'])} of RAM free"
    yield field("Machine", f"{counted(machine['cores'], 'core')}, {ram}")
    for card in machine["cards"]:
        memory = _size(card["total_bytes"]) if card["total_bytes"] else "shared memory"
        driver = f", driver {card['driver']}" if card["driver"] else ""
        yield field("Card", line(f"{card['name']}, {memory}{driver}"))
    if machine["card_fault"]:
        yield field("Card", line(machine["card_fault"], "yellow"))
    yield field("Read", ", ".join(_readings(found)))
    would_be = f", pinned (it would be {found['unpinned_step']})" * (pinned["step"] is not None)
    yield field("Step", text(f"{step} of 5", "bold yellow" if step else "bold green"), would_be)
    yield text("")
    yield from _limits(found)
    if found["changes"]:
        yield text("")
    for at, change in enumerate(found["changes"]):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(change["time"]))
        what = "limited" if change["to"] > change["from"] else "restored"
        rung = change["rung"].replace("_", " ")
        yield field("" if at else "Changes", f"{when}  to step {change['to']}, {rung} {what}")


def _readings(found: dict[str, Any]) -> list[str]:
    if not found["sensors"]:
        return ["nothing, since CARL_GOVERNOR_SENSORS is off"]
    shapes = {
        "vram": ("VRAM {:.1f}% in use", "no VRAM"),
        "ram": ("RAM {:.1f}% in use", "no RAM reading"),
        "heat": ("{:.0f} °C", "no heat sensor"),
        "battery": ("battery at {:.0f}%", "on mains"),
    }
    return [
        missing if (value := found["readings"][name]) is None else shape.format(value)
        for name, (shape, missing) in shapes.items()
    ]


def _limits(found: dict[str, Any]) -> Parts:
    limits = found["limits"]
    caches = (limits[f"{place}_cache_bytes"] for place in ("accelerator", "ram", "disk"))
    now = {
        "prefetching": "on" if limits["prefetching"] else "off",
        "concurrency": f"{limits['concurrency']} at once",
        "cache_size": "accelerator {}, RAM {}, disk {}".format(*map(_size, caches)),
        "sharing": "on" if limits["sharing"] else "off",
        "idle_training": "on" if limits["idle_training"] else "off",
    }
    rows: list[list[object]] = [["", "token budget", f"at most {limits['token_budget']:,}"]]
    for step, (rung, value) in enumerate(now.items(), 1):
        if why := found["limited"].get(rung):
            value += f", since {' and '.join(why)}"
        rows.append([str(step), rung.replace("_", " "), text(value, "yellow" if why else "")])
    yield from columns(["step", "limit", "now"], rows)


def _pin(found: dict[str, Any], arguments: Arguments) -> Parts:
    held = [f"{name} {value}" for name, value in found["pinned"].items() if value is not None]
    if held:
        yield text(f"Pinned at {' and '.join(held)}. `carl governor pin --release` lets go.")
    else:
        yield text("Nothing is pinned: the governor follows the machine.")


VIEWS: dict[str, View] = {"governor.status": _status, "governor.pin": _pin}
