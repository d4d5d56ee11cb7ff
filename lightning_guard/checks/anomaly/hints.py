"""What to change, by cause and op. `None` in place of an op is the cause's general advice."""

SAFE_WHERE = (
    "if torch.where or a mask discards these elements, make the input safe before the op too, "
    "since 0 times NaN is NaN in backward"
)
_LOG = "Keep the argument above 0 with x.clamp_min(eps), or shift or rescale what feeds it."
_ARC = "Clamp the argument inside the domain first: x.clamp(-1 + eps, 1 - eps)."
_MASKED_ROW = (
    "Leave at least one position unmasked in every row (a padded row can attend to itself), or "
    "mask with torch.finfo(dtype).min and discard those rows afterwards."
)
_ONE_VALUE = "Pass correction=0, or skip groups with a single element (drop_last=True for batches)."
_DEGENERATE = (
    "The derivative divides by the gaps between eigenvalues or singular values: add a small "
    "diagonal with distinct entries, detach the vectors, or use Cholesky or Newton-Schulz."
)
_EXP = "Stay in log space (logsumexp, softplus, sigmoid, softmax) or clamp the exponent first."
_ZERO_NORM = "The norm is 0 here: compute it as (x.square().sum(dim) + eps).sqrt()."

_HINTS: dict[str, dict[str | None, str]] = {
    "domain": {
        **dict.fromkeys(("log", "log2", "log10"), _LOG),
        **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), _ARC),
        "log1p": "Keep the argument above -1: x.clamp_min(-1 + eps), or use a signed logarithm.",
        "logit": "Pass eps to torch.logit, or clamp the probability into (0, 1).",
        "acosh": "Clamp the argument first: x.clamp_min(1 + eps).",
        "sqrt": "Use x.clamp_min(eps) first: rounding can make a variance negative.",
        "rsqrt": "Clamp the argument first: x.clamp_min(eps).rsqrt().",
        "pow": "A fractional power needs a positive base: use x.clamp_min(eps) or x.abs() first.",
        "xlogy": "The second argument must be positive where the first is not 0: clamp it.",
        "mul": "Inf times 0 is NaN: apply the mask with masked_fill or torch.where, not a product.",
        "nll_loss": "The target class is masked out: keep it unmasked or set it to ignore_index.",
        "ctc_loss": (
            "A target is longer than its input allows: drop such samples, downsample less, or "
            "pass zero_infinity=True."
        ),
        "linalg_slogdet": "The matrix is singular: add a small multiple of the identity first.",
        None: "Keep the argument inside this op's domain, by clamping or masking it first.",
    },
    "division_by_zero": {
        "rsqrt": "Add an epsilon inside the root: (x + eps).rsqrt().",
        "pow": "A negative power of 0 divides by it: use x.clamp_min(eps) first.",
        "layer_norm": "Give the normalisation an eps above 0.",
        "batch_norm": "Give the normalisation an eps above 0.",
        None: (
            "Keep the divisor away from 0, with divisor.clamp_min(eps) (at least 1e-4 in float16; "
            "1 for a count), or leave those samples out."
        ),
    },
    "empty_reduction": {
        **dict.fromkeys(("softmax", "log_softmax", "sub", "max", "amax", "logsumexp"), _MASKED_ROW),
        **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _ONE_VALUE),
        "scaled_dot_product_attention": _MASKED_ROW,
        **dict.fromkeys(
            ("nll_loss", "nll_loss2d"),
            "Every target is ignored or has no weight: filter out such samples, or use "
            'reduction="sum" and divide by the count of targets, clamped to at least 1.',
        ),
        None: "Nothing was selected: skip this term when it is empty, or use sum() / max(n, 1).",
    },
    "overflow": {
        **dict.fromkeys(("exp", "expm1", "exp2", "cosh", "sinh"), _EXP),
        **dict.fromkeys(("prod", "cumprod"), "Add logarithms instead of multiplying."),
        "batch_norm": "The variance overflowed: look for fill values in the data and rescale it.",
        "to": "The value does not fit the dtype that it is cast to: scale or clamp it first.",
        None: "Scale down or normalise what feeds this op, or lower the learning rate if it grew.",
    },
    "singular_gradient": {
        "sqrt": f"Add an epsilon inside the root, (x + eps).sqrt(); {SAFE_WHERE}.",
        "pow": f"Use x.clamp_min(eps) as the base of a fractional power; {SAFE_WHERE}.",
        **dict.fromkeys(("acos", "asin", "atanh"), _ARC),
        **dict.fromkeys(("linalg_eigh", "linalg_eig", "linalg_svd"), _DEGENERATE),
        **dict.fromkeys(("std", "std_mean"), "The spread is 0 here: use (x.var() + eps).sqrt()."),
        **dict.fromkeys(("linalg_vector_norm", "norm", "hypot", "cdist"), _ZERO_NORM),
        "angle": "The magnitude is next to 0 here: leave such bins out, or give them a floor.",
        "atan2": "Both arguments are 0 here: add an epsilon to one of them.",
        None: f"Keep the argument away from this point with a clamp or an epsilon; {SAFE_WHERE}.",
    },
    "bad_input": {
        None: (
            "Repair or drop these samples in the data pipeline, or replace the values "
            "(torch.nan_to_num) before any arithmetic; masking after it is too late for backward."
        ),
    },
    "bad_state": {
        None: "Check the code that initialises, loads or edits this tensor; if a run damaged it, "
        "resume from an earlier checkpoint.",
    },
    "not_reproducible": {
        None: (
            "Suspect a racy or faulty kernel (try torch.use_deterministic_algorithms(True) and "
            "the CPU), uninitialised memory (torch.empty), or hardware (try another device and "
            "read its ECC errors)."
        ),
    },
    "spike": {
        None: "Inspect these samples for wrong labels or scales; if none stands out, lower the "
        "learning rate or set gradient_clip_val.",
    },
    "divergence": {
        None: "Lower the learning rate, warm up for longer or set gradient_clip_val, and go on "
        'from a checkpoint from before the rise; on_spike="rollback" does that by itself.',
    },
    "unknown": {
        None: "Run this batch with Trainer(detect_anomaly=True), or test the step's tensors with "
        "torch.isfinite.",
    },
}


def hint_for(cause: str, op: str | None = None) -> str:
    """Return the fix.

    >>> hint_for("division_by_zero", "rsqrt")
    'Add an epsilon inside the root: (x + eps).rsqrt().'
    """
    hints = _HINTS[cause]
    return hints.get(op, hints[None])
