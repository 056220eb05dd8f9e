"""Describe how a bundle's threshold was selected and which checks it inherited, for the log and the model card."""

from typing import Any

CHECK_DESCRIPTIONS = {
    "too_small": "too small",
    "outlier": "far from its training distribution",
    "partial": "cropped",
    "turned": "rotated",
    "inverted": "inverted",
    "blurred": "blurred",
    "mask": "masks",
    "unlike": "similar to its `--unlike` examples",
}


def describe_threshold(metadata: dict[str, Any]) -> str:
    """Return the threshold with its rule and its value before fine-tuning, or "" if neither is known."""
    sentences = []
    if metadata["base_bundle"]:
        before = metadata["base_bundle"]["threshold"]
        sentences.append(f"Threshold: {before:.3f} before fine-tuning, {metadata['threshold']:.3f} after.")
    if metadata["threshold_rule"]:
        sentences.append(f"The threshold {metadata['threshold']:.3f} is {metadata['threshold_rule']}.")
    return " ".join(sentences)


def describe_inherited_checks(metadata: dict[str, Any]) -> str:
    """Return which of the base bundle's rejections the model keeps, or "" if it was not fine-tuned."""
    base_bundle = metadata["base_bundle"]
    if not base_bundle:
        return ""
    if not base_bundle["checks_inherited"]:
        return (
            "The model does not keep the original model's rejections, because the detector of a format 1 bundle reads "
            "a layer that fine-tuning changes. Upgrade that bundle with `pneumo export` first, or use `--unlike`."
        )
    if not base_bundle["contradictions"]:
        return "The model keeps all of the original model's rejections: the fine-tuning images contradict none."
    rates = ", ".join(
        f"{fraction:.0%} as {CHECK_DESCRIPTIONS[reason]}" for reason, fraction in base_bundle["contradictions"].items()
    )
    return (
        f"The fine-tuning images contradict the original model, which rejects {rates}. Those checks are relaxed for "
        "images that resemble the fine-tuning images, and all others are kept. The model may now accept unsuitable "
        "images of similar appearance, such as adults' from the same hospital. To reject them, train with `--unlike`."
    )


def render_training_notes(metadata: dict[str, Any]) -> str:
    """Return the model card's section with these notes, or "" if there are none."""
    notes = [note for note in (describe_threshold(metadata), describe_inherited_checks(metadata)) if note]
    if not notes:
        return ""
    return "\n## Training notes\n\n" + "\n\n".join(notes) + "\n"
