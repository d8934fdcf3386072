"""The public data sets' class names, and the classes that asymmetric noise confuses."""

MNIST = tuple("0123456789")
FASHION_MNIST = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip

CIFAR100_SUPERCLASSES = (
    (4, 30, 55, 72, 95), (1, 32, 67, 73, 91), (54, 62, 70, 82, 92), (9, 10, 16, 28, 61),
    (0, 51, 53, 57, 83), (22, 39, 40, 86, 87), (5, 20, 25, 84, 94), (6, 7, 14, 18, 24),
    (3, 42, 43, 88, 97), (12, 17, 37, 68, 76), (23, 33, 49, 60, 71), (15, 19, 21, 31, 38),
    (34, 63, 64, 66, 75), (26, 45, 77, 79, 99), (2, 11, 35, 46, 98), (27, 29, 44, 78, 93),
    (36, 50, 65, 74, 80), (47, 52, 56, 59, 96), (8, 13, 48, 58, 90), (41, 69, 81, 85, 89),
)  # fmt: skip

_FASHION_MAP = {0: 6, 2: 4, 5: 7}

# From Zhan et al. (ACML 2024): true class -> the wrong label that it is given.
ASYMMETRIC_MAPS: dict[str, dict[int, int]] = {
    "mnist": {2: 7, 3: 8, 5: 6, 6: 5},
    "fashion_mnist": _FASHION_MAP,
    "sample": _FASHION_MAP,
    "cifar10": {9: 1, 2: 0, 4: 7, 3: 5, 5: 3},
    "cifar100": {
        label: group[(position + 1) % 5]
        for group in CIFAR100_SUPERCLASSES
        for position, label in enumerate(group)
    },
}

# The authors' code cycles within blocks of five indices, which are not the superclasses.
CIFAR100_BLOCK_MAP = {label: 5 * (label // 5) + (label + 1) % 5 for label in range(100)}
