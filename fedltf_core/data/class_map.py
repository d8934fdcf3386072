"""Read `noise.map`: which class is mistaken for which."""

from collections.abc import Sequence

from fedltf_core.errors import SettingsError
from fedltf_core.names import ClassKeys, format_names


def read_class_map(pairs: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
    """Read `true:given` pairs. A class goes by its name or, if none has that name, its number."""
    key = ClassKeys(classes)
    numbers = {str(number): number for number in range(len(classes))}
    numbers |= {key(name): number for number, name in enumerate(classes)}
    class_map: dict[int, int] = {}
    for pair in pairs:
        # A name may hold a colon too.
        cuts = [(pair[:at], pair[at + 1 :]) for at, mark in enumerate(pair) if mark == ":"]
        readings = [
            (numbers[key(true)], numbers[key(given)])
            for true, given in cuts
            if key(true) in numbers and key(given) in numbers
        ]
        if len(readings) != 1 or readings[0][0] == readings[0][1]:
            raise SettingsError(
                f"noise.map has {pair}, which is not two classes with a colon between them. "
                f"The classes are {format_names(classes, 20)}; their numbers from 0 serve too."
            )
        if (true_class := readings[0][0]) in class_map:
            raise SettingsError(f"noise.map names {classes[true_class]} twice. Keep one.")
        class_map[true_class] = readings[0][1]
    return class_map
