"""Looking into features, which are the types of columns as `datasets` stores them in JSON."""

from collections.abc import Iterator
from typing import Any, TypeAlias

Features: TypeAlias = dict[str, Any]  # as `datasets.Features.to_dict` gives them

MEDIA = ("Image", "Audio", "Video", "Pdf", "Nifti", "Mesh")


def kind_of(feature: Any) -> str:
    """Return "List", "Struct", or the name of the feature's class, such as "ClassLabel"."""
    if isinstance(feature, list):
        return "List"
    if not isinstance(kind := feature.get("_type"), str):
        return "Struct"
    return "List" if kind in ("LargeList", "Sequence") else kind


def item_of(feature: Any) -> Any:
    """Return the feature of a list's items."""
    return feature[0] if isinstance(feature, list) else feature["feature"]


def element_of(feature: Any) -> Any:
    """Return the feature inside any number of lists."""
    return element_of(item_of(feature)) if kind_of(feature) == "List" else feature


def leaves(features: Features) -> Iterator[tuple[str, Any]]:
    """Yield each feature that is no list or struct, with a path such as "objects.category"."""
    for name, feature in features.items():
        if kind_of(element := element_of(feature)) == "Struct":
            yield from ((f"{name}.{path}", leaf) for path, leaf in leaves(element))
        else:
            yield name, element


def holds(feature: Any, kind: str) -> bool:
    """Whether `feature` is of this `kind`, or has one at any depth."""
    return any(kind_of(leaf) == kind for _, leaf in leaves({"": feature}))


def class_names_in(features: Features, column: str | None) -> list[str]:
    """Return the names of the classes in `column`, or in the only column that has any."""
    named = {path: one["names"] for path, one in leaves(features) if kind_of(one) == "ClassLabel"}
    if not named:
        raise ValueError(f"none of the columns {list(features)} has names for its classes")
    if column is None and len(named) == 1:
        [column] = named
    if column not in named:
        raise ValueError(f"pass column= one of {list(named)}, which have names for their classes")
    return list(named[column])
