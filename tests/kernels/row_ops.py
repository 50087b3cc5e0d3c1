"""Ops as users write them, for the tests of CUDA rows. None is spelled as a built-in one is."""

import opgen


def formula(inputs, text, outputs="y"):
    lines = "".join(f"\n  {line.strip()}" for line in text.split(";"))
    head = f"inputs: {inputs}\noutputs: [{outputs}]\n"
    attributes = "attrs: {axis: {type: axes, default: -1}, t: {type: float, default: 0.7}}\n"
    return opgen.loads(f"{head}{attributes}forward: |{lines}\n")


MASKED = "{x: {}, mask: {dtype: bool}}"
LOGSUMEXP = formula("[x]", "top = max(x, axis); y = top + log(sum(exp(x - top), axis))")
SOFTMAX = formula("[x]", "e = exp(x - stop_gradient(max(x, axis))); y = e / sum(e, axis)")
NORM = formula(
    "[x, w]",
    "centred = x - mean(x, axis); y = centred / sqrt(mean(centred**2, axis) + 1e-5) * (1 + w)",
)
GATED_NORM = formula(
    "[x, residual, gate]",
    "total = x + residual; y = total * rsqrt(mean(total**2, axis) + 1e-6) * silu(gate)",
    "y, total",
)
# Each of its three inputs is needed both before and after a reduction.
THREE_NORMS = formula(
    "[a, b, c]", "y = a / max(abs(a), axis) + b * mean(b, axis) + c * rsqrt(mean(c**2, axis))"
)

# Sums that depend on another reduction of the row, and still read it once.
ONE_READ = {
    "logsumexp": LOGSUMEXP,
    "guarded": formula(
        "[x]",
        "top = max(x, axis); safe = where(isfinite(top), top, 0);"
        "y = safe + log(sum(exp(x - safe), axis))",
    ),
    "temperature": formula("[x]", "y = sum(exp((x - max(x, axis)) / t), axis)"),
    "scaled first": formula("[x]", "y = sum(exp(x * t - max(x, axis) * t), axis)"),
    "base two": formula("[x]", "z = x * t; y = sum(2 ** (z - max(z, axis)), axis)"),
    "softmin": formula("[x]", "y = sum(exp(min(x, axis) - x), axis)"),
    "entropy": formula(
        "[x]",
        "s = x - max(x, axis); logp = s - log(sum(exp(s), axis)); y = -sum(exp(logp) * logp, axis)",
    ),
    "expectation": formula(
        "[x, v]", "e = exp(x - max(x, axis)); y = sum(e / sum(e, axis) * (v + 4), axis)"
    ),
    "divergence": formula(
        "[x, v]",
        "p = log_softmax(x, axis); y = sum(exp(p) * (p - log_softmax(v, axis)), axis)",
    ),
    "entropy of logits": formula("[x]", "y = logsumexp(x, axis) - sum(softmax(x, axis) * x, axis)"),
    "spread under softmax": formula(
        "[x]",
        "p = softmax(x, axis); s = x - max(x, axis); y = sum(p * s**2, axis)",
    ),
    "soft targets": formula(
        "[x, v]", "q = sigmoid(v) / 16000; y = sum(q * (log(q) - log_softmax(x, axis)), axis)"
    ),
    "variance by terms": formula("[x]", "y = sum((x - mean(x, axis))**2 / size(x, axis), axis)"),
    "variance": formula("[x]", "y = mean((x - mean(x, axis))**2, axis)"),
    "fourth moment": formula("[x]", "y = mean((mean(x, axis) - x)**4, axis)"),
    "weighted": formula(
        "[x, v]",
        "w = abs(v); mu = sum(w * x, axis) / sum(w, axis); y = mean(w * (x - mu)**2, axis)",
    ),
    "covariance": formula(
        "[x, v]", "z = x + v; y = mean((x - mean(x, axis)) * (z - mean(z, axis)), axis)"
    ),
    "masked sum": formula(
        MASKED,
        "top = max(where(mask, x, -inf), axis); y = sum(where(mask, exp(x - top), 0), axis)",
    ),
    "masked variance": formula(
        MASKED,
        "n = sum(mask, axis); mu = sum(where(mask, x, 0), axis) / n;"
        "y = sum(where(mask, x - mu, 0)**2, axis) / n",
    ),
}
# Sums that would overflow or cancel if they were multiplied out, and others with no such form.
MORE_READS = {
    "scaled norm": formula(
        "[x]", "top = max(abs(x), axis); y = top * sqrt(mean((x / top)**2, axis))"
    ),
    "residual": formula("[x, v]", "y = mean((x - mean(x, axis) - (x + v * 1e-3))**2, axis)"),
    "shares": formula("[x, v]", "y = sum(abs(x) / sum(abs(x), axis) * abs(v), axis)"),
    "between": formula("[x]", "y = mean((x - min(x, axis)) * (max(x, axis) - x), axis)"),
    "deviation": formula("[x]", "y = mean(abs(x - mean(x, axis)), axis)"),
    "ties": formula("[x]", "y = sum(where(x == max(x, axis), 1.0, 0.0), axis)"),
    "widest": formula("[x]", "y = max(x - min(x, axis), axis)"),
}
