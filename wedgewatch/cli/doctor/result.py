"""What the doctor's trials found. Its JSON form is a public interface: add to it, never take away."""

from typing import Literal

import msgspec

Status = Literal["ok", "skipped", "warning", "failed"]
ANYWHERE, BARE_METAL, DOCKER, KUBERNETES = "anywhere", "bare metal", "Docker", "Kubernetes"


class Result(msgspec.Struct):
    name: str
    status: Status
    detail: str
    fixes: dict[str, str] = {}  # by where wedgewatch runs


class Report(msgspec.Struct, kw_only=True):
    schema: int = 1
    ok: bool
    environment: str
    checks: list[Result]
