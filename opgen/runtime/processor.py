"""Which processors compiled code is for: this machine's, or those that OPGEN_CPU names."""

import functools
import os
import re
from collections.abc import Sequence

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from opgen.errors import SettingError
from opgen.hashing import blake2b

NATIVE = "-march=native"  # Among a library's flags, it stands for the chosen processors.

_BASELINES = {"x86_64": "x86-64", "aarch64": "armv8-a"}  # native/features.c knows these machines
# The lines of /proc/cpuinfo that decide what -march=native means, on x86, Arm, POWER and RISC-V.
_FIELDS = {"vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "cpu", "isa"}
# An emulator may offer less than that file shows. NumPy has asked the processor itself.
_VECTOR_UNITS = ("AVX", "AVX2", "AVX512F", "ASIMDHP", "SVE")


def chosen() -> str | None:
    """Return the value of -march that OPGEN_CPU gives, or None for this machine's processor."""
    setting = os.environ.get("OPGEN_CPU", "").strip()
    if setting in ("", "native"):
        return None
    if not re.fullmatch(r"(?!native)\w[\w.+-]*", setting, re.ASCII):
        raise SettingError(
            f"OPGEN_CPU must be a value of -march, such as x86-64-v3 or armv8.2-a, not {setting!r}"
        )
    if os.uname().machine not in _BASELINES:
        raise SettingError(f"OPGEN_CPU can only be `native` on {os.uname().machine}")
    return setting


def name() -> str:
    """Return one word that is the same on all the machines that can share compiled code."""
    return chosen() or _native_name()


def spelt(flags: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return `flags` as this compiler wants them, for the chosen processors."""
    machine, target = os.uname().machine, chosen()
    if target and NATIVE not in flags:
        # What a compiler assumes unasked may be more than they have. For zig it is this machine.
        return [_option(_BASELINES[machine], machine, command), *flags]
    return [_option(target or "native", machine, command) if f == NATIVE else f for f in flags]


def _option(target: str, machine: str, command: Sequence[str]) -> str:
    if any(os.path.basename(word) in ("zig", "ziglang") for word in command):
        target = re.sub(r"^arm(v[\d.]+)-a", r"generic+\1a", target)
        return "-mcpu=" + re.sub(r"[.-]", "_", target)
    names_a_core = machine.startswith(("arm", "aarch64", "ppc")) and not target.startswith("armv")
    return f"-mcpu={target}" if names_a_core else f"-march={target}"


@functools.cache
def _native_name() -> str:
    present = [unit for unit, has in _multiarray_umath.__cpu_features__.items() if has]
    facts = [unit for unit in _VECTOR_UNITS if unit in present]
    try:
        with open("/proc/cpuinfo", "rb") as lines:
            for line in lines:
                field, _, value = line.decode(errors="replace").partition(":")
                if not field.strip():
                    break  # The other processors repeat the first.
                if field.strip() in _FIELDS:
                    facts.append(value.strip())
    except OSError:
        facts = present
    return "native-" + blake2b(" ".join(facts).encode(), digest_size=8).hexdigest()
