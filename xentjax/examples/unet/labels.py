"""From the values in mask files to class ids. Where they could mean two things, the user says."""

import dataclasses
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xentjax.examples.unet.errors import InputError
from xentjax.examples.unet.files import Picture
from xentjax.examples.unet.settings import Settings

VOID = 255  # the label of a pixel that neither trains nor counts
_MAX_ID = 32  # past this, values are more often objects than classes
_MIN_LEVEL_GAP = 8  # grey levels chosen for display lie apart; noise does not
_FEW_OBJECTS = 8
_SWAPPED = "If this is an image, swap --images and --masks."
_SAY_WHICH = "Pass --binary if they number objects, or --classes N if they are class ids."


@dataclasses.dataclass(frozen=True)
class _Mask:
    path: Path
    pixels: np.ndarray
    values: list[int]  # sorted, without the void value


class Labelling(NamedTuple):
    labels: list[np.ndarray]  # each mask as uint8 class ids
    mask_values: list[int]  # the value that stands for each class
    binary: bool  # whether any value but 0 was taken for foreground


def to_labels(pictures: Sequence[Picture], settings: Settings) -> Labelling:
    indexed = _palettes_hold_ids(pictures, settings)
    masks = [_read_values(picture, indexed, settings) for picture in pictures]
    binary = settings.binary or (not settings.classes and _mixes_binary_styles(masks))
    values = [0, 255] if binary else _class_values(masks, settings)
    labels = []
    for mask in masks:
        ids = mask.pixels != 0 if binary else np.searchsorted(values, mask.pixels)
        labels.append(np.where(_is_void(mask.pixels, settings), VOID, ids).astype(np.uint8))
    if len({int(i) for ids in labels for i in np.unique(ids)} - {VOID}) < 2:
        hint = "" if settings.void is None else f", and that --void {settings.void} is no class"
        raise InputError(
            f"The masks in {masks[0].path.parent} hold only one class. Check that they mark "
            f"both foreground and background{hint}."
        )
    return Labelling(labels, values, binary)


def _palettes_hold_ids(pictures: Sequence[Picture], settings: Settings) -> bool:
    """Whether palette masks mean their indices, as in Pascal VOC, or the greys they show.

    An optimiser that shrinks a grey PNG gives it a palette in any order, so there the greys count.
    """
    tables = {
        picture.path: {int(i): tuple(picture.palette[i]) for i in np.unique(picture.pixels)}
        for picture in pictures
        if picture.palette is not None
    }
    if all(_shows_greys(table) and settings.void not in table for table in tables.values()):
        return False
    first_use: dict[int, Path] = {}
    for path, table in tables.items():
        for index, colour in table.items():
            other = first_use.setdefault(index, path)
            if tables[other][index] != colour:
                raise InputError(
                    f"{path} and {other.name} give palette index {index} different colours. "
                    "Save all masks with one palette, or as grey class ids."
                )
        if not settings.classes and _black_is_not_first(table, settings):
            raise InputError(
                f"{path} has black in its palette, but not at index 0, so its background is "
                "unclear. Pass --classes N if the indices are class ids, or save the masks in grey."
            )
    return True


def _black_is_not_first(table: dict[int, tuple[int, ...]], settings: Settings) -> bool:
    black = [index for index, colour in table.items() if not any(colour) and index != settings.void]
    return bool(black) and 0 in table and 0 not in black


def _shows_greys(table: dict[int, tuple[int, ...]]) -> bool:
    colours = set(table.values())
    return len(colours) == len(table) and all(len(set(colour)) == 1 for colour in colours)


def _read_values(picture: Picture, indexed: bool, settings: Settings) -> _Mask:
    path = picture.path
    indexed = indexed and picture.palette is not None
    pixels = picture.pixels if indexed else picture.colours()
    if not indexed and picture.alpha is not None and not picture.alpha.all():
        pixels = _flatten(pixels, picture.alpha)
    if picture.lossy and not np.isin(pixels, (0, 255)).all():
        raise InputError(
            f"{path} has JPEG noise, so its classes are unclear. Export the mask as PNG, or "
            "threshold it and save that as PNG."
        )
    if pixels.shape[-1] > 1 and (pixels != pixels[..., :1]).any() and not settings.binary:
        raise InputError(
            f"{path} is in colour. Save masks as grey or palette class ids, or pass --binary if "
            f"all that is not black is foreground. {_SWAPPED}"
        )
    pixels = pixels.max(axis=-1)
    values = np.unique(pixels[~_is_void(pixels, settings)])
    if (fractions := values[values != np.round(values)]).size:
        raise InputError(f"{path} holds {fractions[0]:g}. Round the mask to whole class ids.")
    if values.size and values[0] < 0:
        raise InputError(
            f"{path} holds {values[0]:g}. Pass --void {values[0]:g} if that marks unlabelled "
            "pixels, or number the classes from 0."
        )
    return _Mask(path, pixels, [int(value) for value in values])


def _is_void(pixels: np.ndarray, settings: Settings) -> np.ndarray:
    return np.zeros(pixels.shape, bool) if settings.void is None else pixels == settings.void


def _flatten(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Transparent pixels are background. A mask painted in black shows only in its alpha."""
    visible = pixels * (alpha[..., None] > 0)
    return visible if visible.any() else alpha[..., None]


def _mixes_binary_styles(masks: Sequence[_Mask]) -> bool:
    """Whether masks of 0/1, 0/255 and 0/65535 lie side by side."""
    foregrounds = {tuple(value for value in mask.values if value) for mask in masks} - {()}
    return len(foregrounds) > 1 and foregrounds <= {(1,), (255,), (65535,)}


def _class_values(masks: Sequence[_Mask], settings: Settings) -> list[int]:
    if settings.classes:
        for mask in masks:
            if mask.values and (top := mask.values[-1]) >= settings.classes:
                raise InputError(
                    f"{mask.path} holds {top}, but --classes {settings.classes} allows 0 to "
                    f"{settings.classes - 1}. Raise it, or pass --void {top} to ignore the value."
                )
        return list(range(settings.classes))
    values = sorted({value for mask in masks for value in mask.values})
    fullest = max(masks, key=lambda mask: len(mask.values))
    if _numbers_objects(masks):
        raise InputError(f"{fullest.path} holds {_show(fullest.values)}. {_SAY_WHICH}")
    if not _are_classes(values):
        raise _unclear(masks, fullest, values)
    return values


def _numbers_objects(masks: Sequence[_Mask]) -> bool:
    """Whether each mask counts from 0 without a gap, up to a number of its own."""
    counts = {len(mask.values) for mask in masks}
    gapless = all(mask.values == list(range(len(mask.values))) for mask in masks)
    return gapless and len(counts) > 1 and _FEW_OBJECTS < max(counts) - 1 <= _MAX_ID


def _are_classes(values: list[int]) -> bool:
    """Whether `values` are small ids, or a few well-separated grey levels."""
    top = max(values, default=0)
    apart = all(b - a >= _MIN_LEVEL_GAP for a, b in pairwise(values))
    return top <= _MAX_ID or (apart and len(values) <= _MAX_ID and top < 2**16)


def _unclear(masks: Sequence[_Mask], fullest: _Mask, values: list[int]) -> InputError:
    top = values[-1]
    if top > 2 * _MAX_ID and values[:-1] and values[-2] <= _MAX_ID:
        path = next(mask.path for mask in masks if top in mask.values)
        return InputError(
            f"{path} holds {top}, far from the masks' other values. Pass --void {top} if it "
            "marks unlabelled pixels, or number the classes from 0 without gaps."
        )
    if _are_classes(fullest.values):
        subject = f"{fullest.path} and the masks beside it hold {_show(values)}"
    else:
        subject = f"{fullest.path} holds {_show(fullest.values)}"
    return InputError(
        f"{subject}. {_SAY_WHICH} If they are JPEG noise or soft edges, threshold the masks. "
        + _SWAPPED
    )


def _show(values: list[int]) -> str:
    shown = values if len(values) <= 6 else [*values[:4], "...", *values[-2:]]
    return f"{len(values)} different values ({', '.join(map(str, shown))})"
