"""The `sitecustomize` that `wedgewatch run` adds to a job. Nothing else belongs in this folder."""

import os
from collections.abc import Mapping

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def with_hooks(environment: Mapping[str, str]) -> dict[str, str]:
    paths = without_hooks(environment).get("PYTHONPATH")
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, (_FOLDER, paths)))}


def without_hooks(environment: Mapping[str, str]) -> dict[str, str]:
    paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path != _FOLDER]
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}
