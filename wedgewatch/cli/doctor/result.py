"""What one of the doctor's trials found."""

from typing import Literal

import msgspec

Status = Literal["ok", "skipped", "warning", "failed"]
ANYWHERE, BARE_METAL, DOCKER, KUBERNETES = "anywhere", "bare metal", "Docker", "Kubernetes"


class Result(msgspec.Struct):
    name: str
    status: Status
    detail: str
    fixes: dict[str, str] = {}  # by where wedgewatch runs
