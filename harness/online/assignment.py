"""The plan of an A/B test, and the assignment of users to its arms."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from harness._utils.settings import Settings
from harness.core import InputError
from harness.online.json_files import JsonSource, load_json

type Arm = Literal["control", "treatment"]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class AbDesign(Settings):
    """The options of `ab plan`. Its field names are keys of the plan file."""

    metric: str = Field(min_length=1)
    rate: Fraction | None = None
    mean: float | None = None
    sd: PositiveFloat | None = None
    min_effect: float  # treatment minus control; negative if lower is better
    guardrails: dict[str, float] = Field(default_factory=dict)  # bounds on the same difference
    covariates: dict[str, str] = Field(default_factory=dict)  # by metric
    salt: str = Field(min_length=1)

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if {self.mean is None, self.sd is None} != {self.rate is not None}:
            raise ValueError("set either rate, or both mean and sd")
        if self.min_effect == 0:
            raise ValueError("min_effect must not be 0")
        if self.rate and not 0 <= self.rate + self.min_effect <= 1:
            raise ValueError(
                f"rate + min_effect must be between 0 and 1, got {self.rate + self.min_effect:g}"
            )
        for name, bound in self.guardrails.items():
            if bound == 0:
                raise ValueError(
                    f"guardrail '{name}' needs a nonzero bound: negative for the largest "
                    "acceptable decrease, or positive for the largest acceptable increase"
                )
        return self


class AbPlan(AbDesign):
    users_per_arm: int = Field(ge=2)


def assign_arm(user_id: object, plan: AbPlan | JsonSource) -> Arm:
    """Returns "control" or "treatment", each for half of the users, the same in every process.

    Args:
        user_id: An ID, which is compared as text: 7, 7.0 and "7" are one user.
        plan: A plan, its parsed JSON, or its path. A file is read once in each process.
    """
    if isinstance(user_id, float) and user_id.is_integer():
        user_id = int(user_id)
    text = (user_id.decode() if isinstance(user_id, bytes) else str(user_id)).strip()
    if user_id is None or text in ("", "nan", "<NA>"):
        raise InputError(f"user_id must identify a user, got {user_id!r}")
    if isinstance(plan, str | Path):
        plan = _read_plan(Path(plan).absolute())
    key = f"{load_json(AbPlan, plan).salt}:{text}".encode(errors="surrogatepass")
    return "control" if hashlib.sha256(key).digest()[0] < 128 else "treatment"


@lru_cache(maxsize=64)
def _read_plan(path: Path) -> AbPlan:
    return load_json(AbPlan, path)
