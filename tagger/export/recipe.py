"""An export's preprocessing and its rule for tags, in words that another language can follow."""

from polytag.data_processing.images.preprocessing import (
    CENTER_FRACTION,
    CROP_FRACTION,
    GREY_WEIGHTS,
    MOST_WHOLE_JPEG_PIXELS,
    RATIOS,
)
from polytag.tagger.model.description import Description

_PARTS = {
    "crop": f"Take round({CROP_FRACTION} * height) by round({CROP_FRACTION} * width) pixels",
    "center": f"Take a square of round({CENTER_FRACTION} * min(height, width)) pixels a side",
}
_CENTRES = "With step = old size / new size, new pixel i has its centre at c = (i + 0.5) * step"
_SMOOTHED = (
    "Old pixel j weighs K((j + 0.5 - c) / max(step, 1)), and the weights of the pixels within the "
    "image are divided by their sum. Do the rows, then the columns, in floats"
)
_RESIZING = {
    "bilinear": "interpolate linearly between the two nearest old pixels (pixel j's centre is "
    "j + 0.5; repeat the edge), without any smoothing",
    "bicubic": f"K is Keys' cubic kernel with a = -0.5. {_SMOOTHED}",
    "lanczos3": f"K is Lanczos' kernel with 3 lobes. {_SMOOTHED}",
    "nearest": "take the old pixel floor(c)",
}


def _shrinking(description: Description) -> str:
    settings = description.preprocessing
    ratio = (
        f"Let r be the largest of {', '.join(map(str, RATIOS[1:]))} for which the shorter side is "
        f"at least r * {settings.size}, or else 1."
    )
    if settings.shrink == "blocks":
        return (
            f"{ratio} Replace each block of r by r pixels with its mean, rounded half up. Rows and "
            "columns that are left over at the bottom and the right are dropped. Only a JPEG of "
            f"over {MOST_WHOLE_JPEG_PIXELS:,} pixels is instead decoded at 1/r of its size."
        )
    grey = ", as its luma alone" if settings.channels == 1 else ""
    return (
        f"For a JPEG only: {ratio} Decode the file at 1/r of its size (libjpeg's scale_denom)"
        f"{grey}, turn it upright, and take the same part, with its top, left, height and width "
        "each divided by r and rounded down."
    )


def preprocessing_steps(description: Description) -> list[str]:
    settings, size = description.preprocessing, description.preprocessing.size
    low, high = description.pixel_range or (0, 65535)
    deep = f"A value v of over 8 bits becomes round(255 * (v - {low:.10g}) / {high - low:.10g})"
    deep += ", clipped." if description.pixel_range else "; 16-bit colour keeps its high byte."
    steps = [
        "Decode the first frame to 8-bit RGB, a JPEG as libjpeg-turbo does by default. Apply the "
        f"colour profile of a CMYK image. {deep}",
        "Turn it upright by its EXIF orientation, and blend any transparency over white.",
    ]
    if part := _PARTS.get(settings.resize):
        steps.append(f"{part}, at least 1, with top and left at half the rest, rounded down.")
    steps.append(_shrinking(description))
    if settings.applies_profiles:
        steps.append("If the file has an RGB colour profile other than sRGB, convert it to sRGB.")
    if settings.channels == 1:
        steps.append("Make it grey: round({} R + {} G + {} B).".format(*GREY_WEIGHTS))
    target = f"{size} by {size} pixels, whatever its shape"
    if settings.resize == "pad":
        target = f"round(side * {size} / longer side) for each side, at least 1"
    steps.append(f"Resize it to {target}. {_CENTRES}: {_RESIZING[settings.interpolation]}.")
    steps.append("Clip the values to 0..255, and round them half up. Sizes round half to even.")
    if settings.resize == "pad":
        steps.append(f"Centre it on a black square of {size} pixels; top and left round down.")
    steps.append(
        f"Stack the squares as uint8 [images, {size}, {size}, {settings.channels}]. Do not "
        "normalise them: the network does."
    )
    return steps


def tagging_rule(description: Description) -> str:
    listed = "the classes whose `scores` reach their `thresholds`"
    listed = f"its best {description.top_k} classes" if description.top_k else listed
    if description.ranking_offsets is not None:
        logit = "log(score)" if description.softmax else "log(score / (1 - score))"
        listed += f", ranked by {logit} + `ranking_offsets`"
    rule, structure = f"An image gets {listed}.", description.tag_structure
    if structure.one_of:
        best = "whatever its threshold" if structure.must_choose else "if it reaches its threshold"
        rule += f" Of each group in `one_of` it gets only the class with the best score, {best}."
    if structure.one_of and structure.parents:
        rule += (
            " Groups nearer to a root are decided first, and a class that loses rules out its "
            "descendants."
        )
    if structure.parents:
        rule += " With a class it also gets its ancestors in `parents`, where -1 marks a root."
    return rule


def scoring_rule(description: Description) -> str:
    """For a network that is all integers."""
    rule = (
        "It takes one image at a time, and gives `logits` and `features` in int8. Each stands for "
        "(value - zero point) * scale, with the two numbers that model.tflite has for that output. "
        f"The scores are the {'softmax' if description.softmax else 'sigmoid'} of the logits."
    )
    if description.structure.one_of:
        rule += " Those of each group in `one_of` are then divided by their sum."
    if description.structure.parents:
        rule += (
            " A class outside the groups then takes the highest score at or below it in `parents`."
        )
    return rule
