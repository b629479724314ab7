"""Label sets: categories, their attributes, and which are adverse."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from pydantic import BaseModel


class Tag(NamedTuple):
    category: str
    attribute: str | None
    adverse: bool | None

    @property
    def name(self) -> str:
        return f"{self.category}_{self.attribute}" if self.attribute else self.category


class LabelSet(BaseModel, frozen=True):
    """What a stage predicts.

    A category maps to its attributes, each adverse or not. One without attributes maps to whether it
    is adverse itself, or to None where that is unknown.
    """

    categories: dict[str, dict[str, bool | None] | bool | None]

    @cached_property
    def outputs(self) -> list[Tag]:
        """The columns of a stage's scores: every category, then every attribute."""
        items = self.categories.items()
        return [Tag(name, None, None if isinstance(value, dict) else value) for name, value in items] + [
            Tag(name, attribute, adverse)
            for name, value in items
            if isinstance(value, dict)
            for attribute, adverse in value.items()
        ]

    @cached_property
    def tags(self) -> dict[str, Tag]:
        return {tag.name: tag for tag in self.outputs}

    def attribute_columns(self, category: str) -> list[int]:
        return [i for i, tag in enumerate(self.outputs) if tag.category == category and tag.attribute]

    def seen_in(self, names: Iterable[str]) -> "LabelSet":
        """The part of this set that data with these tags can teach."""
        seen = set(names)
        has_attributes = any(self.tags[name].attribute for name in seen)
        knows_adverse = has_attributes or len(self.outputs) == len(self.categories)
        categories: dict[str, dict[str, bool | None] | bool | None] = {}
        for category, value in self.categories.items():
            if isinstance(value, dict):
                categories[category] = {a: v for a, v in value.items() if f"{category}_{a}" in seen} or None
            else:
                categories[category] = value if knows_adverse else None
        return LabelSet(categories=categories)


SDOH = LabelSet(
    categories={
        "employment": {
            "employed": False,
            "underemployed": True,
            "unemployed": True,
            "disability": True,
            "retired": False,
            "student": False,
        },
        "housing": {"poor": True, "undomiciled": True, "other": True},
        "parent": True,
        "relationship": {
            "married": False,
            "partnered": False,
            "divorced": True,
            "widowed": True,
            "single": True,
        },
        "support": {"plus": False, "minus": True},
        "transportation": {"distance": True, "resource": True, "other": True},
    }
)

# A binary model's one output: the sentence has some tag.
BINARY = LabelSet(categories={"any": None})
