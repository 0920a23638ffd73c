"""Copies an internal crate's items into a public crate's rustdoc JSON.

cargo-semver-checks reads one crate at a time, and sees nothing of a type that is re-exported from
another, such as `gpulanes::DType`. After `inline`, such a type is checked under its public path
like any other. The internal crate's remaining items have no public path, so they may change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Crate = dict[str, Any]

# The keys whose numbers, alone or in a list, are the ids of items.
ID_KEYS = {"id", "items", "impls", "implementations", "variants", "fields", "tuple"}


def renumbered(value: Any, new_id: Callable[[int], int], key: str = "") -> Any:
    if key == "links":
        return {text: new_id(target) for text, target in value.items()}
    if isinstance(value, dict):
        return {name: renumbered(part, new_id, name) for name, part in value.items()}
    if isinstance(value, list):
        return [renumbered(part, new_id, key) for part in value]
    return new_id(value) if key in ID_KEYS and type(value) is int else value


def inline(public: Crate, internal: Crate) -> Crate:
    """Returns `public` with the items of `internal`, as if it defined them in a private module."""
    # An item that both crates know keeps the public crate's id. All others get unused ids.
    unused = 1 + max(map(int, [*public["index"], *public["paths"]]))
    known = {(it["kind"], *it["path"]): int(old) for old, it in public["paths"].items()}

    def new_id(old: int) -> int:
        summary = internal["paths"].get(str(old))
        return (
            known.get((summary["kind"], *summary["path"]), unused + old)
            if summary
            else unused + old
        )

    external = dict(public["external_crates"])
    numbers = {crate["name"]: int(number) for number, crate in external.items()}
    new_crate = {0: 0}
    for number, crate in internal["external_crates"].items():
        new_crate[int(number)] = numbers.setdefault(crate["name"], max(map(int, external)) + 1)
        external.setdefault(str(numbers[crate["name"]]), crate)

    merged = public | {"external_crates": external}
    for table in ("index", "paths"):
        merged[table] = dict(public[table])
        for old, entry in internal[table].items():
            moved = renumbered(entry, new_id) | {"crate_id": new_crate[entry["crate_id"]]}
            if entry["crate_id"] == 0 or str(new_id(int(old))) not in merged[table]:
                merged[table][str(new_id(int(old)))] = moved
    return merged
