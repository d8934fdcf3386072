"""What a deployed site allows: the `[policy]` table of its site.toml."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

FEWEST_PEERS, USUAL_PEERS = 2, 3  # Each counts the site itself.
USUAL_MIN_IMAGES = 5
ALLOW_CLEAR_SUMS = (
    "change the line `secure-aggregation = true` in its site.toml to `secure-aggregation = false`"
)

Sha256 = Annotated[
    str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^\s*[0-9a-fA-F]{64}\s*$")
]


class Policy(BaseModel):
    """A key that is left out has its safe value.

    Attributes:
        approved_code: The digests of the users' method files that may run.
        methods: The methods that the site takes part in. Empty allows all.
        approve: Which runs wait for `fedltf deploy approve`: those with new terms, all, or none.
        secure_aggregation: Refuse a run without secure sums.
        min_peers: The fewest sites in a secure sum, this one included. See `peers_needed`.
        max_epsilon: The most that all runs together may spend, at `delta`. If it is set, a run
            without differential privacy is refused.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
        serialize_by_alias=True,
    )

    approved_code: tuple[Sha256, ...] = ()
    methods: tuple[str, ...] = ()
    approve: Literal["on-change", "ask", "always"] = "on-change"
    secure_aggregation: bool = True
    min_peers: Annotated[int, Field(ge=FEWEST_PEERS)] | None = None
    max_epsilon: Annotated[float, Field(gt=0)] | None = None
    delta: Annotated[float, Field(ge=1e-15, le=0.01)] = 1e-5

    def peers_needed(self, sites: int) -> int:
        """Return the fewest that must add to a secure sum, in a run of that many sites."""
        return self.min_peers or max(FEWEST_PEERS, min(USUAL_PEERS, sites))


# Of a node under a user's own SuperLink, or a simulated one. Each runs any code that it is sent.
NO_POLICY = Policy.model_validate(
    {"approve": "always", "secure-aggregation": False, "min-peers": FEWEST_PEERS}
)
