"""`wedgewatch run` puts this folder first on PYTHONPATH, so every Python process of the job starts here.

Any interpreter may run it, so it uses no recent syntax.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install() -> None:
    import importlib.util

    if importlib.util.find_spec("wedgewatch") is None:
        # Another environment than the launcher's: take this one package, and nothing beside it.
        package = os.path.dirname(os.path.dirname(_HERE))
        spec = importlib.util.spec_from_file_location("wedgewatch", os.path.join(package, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["wedgewatch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["wedgewatch"])
    importlib.import_module("wedgewatch")._inherit()


def _run_the_programs_own() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    try:
        _run_the_programs_own()
    finally:
        try:
            if sys.version_info >= (3, 10):  # noqa: UP036
                _install()
        except Exception as error:
            sys.stderr.write("wedgewatch: recording is off, and the job runs on: " + repr(error) + "\n")
