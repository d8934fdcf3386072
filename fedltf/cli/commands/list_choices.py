"""`fedltf list`: the choices of every config group."""


def list_choices() -> None:
    """Show every choice of every group."""
    from fedltf.compare.experiment import EXPERIMENTS
    from fedltf_core.settings.catalogue import GROUPS, choices, described_in

    groups = {group: choices(group) for group in GROUPS} | {"experiment": described_in(EXPERIMENTS)}
    for group, described in groups.items():
        for choice, description in described.items():
            print(f"{f'{group}={choice}':36}{description}")
        print()
    print("`fedltf run --dry-run` shows the other settings. experiment= is for `fedltf compare`.")
