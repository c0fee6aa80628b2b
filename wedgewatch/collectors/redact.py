"""Takes secrets out of text before it is stored."""

import re
import shlex
from collections.abc import Sequence

REDACTED = "<redacted>"
_SECRET_NAME = r"[\w.-]{0,60}(?:key|token|secret|password|passwd|credential|auth)s?(?:[_-](?:id|file|value))?"
_FLAG = re.compile(rf"--?{_SECRET_NAME}", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"""(?<![\w.-])({_SECRET_NAME}["']?\s*[=:]\s*["']?)[^\s"',}}]+""", re.IGNORECASE)
_SPACED_FLAG = re.compile(rf"(?<!\S)(--?{_SECRET_NAME}\s+)(?!--)\S+", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://)[^/\s@]{1,300}(?=@)")
_BEARER = re.compile(r"\b(Bearer\s+)\S+")
_KNOWN_SHAPE = re.compile(r"\b()(?:sk-|hf_|ghp_|xox[bp]-|AKIA)[\w-]{12,}")


def redact(text: str) -> str:
    for pattern in (_BEARER, _ASSIGNMENT, _SPACED_FLAG, _URL_PASSWORD, _KNOWN_SHAPE):
        text = pattern.sub(rf"\g<1>{REDACTED}", text)
    return text


def redact_command(arguments: Sequence[str]) -> str:
    """A flag such as --api-key may take several values, so all up to the next flag go."""
    kept, secret = [], False
    for argument in filter(None, arguments):
        if argument.startswith("--") or (argument.startswith("-") and len(argument) <= 3):
            secret = False
        kept.append(REDACTED if secret else redact(argument))
        secret = secret or bool(_FLAG.fullmatch(argument))
    return kept[0] if len(kept) == 1 else shlex.join(kept)
